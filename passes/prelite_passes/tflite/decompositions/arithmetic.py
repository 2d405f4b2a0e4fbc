"""Arithmetic that sums and products can do."""

import math
import operator
from functools import partial, reduce

import numpy as np

from prelite_passes.ir.types import BOOL, FLOAT32
from prelite_passes.rewrite.pattern import Pattern
from prelite_passes.rewrite.rules import (
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    fixed,
    integers,
    lowers,
    one_of,
    op,
    require,
    usual,
)

_LONGEST_CUMSUM = 1024
"""The matrix for a longer cumulative sum would take more than a megabyte."""
_MOST_SUMMANDS = 2**16
"""The sum of more int16 values may overflow the 32 bits in which the kernels add them."""

_X, _POSITIVE = usual(3, 4, least=1), usual(3, 4, low=0.1, least=1)
_basic = partial(lowers, because="more runtimes and types have sums and products")


@_basic("tfl.neg", examples=[example(_X)], counter_examples=[example(integers(3, high=9))])
def negation(b: TfliteBuilder, x: Expr) -> Expr | None:
    return x * -1.0 if x.dtype == FLOAT32 else None


@_basic("tfl.square", examples=[example(_X)])
def square(b: TfliteBuilder, x: Expr) -> Expr:
    return x * x


@_basic("tfl.squared_difference", examples=[example(_X, usual(3, 1, least=1))])
def squared_difference(b: TfliteBuilder, x: Expr, y: Expr) -> Expr | None:
    if x.dtype != FLOAT32:
        return None
    difference = x - y
    return difference * difference


@_basic(
    "tfl.pow",
    examples=[example(_X, 3.0), example(_POSITIVE, 0.5), example(_POSITIVE, -0.5)],
    counter_examples=[example(_POSITIVE, 1.7), example(_X, [2.0, 2.0, 3.0, 2.0])],
)
def small_power(b: TfliteBuilder, x: Expr, exponent: Expr) -> Expr | None:
    if x.dtype != FLOAT32 or exponent.constant is None or exponent.shape:
        return None
    if (power := float(exponent.constant)) in (2, 3, 4):
        return reduce(operator.mul, [x] * int(power))
    return b.op("tfl.sqrt" if power > 0 else "tfl.rsqrt", x) if abs(power) == 0.5 else None


@_basic("tfl.add_n", examples=[example(*[fixed(3, 4) for _ in range(3)], absolute=1e-4)])
def sum_of_many(b: TfliteBuilder, *terms: Expr) -> Expr:
    return reduce(operator.add, terms)


@_basic(
    "tfl.div",
    examples=[
        example(_X, [2.0, -3.0, 0.1, 7.0], fused_activation_function="RELU"),
        example(_X, example(_POSITIVE, op="tfl.sqrt")),
    ],
    counter_examples=[example(_X, _POSITIVE), example(_X, [2.0, 0.0, 1.0, 1.0])],
)
def simple_quotient(
    b: TfliteBuilder, x: Expr, y: Expr, *, fused_activation_function: str
) -> Expr | None:
    """Write a division by a constant or by a square root as a product."""
    if x.dtype != FLOAT32:
        return None
    if radicands := y.operands_of("tfl.sqrt"):
        factor = b.op("tfl.rsqrt", *radicands)
    elif y.constant is not None and (np.abs(y.constant) >= np.finfo(np.float32).tiny).all():
        factor = b.expr(1 / y.constant)
    else:
        return None
    return b.op("tfl.mul", x, factor, fused_activation_function=fused_activation_function)


