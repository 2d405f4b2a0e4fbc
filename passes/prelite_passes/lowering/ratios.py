"""Reading a float64 computation on integers as a ratio of two integers.

A computation is read only if float64 gives the exact result wherever rounding or comparing could
tell. So `n / 7 + 1` is read, and `n / 49 * 49`, which float64 makes less than 1 at n = 1, is not.
"""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from fractions import Fraction

import numpy as np

from prelite_passes.ir import Array, Value
from prelite_passes.ir.types import BOOL, INT32, INT64
from prelite_passes.rewrite.rules import Builder, Expr

ZERO_DIVISOR = "_prelite_zero_divisor"
"""Marks a SelectV2 that chooses the float result where a divisor is 0, and else the exact one."""

_MOVEMENTS = (
    *("Reshape", "ExpandDims", "Squeeze", "Transpose", "Tile"),
    *("StridedSlice", "Slice", "GatherV2", "ReverseV2", "Unpack", "SplitV"),
)
"""Ops that only move the elements of their first operand."""
_MOVEMENT_OPTIONS = ("_mask", "squeeze_dims", "batch_dims", "axis", "num", "num_split")
"""The endings of the names of those ops' attributes, without the ones that give types."""
_LARGEST_WHOLE = 2**53
"""Up to here float64 holds every integer, so a model's integers are assumed to be no larger."""
_LARGEST_DENOMINATOR = 2**20
_MAX_DEPTH = 32


class NotExactError(Exception):
    """The computation has no exact form in the runtime's integer ops."""


def need(holds: object) -> None:
    if not holds:
        raise NotExactError


@dataclass(frozen=True)
class Integer:
    """A number or a tensor, with a bound on its magnitude. Arithmetic on it cannot overflow."""

    value: int | Expr
    bound: int

    def __post_init__(self) -> None:
        need(self.bound < 2**63)

    @staticmethod
    def of(number: int) -> "Integer":
        return Integer(number, abs(number))

    @property
    def number(self) -> int | None:
        return self.value if isinstance(self.value, int) else None

    @property
    def wide(self) -> int | Expr:
        """The value in int64, if it is a tensor."""
        if isinstance(self.value, int) or self.value.dtype == INT64:
            return self.value
        return self.value.emitter.op("Cast", self.value, DstT=INT64)

    def __add__(self, other: "Integer") -> "Integer":
        bound = self.bound + other.bound
        need(bound < 2**63)
        return Integer(self.wide + other.wide, bound)

    def __mul__(self, other: "Integer") -> "Integer":
        if 1 in (self.number, other.number):
            return other if self.number == 1 else self
        bound = self.bound * other.bound
        need(bound < 2**63)
        return Integer(self.wide * other.wide, bound)

    def __neg__(self) -> "Integer":
        return Integer(0 - self.wide, self.bound)


ONE = Integer.of(1)


class Rounding(IntEnum):
    """How float64's result relates to the true ratio."""

    NONE = 0
    ONCE = 1
    """The result is the nearest float64, so equal ratios give equal floats."""
    SEVERAL = 2
    """The result may be off in its last bits, unless the denominator is a power of two."""


@dataclass(frozen=True)
class Ratio:
    """A numerator over a denominator. If the denominator is a number, it is positive."""

    numerator: Integer
    denominator: Integer = ONE
    rounding: Rounding = Rounding.NONE

    @property
    def fraction(self) -> Fraction | None:
        """The value, if it is a scalar constant."""
        top, bottom = self.numerator.number, self.denominator.number
        return None if top is None or bottom is None else Fraction(top, bottom)

    def __neg__(self) -> "Ratio":
        return replace(self, numerator=-self.numerator)

    def cross_products(self, other: "Ratio") -> tuple[Integer, Integer, Integer]:
        """Returns both numerators over a common denominator, and that denominator."""
        if self.denominator.number and self.denominator.number == other.denominator.number:
            return self.numerator, other.numerator, self.denominator
        return (
            self.numerator * other.denominator,
            other.numerator * self.denominator,
            self.denominator * other.denominator,
        )

    def __add__(self, other: "Ratio") -> "Ratio":
        need(not (self.rounding and other.rounding))
        first, second, denominator = self.cross_products(other)
        is_rounded = self.rounding or other.rounding
        return Ratio(first + second, denominator, Rounding.SEVERAL if is_rounded else Rounding.NONE)

    def __mul__(self, other: "Ratio") -> "Ratio":
        rounded, exact = (self, other) if self.rounding else (other, self)
        need(not exact.rounding)
        need(not rounded.rounding or _product_rounds_back(rounded, exact))
        return Ratio(
            self.numerator * other.numerator,
            self.denominator * other.denominator,
            Rounding.SEVERAL if rounded.rounding else Rounding.NONE,
        )

    def __truediv__(self, other: "Ratio") -> "Ratio":
        need(not other.rounding)
        divisor = other.numerator.number
        if divisor is not None and divisor < 0:
            return -self / -other
        is_exact = divisor is not None and _odd_part(divisor) == 1
        return Ratio(
            self.numerator * other.denominator,
            self.denominator * other.numerator,
            Rounding(min(self.rounding + (not is_exact), Rounding.SEVERAL)),
        )


