"""Patterns: formulas that describe several connected nodes.

    x = capture("x")
    mish = x * op("Tanh", op("Softplus", x))

A rule gives one to `lowers` in place of its ops. `matcher.py` finds where it occurs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.ir.tfl.opcodes import PREFIX
from prelite_passes.ops.operators import OPERATORS

_Operator = Callable[["Pattern", Any], "Pattern"]


def _binary(symbol: str) -> tuple[_Operator, _Operator]:
    """An operator's method, and its reflected method."""
    return (
        lambda self, other: op(OPERATORS[symbol], self, other),
        lambda self, other: op(OPERATORS[symbol], other, self),
    )


def _comparison(symbol: str, mirrored: str) -> _Operator:
    """Make a comparison's method, whose pattern for `x < y` also matches `y > x`."""
    return lambda self, other: one_of(
        op(OPERATORS[symbol], self, other), op(OPERATORS[mirrored], other, self)
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Pattern:
    """A pattern that matches any value. Its subclasses demand more."""

    name: str = ""
    """The parameter of the rule's function that gets the value, if there is one."""

    __array_ufunc__ = None  # This makes numpy leave `array * pattern` to `__rmul__`.

    def named(self, name: str) -> Self:
        """The same pattern, which also captures the value that it matches."""
        return replace(self, name=name)

    def unshared(self) -> "Pattern":
        """The same pattern, for a node whose results nothing outside the match uses."""
        raise TypeError("only the pattern of an op can be unshared")

    __add__, __radd__ = _binary("+")
    __sub__, __rsub__ = _binary("-")
    __mul__, __rmul__ = _binary("*")
    __truediv__, __rtruediv__ = _binary("/")
    __floordiv__, __rfloordiv__ = _binary("//")
    __mod__, __rmod__ = _binary("%")
    __pow__, __rpow__ = _binary("**")
    __matmul__, __rmatmul__ = _binary("@")
    __and__, __rand__ = _binary("&")
    __or__, __ror__ = _binary("|")
    __lt__, __le__ = _comparison("<", ">"), _comparison("<=", ">=")
    __gt__, __ge__ = _comparison(">", "<"), _comparison(">=", "<=")

    def __neg__(self) -> "Pattern":
        return op(OPERATORS["unary -"], self)

    def __invert__(self) -> "Pattern":
        return op(OPERATORS["~"], self)

    def __bool__(self) -> bool:
        raise TypeError("a pattern has no truth value; use `one_of` for alternatives")


@dataclass(frozen=True, eq=False)
class Constant(Pattern):
    value: Array | None
    """The value that the constant must have, or None for any constant."""
    relative: float


@dataclass(frozen=True, eq=False)
class Absent(Pattern):
    """Matches an optional operand of a `tfl` op that is left out."""


@dataclass(frozen=True, eq=False)
class Many(Pattern):
    """Matches all the operands that the other patterns of an op leave over."""


@dataclass(frozen=True, eq=False)
class Op(Pattern):
    ops: tuple[str, ...]
    operands: tuple[Pattern, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    index: int = 0
    is_unshared: bool = False

    def result(self, index: int) -> "Op":
        """The same pattern, for another of the op's results than the first."""
        return replace(self, index=index)

    def unshared(self) -> "Op":
        return replace(self, is_unshared=True)


@dataclass(frozen=True, eq=False)
class OneOf(Pattern):
    alternatives: tuple[Pattern, ...]

    def unshared(self) -> "OneOf":
        return replace(self, alternatives=tuple(each.unshared() for each in self.alternatives))


ANY = Pattern()
"""Matches any operand, or any value of an attribute, and captures nothing."""


def capture(name: str) -> Pattern:
    """Matches any operand or attribute value. All places with one name must hold the same."""
    return Pattern(name=name)


def constant(value: Any = None, *, relative: float = 0.0) -> Pattern:
    """Matches a constant with this value, or any constant if no value is given.

    A float is first rounded to the constant's type, and may then differ by the `relative` error.
    An array matches only its own shape. A number matches a scalar. It also matches a tensor that is
    filled with the number, where broadcasting gives the same result as with a scalar.
    """
    array = None if value is None else np.asarray(value)
    if array is not None and array.dtype.kind not in "biufc":
        raise TypeError(f"{value!r} is neither a pattern nor a number or an array of numbers")
    return Constant(array, relative)


def many(name: str = "") -> Pattern:
    """Matches any number of an op's operands, and captures them as a list."""
    return Many(name=name)


def op(names: str | Sequence[str], /, *operands: Any, **attrs: Any) -> Op:
    """Matches a node that has one of these ops, these operands and these attributes.

    An operand is a pattern, the value of a constant, or None if a `tfl` op leaves it out. An
    attribute is a value, `ANY` or a `capture`.
    """
    ops = (names,) if isinstance(names, str) else tuple(names)
    if any(each is None for each in operands) and not all(n.startswith(PREFIX) for n in ops):
        raise TypeError("None is not a pattern; use `ANY` for an operand that does not matter")
    patterns = tuple(map(_as_pattern, operands))
    if sum(isinstance(each, Many) for each in patterns) > 1:
        raise TypeError("only one of an op's operands can be `many`")
    for key, wanted in attrs.items():
        if isinstance(wanted, Pattern) and type(wanted) is not Pattern:
            raise TypeError(f"the attribute '{key}' must be a value, `ANY` or a `capture`")
    attrs = {key: tuple(v) if isinstance(v, list) else v for key, v in attrs.items()}
    return Op(ops, patterns, attrs)


def one_of(*alternatives: Any) -> Pattern:
    """Matches what any of the alternatives matches. They are tried in order."""
    if not alternatives or any(isinstance(each, Many) for each in alternatives):
        raise TypeError("`one_of` needs alternatives that each match one value")
    return OneOf(tuple(map(_as_pattern, alternatives)))


def _as_pattern(operand: Any) -> Pattern:
    if operand is None:
        return Absent()
    return operand if isinstance(operand, Pattern) else constant(operand)


def roots(pattern: Pattern) -> list[Op]:
    """The alternatives for the node that a rule replaces. That node is never captured."""
    if isinstance(pattern, OneOf):
        return [root for each in pattern.alternatives for root in roots(each)]
    if not isinstance(pattern, Op):
        raise TypeError("the outermost part of a rule's pattern must be an op")
    return [replace(pattern, name="", is_unshared=False)]


class Summary(NamedTuple):
    always_captured: frozenset[str]
    ever_captured: frozenset[str]
    """All captured names, including those that only some alternatives capture."""
    has_unshared: bool


def summarize(pattern: Pattern) -> Summary:
    own = frozenset([pattern.name] if pattern.name else [])
    if isinstance(pattern, OneOf):
        parts = list(map(summarize, pattern.alternatives))
        always = own | frozenset.intersection(*(each.always_captured for each in parts))
    else:
        inner = (*pattern.operands, *pattern.attrs.values()) if isinstance(pattern, Op) else ()
        parts = [summarize(each) for each in inner if isinstance(each, Pattern)]
        always = own.union(*(each.always_captured for each in parts))
    is_unshared = isinstance(pattern, Op) and pattern.is_unshared
    return Summary(
        always,
        own.union(*(each.ever_captured for each in parts)),
        is_unshared or any(each.has_unshared for each in parts),
    )
