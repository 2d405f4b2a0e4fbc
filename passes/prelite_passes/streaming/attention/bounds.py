"""This module has the interval arithmetic that says what a mask is for a set of pairs of steps.

The pairs are those whose *distance*, the query's position less the key's, lies in an interval.
Integers that are linear in the positions are followed exactly, so that a comparison of two ranges
is decided for every length.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from prelite_passes.ir import Array, DType, Node
from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ir.types import BOOL
from prelite_passes.ops import evaluation
from prelite_passes.ops.formulas import Exact

FILL = 1e4
"""A number of this magnitude is a mask's fill. Smaller ones count as a part of the scores."""
_MASKED = -500.0
"""A fill that is scaled afterwards, as by the root of a head's size, must remain below this."""
_INFINITY = 1e300
"""This stands for an infinite constant, because `math.inf` means that there is no bound."""


class Interval(NamedTuple):
    low: float
    high: float

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def plus(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def times(self, other: "Interval") -> "Interval":
        ends = [a * b if a and b else 0.0 for a in self for b in other]
        return Interval(min(ends), max(ends))

    def hull(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))


class Line(NamedTuple):
    """A line is `per_query * query position + per_key * key position + offset`."""

    per_query: int
    per_key: int
    offset: Exact

    def plus(self, other: "Line") -> "Line":
        slopes = self.per_query + other.per_query, self.per_key + other.per_key
        return Line(*slopes, self.offset + other.offset)

    def times(self, factor: int) -> "Line":
        return Line(self.per_query * factor, self.per_key * factor, self.offset * factor)


@dataclass(frozen=True)
class Bounds:
    values: Interval
    fill: Interval
    """This bounds the fills that have been added to the value, or that it consists of."""
    line: Line | None = None
    """If this is set, every element equals it."""

    @staticmethod
    def between(low: float, high: float) -> "Bounds":
        fill = (each if FILL <= abs(each) < math.inf else 0.0 for each in (low, high))
        return Bounds(Interval(low, high), Interval(*fill))

    @staticmethod
    def of_constants(low: float, high: float) -> "Bounds":
        if math.isnan(low) or math.isnan(high):
            return UNKNOWN
        low, high = (min(max(float(each), -_INFINITY), _INFINITY) for each in (low, high))
        line = Line(0, 0, int(low)) if low == high and abs(low) < 2**53 and low % 1 == 0 else None
        return replace(Bounds.between(low, high), line=line)

    @staticmethod
    def of_array(array: Array | None) -> "Bounds":
        if array is None or not array.size or array.dtype.kind not in "biuf":
            return UNKNOWN
        return Bounds.of_constants(array.min(), array.max())

    @staticmethod
    def of_line(line: Line, distances: Interval) -> "Bounds":
        if not isinstance(line.offset, int):
            return replace(UNKNOWN, line=line)
        if line.per_query + line.per_key == 0:
            span = distances.times(_point(line.per_query))
        else:
            spans = (Interval(0, math.inf).times(_point(slope)) for slope in line[:2])
            span = reduce(Interval.plus, spans)
        return replace(Bounds.between(*span.plus(_point(line.offset))), line=line)

    @property
    def constant(self) -> float | None:
        return self.values.low if self.values.low == self.values.high else None

    @property
    def is_masked(self) -> bool:
        return self.fill.high <= _MASKED

    @property
    def may_be_masked(self) -> bool:
        return self.fill.low <= _MASKED


def _point(number: float) -> Interval:
    return Interval(number, number)


UNKNOWN = Bounds.between(-math.inf, math.inf)
_ZERO, _ONE = Bounds.of_constants(0, 0), Bounds.of_constants(1, 1)
_FRACTION = Bounds.between(0, 1)
_MOVEMENTS = {*evaluation.MOVEMENTS, *IDENTITIES, "EnsureShape"} - {"GatherV2"}


def bounds_of(node: Node, operands: Sequence[Bounds], distances: Interval) -> Bounds:
    """Return the bounds of a node's result, from those of its operands that hold data."""
    if node.op in _MOVEMENTS:
        return reduce(_either, operands)
    if node.op == "Cast":
        return _cast(node, *operands)
    if node.op in _COMPARISONS:
        return _COMPARISONS[node.op](_difference(*operands, distances=distances).values)
    if node.op == "Sub":
        return _difference(*operands, distances=distances)
    if node.op in ("FloorDiv", "FloorMod") and None not in (x.constant for x in operands):
        results = evaluation.apply(node, [np.array(x.constant) for x in operands])
        return Bounds.of_array(results[0]) if results else UNKNOWN
    result = _RULES[node.op](*operands) if node.op in _RULES else UNKNOWN
    return _on_its_line(result, distances)


def _on_its_line(x: Bounds, distances: Interval) -> Bounds:
    return Bounds.of_line(x.line, distances) if x.line and x.constant is None else x


def _either(first: Bounds, second: Bounds) -> Bounds:
    line = first.line if first.line == second.line else None
    return Bounds(first.values.hull(second.values), first.fill.hull(second.fill), line)


def _negated(x: Bounds) -> Bounds:
    return Bounds(-x.values, -x.fill, x.line and x.line.times(-1))


def _sum(*operands: Bounds) -> Bounds:
    def add(a: Bounds, b: Bounds) -> Bounds:
        line = a.line.plus(b.line) if a.line and b.line else None
        return Bounds(a.values.plus(b.values), a.fill.plus(b.fill), line)

    return reduce(add, operands)


