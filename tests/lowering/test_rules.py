"""The examples of every rule of both dialects, in TensorFlow and in LiteRT."""

from functools import cache, wraps

import pytest

import prelite
from fixtures import oracle, tflite_examples
from fixtures.rule_examples import Model, cases_of, runner
from prelite.common.calls import Call
from prelite.runtimes import litert
from prelite_passes.lowering.lower_ops import families
from prelite_passes.targets import Target
from prelite_passes.tflite import legalize

CASES = {family: cases_of(rules) for family, rules in families().items() if family != "micro"}
TFLITE_RULES = [rule for rules in legalize.families().values() for rule in rules]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For a family: its model, its file, and where each of its rules fired."""

    @cache
    def convert(family):
        model, fired = Model(CASES[family], tmp_path_factory.mktemp(family) / "model"), set()
        with pytest.MonkeyPatch.context() as patch:
            for rule in families()[family]:
                patch.setitem(vars(rule), "function", watched(rule, fired))
            content = prelite.convert(model.folder, verify=False).content
        assert "CUSTOM" not in oracle.ops(content)
        return model, runner(content), fired

    return convert


def watched(rule, fired):
    @wraps(function := rule.function)
    def apply(b, *operands, **attrs):
        if (results := function(b, *operands, **attrs)) is not None:
            fired.add((rule, b.node.name.partition("/")[0]))
        return results

    return apply


@pytest.mark.parametrize(
    ("family", "case"),
    [
        pytest.param(family, case, id=f"{family}.{case.name}")
        for family in CASES
        for case in CASES[family]
    ],
)
def test_an_example_gives_tensorflows_results(converted, family, case):
    model, signature, _ = converted(family)
    model.check(case, signature(case.name))


@pytest.mark.parametrize("family", [family for family, cases in CASES.items() if cases])
def test_each_rule_fires_on_its_examples(converted, family):
    fired = converted(family)[2]
    for rule in (each for each in families()[family] if each.examples):
        own = [case for case in CASES[family] if case.rule is rule and (rule, case.name) in fired]
        assert own, rule.name
        assert [case.name for case in own if case.is_counter_example] == []


@pytest.mark.parametrize("case", cases_of(families()["micro"]), ids=lambda case: case.name)
def test_an_example_for_micro(case, tmp_path, monkeypatch):
    model, fired = Model([case], tmp_path / "model"), set()
    monkeypatch.setitem(vars(case.rule), "function", watched(case.rule, fired))
    content = prelite.convert(model.folder, runtime="micro", verify=False).content
    assert not (fired and case.is_counter_example)
    model.check(
        case, lambda **inputs: litert.jobs.run("micro", content, [Call(case.name, inputs)])[0]
    )
    if Target("micro").lacks(case.op):
        monkeypatch.setattr(Target, "lacks", lambda *_, **__: False)
        monkeypatch.setattr(legalize.Legalize, "apply", lambda *_: None)
        with pytest.raises(prelite.PreliteError, match="Micro has no kernel"):
            prelite.convert(model.folder, runtime="micro", verify=False)


@pytest.mark.parametrize("rule", TFLITE_RULES, ids=lambda rule: rule.name)
def test_a_rule_on_tflite_ops_keeps_the_results_of_its_examples(rule):
    files = tflite_examples.check_rule(rule)
    for content in files if rule.only_if else ():
        assert tflite_examples.objections_past_the_ports(content, rule.runtime) == []
