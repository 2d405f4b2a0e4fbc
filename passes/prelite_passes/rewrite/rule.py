"""A rule: one function that writes an op as other ops."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

from prelite_passes.ir import Node
from prelite_passes.rewrite.examples import Example

ANY_OP = "*"
"""A rule for this is tried on every node, before the rules for the node's own op."""
LACKING = "TFLite has no such op"


class DeclinedError(Exception):
    """The rule is needed and cannot be applied. The reason reaches the user's error."""


def require(holds: object, reason: str) -> None:
    if not holds:
        raise DeclinedError(reason)


@dataclass(frozen=True, eq=False)
class Rule:
    """`function` takes a builder, the operands and, by keyword, the attributes that it names.

    It returns the results, or None where the op is right as it is.
    """

    ops: tuple[str, ...]
    function: Callable[..., Any]
    because: str
    examples: Sequence[Example]
    needs: str = ""
    """When it does not decline, for the docs."""
    last: bool = False
    """It waits until the other rules are done, since they look for the op that it replaces."""

    when: Callable[[Node], bool] | None = None
    """A quick test of the node, which spares `ANY_OP` a builder for each."""
    runtime: str = "interpreter"
    """The one that its examples are for."""

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def attributes(self) -> list[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]


def lowers(
    *ops: str, because: str, examples: Sequence[Example], needs: str = "", **more: Any
) -> Callable[[Callable[..., Any]], Rule]:
    """Makes a function the rule for these ops. `because` says what is wrong with them."""
    return lambda function: Rule(ops, function, because, examples, needs, **more)


def rules_in(module: ModuleType) -> list[Rule]:
    rules = (each for each in vars(module).values() if isinstance(each, Rule))
    return [rule for rule in rules if rule.function.__module__ == module.__name__]