def _difference(first: Bounds, second: Bounds, *, distances: Interval) -> Bounds:
    return _on_its_line(_sum(first, _negated(second)), distances)


def _product(first: Bounds, second: Bounds) -> Bounds:
    values = first.values.times(second.values)
    result = Bounds.of_constants(*values) if values.low == values.high else Bounds.between(*values)
    for x, factor in (first, second), (second, first):
        if x.line and factor.line and x.constant is None and factor.constant is not None:
            return replace(UNKNOWN, line=x.line.times(int(factor.constant)))
    for x, factor in (first, second), (second, first):
        if any(x.fill) and all(map(math.isfinite, factor.values)):
            return replace(result, fill=x.fill.times(factor.values))
    return result


def _quotient(dividend: Bounds, divisor: Bounds) -> Bounds:
    low, high = divisor.values
    is_apart_from_zero = low > 0 or high < 0
    inverse = Bounds.between(1 / high, 1 / low) if is_apart_from_zero else UNKNOWN
    return _product(dividend, inverse)


def _extreme(choose: Callable[[float, float], float]) -> Callable[[Bounds, Bounds], Bounds]:
    def rule(first: Bounds, second: Bounds) -> Bounds:
        values = Interval(*map(choose, first.values, second.values))
        if values.low == values.high:
            return Bounds.of_constants(*values)
        return Bounds(values, Interval(*map(choose, first.fill, second.fill)))

    return rule


_minimum, _maximum = _extreme(min), _extreme(max)


def _select(condition: Bounds, then: Bounds, otherwise: Bounds) -> Bounds:
    if condition.constant is None:
        return _either(then, otherwise)
    return then if condition.constant else otherwise


def _rising(function: Callable[[Array], Array]) -> Callable[[Bounds], Bounds]:
    def rule(x: Bounds) -> Bounds:
        with np.errstate(all="ignore"):
            low, high = function(np.array(x.values, float))
        if low == high or math.isnan(low) or math.isnan(high):
            return Bounds.of_constants(low, high)
        return Bounds.between(low, high)

    return rule


def _zero_if_masked(rule: Callable[[Bounds], Bounds]) -> Callable[[Bounds], Bounds]:
    return lambda x: _ZERO if x.is_masked else rule(x)


def _truth(*, is_true: bool, is_false: bool) -> Bounds:
    return _ONE if is_true else _ZERO if is_false else _FRACTION


def _is_nonzero(x: Interval) -> Bounds:
    return _truth(is_true=x.low > 0 or x.high < 0, is_false=not any(x))


def _logical_not(x: Bounds) -> Bounds:
    return _sum(_ONE, _negated(x))


def _cast(node: Node, x: Bounds) -> Bounds:
    dtype = node.output.type.dtype
    if dtype == BOOL:
        return _is_nonzero(x.values)
    target = dtype.numpy if isinstance(dtype, DType) else None
    if target is not None and target.kind in "iu":
        limits = np.iinfo(target)
        if target.itemsize < 4 and not limits.min <= x.values.low <= x.values.high <= limits.max:
            return UNKNOWN
        return x if x.line else _rising(np.trunc)(x)
    is_wide = target is not None and target.itemsize >= 4
    return x if is_wide or x.constant is not None else replace(x, line=None)


_COMPARISONS: dict[str, Callable[[Interval], Bounds]] = {
    "Less": lambda d: _truth(is_true=d.high < 0, is_false=d.low >= 0),
    "LessEqual": lambda d: _truth(is_true=d.high <= 0, is_false=d.low > 0),
    "Greater": lambda d: _truth(is_true=d.low > 0, is_false=d.high <= 0),
    "GreaterEqual": lambda d: _truth(is_true=d.low >= 0, is_false=d.high < 0),
    "NotEqual": _is_nonzero,
    "Equal": lambda d: _logical_not(_is_nonzero(d)),
}
"""Each takes the difference of the two operands."""
_RULES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(("Add", "AddV2", "AddN", "BiasAdd"), _sum),
    **dict.fromkeys(("Mul", "MulNoNan"), _product),
    **dict.fromkeys(("RealDiv", "DivNoNan"), _quotient),
    **dict.fromkeys(("Minimum", "LogicalAnd"), _minimum),
    **dict.fromkeys(("Maximum", "LogicalOr"), _maximum),
    "Abs": lambda x: _maximum(_maximum(x, _negated(x)), _ZERO),
    "ClipByValue": lambda x, low, high: _minimum(_maximum(x, low), high),
    "Exp": _zero_if_masked(_rising(np.exp)),
    "GatherV2": lambda table, indices: table if table.constant is not None else _entries(table),
    "Log": _rising(np.log),
    "LogSoftmax": lambda x: replace(UNKNOWN, fill=x.fill),
    "LogicalNot": _logical_not,
    "Neg": _negated,
    "Relu": _zero_if_masked(lambda x: _maximum(x, _ZERO)),
    "SelectV2": _select,
    "Sigmoid": _zero_if_masked(lambda x: _FRACTION),
    "Sign": _rising(np.sign),
    "Softmax": _zero_if_masked(lambda x: _FRACTION),
    "Sqrt": _rising(np.sqrt),
    "Square": lambda x: _maximum(_product(x, x), _ZERO),
}


def _entries(table: Bounds) -> Bounds:
    return replace(table, line=None)
