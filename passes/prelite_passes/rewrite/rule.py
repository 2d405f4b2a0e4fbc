"""A rule is one function that replaces an op, or a pattern of several, with other ops."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import Any

from prelite_passes.ir import Node
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.pattern import OneOf, Op, Pattern, roots, summarize
from prelite_passes.targets import Target

ANY_OP = "*"
"""A rule that names this op is tried on every node, before the rules for the node's own op."""
LACKING = "TFLite has no such op"


class DeclinedError(Exception):
    """The rule is needed but cannot be applied. The user's error message shows the reason."""


def require(holds: object, reason: str) -> None:
    """Declines with this reason unless the condition holds."""
    if not holds:
        raise DeclinedError(reason)


@dataclass(frozen=True, eq=False)
class Rule:
    """A rewrite of one op, or of a pattern of several.

    `function` takes a builder, the operands and, by keyword, the attributes that it names.

    In a rule with a pattern, it takes the captures that it names in place of the operands. It
    returns the new results, or None to leave the node as it is.
    """

    ops: tuple[str, ...]
    function: Callable[..., Any]
    because: str
    examples: Sequence[Example]
    needs: str = ""
    """The conditions under which the rule applies, as the list of lowered ops shows them."""
    last: bool = False
    """Whether the rule runs after all others, because they look for the op that it replaces."""

    when: Callable[[Node], bool] | None = None
    """A quick test of whether to try the rule on a node, which keeps an `ANY_OP` rule cheap."""
    runtime: str = "interpreter"
    """The runtime in which its examples run."""
    patterns: tuple[Op, ...] = ()
    """The alternatives of the rule's pattern, if it has one."""
    counter_examples: Sequence[Example] = ()
    """The calls that the rule must leave as they are."""
    quantized: bool = False
    """Whether the rule is also tried on `tfl` ops that have quantized operands or results."""
    only_if: Callable[[Target, Node], bool] | None = None
    """Whether the target needs the rule for a node. If no node does, nothing is analyzed."""

    def __post_init__(self) -> None:
        if not self.patterns:
            return
        summary = summarize(OneOf(self.patterns))
        for name, is_optional in self.captures.items():
            if name not in summary.ever_captured:
                raise TypeError(f"the pattern of {self.name} does not capture '{name}'")
            if name not in summary.always_captured and not is_optional:
                raise TypeError(f"'{name}' of {self.name} needs a default: not every match has it")

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def captures(self) -> dict[str, bool]:
        """The function's parameters after the builder, and whether each has a default."""
        _, *parameters = inspect.signature(self.function).parameters.values()
        plain = (each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)
        return {each.name: each.default is not each.empty for each in plain}

    @cached_property
    def needs_use_counts(self) -> bool:
        return any(summarize(each).has_unshared for each in self.patterns)

    @cached_property
    def attributes(self) -> list[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]


def lowers(
    *ops: str | Pattern, because: str, examples: Sequence[Example], needs: str = "", **more: Any
) -> Callable[[Callable[..., Any]], Rule]:
    """Makes a function the rule for these ops or patterns. `because` says why they are replaced."""
    names = tuple(each for each in ops if isinstance(each, str))
    patterns = tuple(root for each in ops if isinstance(each, Pattern) for root in roots(each))
    if names and patterns:
        raise TypeError("a rule takes either names of ops or patterns, not both")
    names = names or tuple(dict.fromkeys(name for each in patterns for name in each.ops))
    return lambda function: Rule(
        names, function, because, examples, needs, patterns=patterns, **more
    )


def rules_in(module: ModuleType) -> list[Rule]:
    """Returns the rules that a Python module defines, without those that it imports."""
    rules = (each for each in vars(module).values() if isinstance(each, Rule))
    return [rule for rule in rules if rule.function.__module__ == module.__name__]


def modules_in(package: ModuleType) -> dict[str, ModuleType]:
    """Imports each file of a package, in the order of their names."""
    names = sorted(each.name for each in pkgutil.iter_modules(package.__path__))
    return {name: importlib.import_module(f"{package.__name__}.{name}") for name in names}


@cache
def rule_families(package: ModuleType) -> dict[str, list[Rule]]:
    """Finds the rules of each file in a package, so that a new rule needs no entry elsewhere."""
    modules = modules_in(package)
    return {name: rules for name, module in modules.items() if (rules := rules_in(module))}


def rules_of(package: ModuleType) -> list[Rule]:
    return [rule for family in rule_families(package).values() for rule in family]
