"""Integer arithmetic that a model does in float64, as TensorFlow's `/` of two integers is.

In float32, ceil(21 / 7) can be 4. These rules run before float64 is narrowed.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from prelite_passes.analysis.narrowing import (
    AT_ZERO_DIVISOR,
    COMPARISONS,
    FLOAT64,
    ROUNDINGS,
    may_cancel,
)
from prelite_passes.ir import Node
from prelite_passes.ir.types import INT32, INT64
from prelite_passes.lowering.ratios import (
    ZERO_DIVISOR,
    Integer,
    NotExactError,
    Ratio,
    RatioReader,
    Rounding,
    need,
)
from prelite_passes.rewrite.rules import Builder, Expr, example, integers, lowers

_BECAUSE = "float32 would round integer arithmetic that the model does in float64"
_NEEDS = "float64 operands that are ratios of integers"


def _reads_float64(node: Node) -> bool:
    is_float64 = bool(node.inputs) and node.inputs[0].type.dtype == FLOAT64
    return is_float64 and AT_ZERO_DIVISOR not in node.attrs


def _exactly(b: Builder, operands: tuple[Expr, ...], compute: Callable[..., Expr]) -> Expr | None:
    """Calls `compute` with a reader and the operands as ratios, or returns None if inexact.

    Where a divisor is 0, the float result stays.
    """
    if b.target.lacks("FloorDiv", INT32) or all(x.fact.constant for x in operands):
        return None
    reader = RatioReader(b)
    try:
        result = b.cast(compute(reader, *map(reader.read, operands)), b.result_type())
    except NotExactError:
        return None
    if not reader.zero_divisors:
        return result
    (original,) = b.same_op(*operands)
    original.value.node.attrs[AT_ZERO_DIVISOR] = True
    chosen = b.where(reduce(operator.or_, reader.zero_divisors), original, result)
    chosen.value.node.attrs[ZERO_DIVISOR] = True
    return chosen


def _tensors(b: Builder, *numbers: Integer) -> list[Expr]:
    """Returns the numbers in int32 if each is small or has that type, and else in int64."""
    is_narrow = all(
        each.bound < 2**31 if isinstance(each.value, int) else each.value.dtype == INT32
        for each in numbers
    )
    return [b.cast(each.value, INT32 if is_narrow else INT64) for each in numbers]


def _rounded(b: Builder, ratio: Ratio, how: str) -> Expr:
    """Rounds the ratio as the op named by `how` does.

    A cast rounds towards zero, and `Round` sends a tie to the even side.
    """
    numerator, denominator = _tensors(b, ratio.numerator, ratio.denominator)
    if ratio.denominator.number == 1:
        return numerator
    below = numerator // denominator
    if how == "Floor":
        return below
    remainder = numerator - below * denominator
    goes_up = b.not_equal(remainder, 0)
    if how == "Cast":
        goes_up = goes_up & (below < 0)
    elif how != "Ceil":
        down, up = b.abs(remainder), b.abs(denominator - remainder)
        goes_up = (up < down) | (b.equal(up, down) & b.equal(below % 2, 1))
    return below + b.cast(goes_up, below.dtype)


def _in_float64(*shape: int, low: int = -200, high: int = 200, **more: Any) -> Any:
    return example(integers(*shape, low=low, high=high, **more), op="Cast", DstT="float64")


def _of(op: str, x: Any, y: Any) -> Any:
    return example(x, np.float64(y) if isinstance(y, float) else y, op=op)


_N, _DIVISOR = _in_float64(4, 64), _in_float64(4, 64, low=-6, high=7)
_TIMES = _in_float64(4, 8, low=17 * 10**11, high=17 * 10**11 + 99, dtype="int64")
_SEVENTHS, _QUOTIENT = _of("RealDiv", _N, 7.0), _of("RealDiv", _N, _DIVISOR)


@lowers(
    *ROUNDINGS,
    "Cast",
    because=_BECAUSE,
    needs=_NEEDS,
    examples=[
        *(example(_QUOTIENT, op=op) for op in ("Ceil", "Round")),
        example(_of("AddV2", _of("Mul", _SEVENTHS, 3.0), 0.5), op="Floor"),
        example(_of("Mul", _N, -0.1), op="Cast", DstT="int32"),
        example(example(_of("RealDiv", _TIMES, 7.0), op="Ceil"), op="Cast", DstT="int64"),
    ],
    when=_reads_float64,
)
def rounded_ratio(b: Builder, x: Expr) -> Expr | None:
    if b.node.op == "Cast" and not b.result_type().is_integer:
        return None
    return _exactly(b, (x,), lambda _, ratio: _rounded(b, ratio, b.node.op))


@lowers(
    "FloorDiv",
    "FloorMod",
    because=_BECAUSE,
    needs=_NEEDS,
    examples=[example(_in_float64(4, 8, high=2**26), np.float64(7.5))],
    when=_reads_float64,
)
def divided_ratios(b: Builder, x: Expr, y: Expr) -> Expr | None:
    def compute(reader: RatioReader, dividend: Ratio, divisor: Ratio) -> Expr:
        need(not (dividend.rounding or divisor.rounding))
        *numerators, denominator = dividend.cross_products(reader.without_zeros(divisor))
        first, second = _tensors(b, *numerators)
        if b.node.op == "FloorDiv":
            return first // second
        return _as_float(b, first % second, denominator)

    return _exactly(b, (x, y), compute)


@lowers(
    *COMPARISONS,
    because=_BECAUSE,
    needs=_NEEDS,
    examples=[
        example(_QUOTIENT, _SEVENTHS, op="LessEqual"),
        example(
            _of("RealDiv", _in_float64(4, 64, low=0, high=9), 10.0), np.float64(0.3), op="Equal"
        ),
        example(_TIMES, _TIMES, op="Greater"),
    ],
    when=_reads_float64,
)
def compared_ratios(b: Builder, x: Expr, y: Expr) -> Expr | None:
    def compute(_: RatioReader, left: Ratio, right: Ratio) -> Expr:
        need(left.rounding + right.rounding <= Rounding.SEVERAL)
        first, second, denominator = left.cross_products(right)
        if isinstance(denominator.value, Expr):
            sign = Integer(b.sign(denominator.value), 1)
            first, second = first * sign, second * sign
        return b.op(b.node.op, *_tensors(b, first, second))

    return _exactly(b, (x, y), compute)


def _as_float(b: Builder, numerator: Expr, denominator: Integer) -> Expr:
    result = b.cast(numerator, FLOAT64)
    return result if denominator.number == 1 else result / b.cast(denominator.value, FLOAT64)


@lowers(
    "Add",
    "AddV2",
    "Sub",
    because="float32 would lose the difference of two large integers, such as timestamps",
    needs=_NEEDS,
    examples=[
        example(_TIMES, _TIMES, op="Sub"),
        example(example(_TIMES, [1], op="ReverseV2"), np.float64(-17e11 - 0.5), op="AddV2"),
    ],
    when=_reads_float64,
    last=True,
)
def difference_of_ratios(b: Builder, x: Expr, y: Expr) -> Expr | None:
    if not may_cancel([x.fact, y.fact]):
        return None

    def compute(reader: RatioReader, left: Ratio, right: Ratio) -> Expr:
        """Adds or subtracts the ratios in integers.

        The result is not rounded to a whole number, so rounded operands do no harm.
        """
        need(not reader.zero_divisors)
        first, second, denominator = left.cross_products(right)
        total = first + (-second if b.node.op == "Sub" else second)
        return _as_float(b, b.expr(total.value), denominator)

    return _exactly(b, (x, y), compute)
