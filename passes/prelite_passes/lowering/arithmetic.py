"""Clipping, norms and cumulative ops."""

from functools import reduce

import numpy as np

from prelite_passes.ir.types import FLOAT32
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    Size,
    example,
    fixed,
    floats,
    lowers,
    require,
    usual,
)

_ROWS = floats(3, 8)


@lowers(
    "ClipByValue",
    because="the converter supports it only for some shapes",
    examples=[example(floats(3, 8, nan=False, low=-1e9, high=1e9), -0.5, fixed(low=0))],
)
def clip(b: Builder, x: Expr, low: Expr, high: Expr) -> Expr:
    return b.maximum(b.minimum(x, high), low)


@lowers("EuclideanNorm", because=LACKING, examples=[example(usual(3, 8), [1], keep_dims=True)])
def norm(b: Builder, x: Expr, axes: Expr, *, keep_dims: bool) -> Expr:
    require(x.dtype == FLOAT32, f"its operand is {x.dtype}")
    return b.sqrt(b.op("Sum", b.square(x), axes, keep_dims=keep_dims))


def _log_add_exp(b: Builder, x: Expr, y: Expr) -> Expr:
    """Computes log(exp(x) + exp(y)) as max(x, y) + softplus(-|x - y|), which cannot overflow."""
    larger = b.where(x > y, x, y)
    return b.where(b.is_finite(larger), larger + b.op("Softplus", -b.abs(x - y)), larger)


@lowers(
    "Cumprod",
    "CumulativeLogsumexp",
    because=LACKING,
    examples=[
        example(usual(3, 9), 1, absolute=1e-6),
        example(usual(6, 2), 0, exclusive=True, reverse=True, absolute=1e-6),
    ],
)
def cumulative(b: Builder, x: Expr, axis: Expr, *, exclusive: bool, reverse: bool) -> Expr:
    """Computes a parallel prefix scan in log2(length) rounds.

    Round n combines each element with the one 2**n places before it.
    """
    scan_axis, is_product = int(axis.need_constant("its axis")) % x.rank, b.node.op == "Cumprod"
    positions = b.range(length := x.size(scan_axis))
    column = b.reshape(positions, [length, *[1] * (x.rank - scan_axis - 1)])

    def shifted(items: Expr, distance: Size) -> Expr:
        is_in_range = column + distance < length if reverse else column >= distance
        sources = (
            b.minimum(positions + distance, length - 1)
            if reverse
            else b.maximum(positions - distance, 0)
        )
        return b.where(
            is_in_range, b.gather(items, sources, scan_axis), 1 if is_product else -np.inf
        )

    def combined(items: Expr, distance: Size) -> Expr:
        other = shifted(items, distance)
        return items * other if is_product else _log_add_exp(b, items, other)

    x = shifted(x, 1) if exclusive else x
    if isinstance(length, int):
        return reduce(combined, (2**n for n in range(max(0, length - 1).bit_length())), x)
    return b.loop(
        lambda step, _: step < length, lambda step, items: [2 * step, combined(items, step)], [1, x]
    )[1]
