"""Functions that older releases have no op for."""

import math
from functools import partial

from prelite_passes.ir.types import FLOAT32
from prelite_passes.lowering.approximation import approximate, keeping_nan
from prelite_passes.lowering.error_function import erf
from prelite_passes.rewrite.rules import (
    Expr,
    TfliteBuilder,
    example,
    floats,
    integers,
    lowers,
    require,
    usual,
)

_newer = partial(lowers, because="older releases lack it")
_FINITE = floats(4, 16, low=-1e4, high=1e4)


@_newer(
    "tfl.gelu",
    examples=[example(_FINITE, absolute=2e-6), example(_FINITE, approximate=True, absolute=2e-6)],
)
def gelu(b: TfliteBuilder, x: Expr, *, approximate: bool) -> Expr:
    """Write GELU with `erf`, or with `tanh` if it is approximate or will be quantized.

    The form with `tanh` is off by less than 5e-4, which is less than 8-bit weights are.
    """
    if approximate or b.target.integers:
        root = math.sqrt(2 / math.pi)
        gate = b.tanh(x * (x * x * (0.044715 * root) + root))
    else:
        gate = erf.function(b, x * math.sqrt(0.5))
    return x * (gate * 0.5 + 0.5)


@_newer("tfl.sign", examples=[example(floats(4, 16)), example(integers(4, 8, low=-3, high=3))])
def sign(b: TfliteBuilder, x: Expr) -> Expr:
    return b.where(x > 0, 1, b.where(x < 0, -1, x))


def _atan_over_x(square: float) -> float:
    return math.atan(root := math.sqrt(square)) / root


@_newer("tfl.atan2", examples=[example(floats(4, 16, batched=False), floats(4, 16, batched=False))])
def atan2(b: TfliteBuilder, y: Expr, x: Expr) -> Expr:
    """A polynomial gives the angle within the first octant, and reflections give the others."""
    require(x.dtype == FLOAT32, "it is not float32")
    height, width = b.abs(y), b.abs(x)
    ratio = b.minimum(height, width) / b.maximum(height, width)
    on_diagonal = b.cast(height > 0.0, FLOAT32)  # The quotient of two zeros or infinities is NaN.
    ratio = b.where(b.equal(height, width), on_diagonal, ratio)
    angle = ratio * approximate(ratio * ratio, _atan_over_x, 0, 1, 9)
    angle = b.where(height > width, math.pi / 2 - angle, angle)
    angle = b.where(_has_minus_sign(b, x), math.pi - angle, angle)
    angle = b.where(_has_minus_sign(b, y), -angle, angle)
    return keeping_nan(b, x, keeping_nan(b, y, angle))


def _has_minus_sign(b: TfliteBuilder, x: Expr) -> Expr:
    """Whether `x` is negative or -0. The reciprocal tells -0 from 0."""
    return x + 1.0 / x < 0.0


@_newer(
    "tfl.reduce_all",
    examples=[example(example(usual(4, 3), -1.0, op="tfl.greater"), [1], keep_dims=True)],
)
def reduce_all(b: TfliteBuilder, x: Expr, axes: Expr, *, keep_dims: bool) -> Expr:
    return ~b.op("tfl.reduce_any", ~x, axes, keep_dims=keep_dims)