def _odd_part(number: int) -> int:
    return abs(number) // (number & -number) if number else 0


def _product_rounds_back(rounded: Ratio, exact: Ratio) -> bool:
    """Whether float64 finds a product that is whole, although one factor was rounded."""
    if (constant := rounded.fraction) is not None:
        return abs(Fraction(float(constant)) - constant) <= abs(constant) / 2**54
    # If the factor cannot cancel the denominator, the product is whole only where nothing rounded.
    factor, denominator = exact.numerator.number, rounded.denominator.number
    return factor is not None and math.gcd(_odd_part(factor), denominator or 0) == 1


class RatioReader:
    """Makes the integer ops that compute the numerator and denominator of float64 values."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._feeds = b.analysis.module.feeds
        self._ratios: dict[Value, Ratio] = {}
        self.zero_divisors: list[Expr] = []
        """Masks that are true where a divisor is 0. The ratios that were read do not hold there."""

    def read(self, x: Expr, depth: int = 0) -> Ratio:
        need(depth < _MAX_DEPTH)
        if x.value not in self._ratios:
            self._ratios[x.value] = self._read(x, depth + 1)
        return self._ratios[x.value]

    def _read(self, x: Expr, depth: int) -> Ratio:
        if (array := x.constant) is not None:
            return self._constant(array)
        if x.value.node.op in ("Identity", "StopGradient") and x.value not in self._feeds:
            return self.read(self._b.wrap(x.value.node.inputs[0]), depth)
        if source := x.operands_of("Cast"):
            return self._cast(source[0])
        if (node := x.made_by("SelectV2")) and ZERO_DIVISOR in node.attrs:
            is_zero, _, exact = x.operands_of("SelectV2")
            self.zero_divisors.append(is_zero)
            return self.read(exact, depth)
        if node := x.made_by(*_MOVEMENTS):
            first, *rest = x.operands_of(node.op)
            ratio = self.read(first, depth)
            need(ratio.denominator.number and isinstance(ratio.numerator.value, Expr))
            attrs = {key: node.attrs[key] for key in node.attrs if key.endswith(_MOVEMENT_OPTIONS)}
            moved = self._b.results(node.op, ratio.numerator.value, *rest, **attrs)[x.value.index]
            return replace(ratio, numerator=Integer(moved, ratio.numerator.bound))
        node = x.made_by("Add", "AddV2", "Sub", "Mul", "RealDiv", "Neg", "Maximum", "Minimum")
        if node is None:
            raise NotExactError
        return self._apply(node.op, *(self.read(each, depth) for each in x.operands_of(node.op)))

    def _apply(self, op: str, *operands: Ratio) -> Ratio:
        if op == "Neg":
            return -operands[0]
        x, y = operands
        if op == "RealDiv":
            return x / self.without_zeros(y)
        if op in ("Maximum", "Minimum"):
            first, second, denominator = x.cross_products(y)
            need(denominator.number)
            chosen = self._b.op(op, first.wide, second.wide)
            numerator = Integer(chosen, max(first.bound, second.bound))
            return Ratio(numerator, denominator, max(x.rounding, y.rounding))
        return x * y if op == "Mul" else x + (-y if op == "Sub" else y)

    def without_zeros(self, divisor: Ratio) -> Ratio:
        """Replaces each 0 in the divisor by 1, as LiteRT stops at an integer division by zero."""
        need(divisor.numerator.number != 0)
        value = divisor.numerator.value
        if isinstance(value, int) or (value.constant is not None and value.constant.all()):
            return divisor
        self.zero_divisors.append(is_zero := self._b.equal(value, 0))
        nonzero = value + self._b.cast(is_zero, value.dtype)
        return replace(divisor, numerator=Integer(nonzero, divisor.numerator.bound))

    def _cast(self, source: Expr) -> Ratio:
        need(source.dtype.is_integer or source.dtype == BOOL)
        bits = 8 * np.dtype(source.dtype.numpy).itemsize
        is_narrow = bits < 32 or source.dtype == INT32
        bound = 2 ** (bits - (source.dtype == INT32))
        value = self._b.cast(source, INT32 if is_narrow else INT64)
        return Ratio(Integer(value, min(bound, _LARGEST_WHOLE)))

    def _constant(self, array: Array) -> Ratio:
        need(array.size and np.isfinite(array).all())
        if array.ndim:
            bound = int(abs(array).max())
            need(bound <= _LARGEST_WHOLE and not (array % 1).any())
            return Ratio(Integer(self._b.expr(array.astype(np.int64), INT64), bound))
        stored = Fraction(float(array))
        meant = stored.limit_denominator(_LARGEST_DENOMINATOR)
        need(float(meant) == stored)
        rounding = Rounding.NONE if meant == stored else Rounding.ONCE
        return Ratio(Integer.of(meant.numerator), Integer.of(meant.denominator), rounding)
