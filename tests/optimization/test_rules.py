"""Each rewrite for speed, on its examples and its near misses."""

import pytest

from fixtures.tflite_examples import check_rule
from prelite_passes.optimization.optimize import PACKAGES
from prelite_passes.rewrite.rule import rules_of

RULES = [rule for package in PACKAGES for rule in rules_of(package)]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_the_rule_keeps_the_numbers_and_leaves_near_misses(rule):
    assert rule.counter_examples, f"{rule.name} has no near miss"
    check_rule(rule)