@_basic(
    "tfl.cumsum",
    examples=[
        example(usual(2, 5, 3, least=1), axis, exclusive=exclusive, reverse=reverse, absolute=1e-4)
        for axis, exclusive, reverse in [(1, False, False), (-1, True, False), (1, True, True)]
    ],
)
def cumulative_sum(
    b: TfliteBuilder, x: Expr, axis: Expr, *, exclusive: bool, reverse: bool
) -> Expr | None:
    """Write a cumulative sum as a product with a triangular matrix of ones."""
    if x.dtype != FLOAT32:
        return None
    along = int(axis.need_constant("its axis").item())
    size = x.need_size(along, "the summed axis")
    require(size <= _LONGEST_CUMSUM, f"it sums more than {_LONGEST_CUMSUM} values")
    ones = np.tri(size, k=-int(exclusive), dtype=np.float32)
    last = b.move_axis(x, along, -1)
    sums = b.op("tfl.fully_connected", last, ones.T if reverse else ones, None, keep_num_dims=True)
    return b.move_axis(sums, -1, along)


@_basic(
    "tfl.cast",
    examples=[example(_X, out_data_type=BOOL)],
    counter_examples=[example(integers(3, high=9), out_data_type=BOOL)],
)
def cast_to_bool(b: TfliteBuilder, x: Expr) -> Expr | None:
    return b.not_equal(x, 0.0) if (x.dtype, b.result_type()) == (FLOAT32, BOOL) else None


@_basic(
    "tfl.one_hot",
    examples=[example(integers(2, 3, low=-1, high=5, least=1), 4, 2.0, -1.0, axis=1)],
)
def one_hot(
    b: TfliteBuilder, indices: Expr, depth: Expr, on: Expr, off: Expr, *, axis: int
) -> Expr | None:
    if on.dtype != FLOAT32:
        return None
    classes = np.arange(depth.need_constant("its depth").item())
    return b.move_axis(b.where(b.equal(b.expand(indices, -1), classes), on, off), -1, axis)


@lowers(
    "tfl.mean",
    "tfl.sum",
    because="an int16 kernel's sum could overflow",
    examples=[example(usual(2, 300, 250, low=0.1, high=9, batched=False), [1, -1], relative=1e-3)],
    counter_examples=[example(fixed(2, 30, 25), [1, 2])],
)
def long_reduction(b: TfliteBuilder, x: Expr, axes: Expr, *, keep_dims: bool) -> Expr | None:
    """Reduces the longest axis first, and then the others."""
    if x.dtype != FLOAT32 or axes.constant is None or x.known_shape is None:
        return None
    sizes = {axis % x.rank: x.shape[axis] or 1 for axis in axes.constant.ravel().tolist()}
    if len(sizes) < 2 or math.prod(sizes.values()) <= _MOST_SUMMANDS:
        return None
    first = b.op(b.node.op, x, [max(sizes, key=sizes.__getitem__)], keep_dims=True)
    return b.op(b.node.op, first, axes, keep_dims=keep_dims)


def _mean(x: Pattern) -> Pattern:
    return op("tfl.mean", x, constant().named("axes"), keep_dims=True)


_SHARED = usual(3, 4, shared=True, least=1)
_MEAN = example(_SHARED, [1], op="tfl.mean", keep_dims=True)
_VARIANCE, _RESIDUE = (
    example(example(_SHARED, _MEAN, op=name), [1], op="tfl.mean", keep_dims=True)
    for name in ("tfl.squared_difference", "tfl.sub")
)
_CENTRE = _mean(capture("x")).named("centre")
_ERROR_OF_THE_MEAN = _mean(capture("x") - _CENTRE)


@lowers(
    op(
        "tfl.sub",
        capture("variance"),
        one_of(_ERROR_OF_THE_MEAN * _ERROR_OF_THE_MEAN, op("tfl.square", _ERROR_OF_THE_MEAN)),
    ),
    because="the term corrects only the rounding of a float mean, and its range is all noise",
    examples=[
        example(_VARIANCE, example(_RESIDUE, op="tfl.square"), fused_activation_function="RELU")
    ],
)
def corrected_variance(
    b: TfliteBuilder, variance: Expr, *, fused_activation_function: str
) -> Expr | None:
    """Drops `mean(x - mean(x))**2`, which is 0, from a two-pass variance."""
    if not variance.has_shape_of(b.wrap(b.node.output)):
        return None
    return b.activation(variance, fused_activation_function)
