"""Ops that only move elements, in forms that older releases have."""

from functools import partial

import numpy as np

from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.rules import (
    Expr,
    Size,
    TfliteBuilder,
    example,
    fixed,
    integers,
    lowers,
    require,
    usual,
)

_newer = partial(lowers, because="older releases lack it", quantized=True)
_STARTS = integers(3, low=-2, high=6, batched=False)


@_newer(
    "tfl.broadcast_to",
    examples=[
        example(fixed(3, 1), [2, 3, 4]),
        example(fixed(2), example(usual(3, 2, least=1), op="tfl.shape")),
        example(fixed(1, 4), [3, 4], quantize="int8"),
    ],
)
def broadcast_by_gathering(b: TfliteBuilder, x: Expr, shape: Expr) -> Expr:
    """Write BROADCAST_TO with GATHER, which takes more types than TILE in old releases."""
    rank = shape.need_size(0, "the result's rank")
    if x.rank < rank:
        x = b.reshape(x, [*[1] * (rank - x.rank), *x.sizes])
    for axis, (given, wanted) in enumerate(zip(x.sizes, b.elements(shape, rank), strict=True)):
        if isinstance(given, Expr):
            x = b.gather(x, b.minimum(b.range(wanted), given - 1), axis)
        elif given == 1 and (isinstance(wanted, Expr) or wanted != 1):
            x = b.gather(x, b.range(wanted) * 0, axis)
    return x


@_newer(
    "tfl.dynamic_update_slice",
    examples=[
        example(fixed(5, 2, 3), fixed(1, 2, 3), _STARTS),
        example(fixed(5, 4, 3), fixed(2, 4, 2), integers(3, high=4, dtype="int64", batched=False)),
        example(usual(5, 4, 3, least=1), fixed(1, 2, 3), _STARTS),
        example(fixed(2, 3), fixed(2, 3), [1, 1]),
        example(fixed(5, 2, 3), fixed(2, 2, 3), [2, 0, 0], quantize="int8"),
    ],
)
def update_by_gathering(b: TfliteBuilder, x: Expr, update: Expr, starts: Expr) -> Expr:
    """Write DYNAMIC_UPDATE_SLICE with GATHER.

    Slices at a computed position would have open sizes, whereas the gathered indices have fixed
    ones.
    """
    pairs = zip(x.fact.dims or (), update.fact.dims or (), strict=False)
    axes = [axis for axis, (size, length) in enumerate(pairs) if size != length]
    require(x.rank == update.rank, "its update has another rank")
    listed = b.elements(b.cast(starts, INT32), x.rank)
    return _updated(b, x, update, {axis: listed[axis] for axis in axes})


def _updated(b: TfliteBuilder, x: Expr, update: Expr, starts: dict[int, Size]) -> Expr:
    if not starts:
        return update
    (axis, wanted), *others = starts.items()
    size, length = x.size(axis), update.size(axis)
    start = b.clip(b.expr(wanted, INT32), 0, size - length)
    if others:
        update = _updated(b, b.gather(x, b.range(length) + start, axis), update, dict(others))
    places = b.range(size)
    offsets = places - start
    is_inside = b.cast((offsets >= 0) & (offsets < length), INT32)
    return b.gather(b.concat([x, update], axis), places + is_inside * (size - start), axis)


@_newer(
    "tfl.reverse_v2",
    examples=[example(usual(3, 4, 2), [1, 2]), example(fixed(3, 4), [0, 1], quantize="int8")],
    counter_examples=[example(usual(3, 4), [1])],
)
def reverse_each_axis(b: TfliteBuilder, x: Expr, axes: Expr) -> Expr | None:
    if len(listed := axes.need_constant("its axes").ravel()) < 2:
        return None
    for axis in listed:
        x = b.op("tfl.reverse_v2", x, np.array([axis], np.int32))
    return x


@_newer(
    "tfl.strided_slice",
    examples=[
        example(fixed(6, 4), [2, 1], [3, 2], [1, 1], offset=True),
        example(fixed(6, 4), [2, 1], [3, 2], [1, 1], offset=True, quantize="int8"),
    ],
    counter_examples=[example(fixed(6, 4), [2, 1], [3, 2], [1, 1])],
)
def slice_without_offset(
    b: TfliteBuilder, x: Expr, begin: Expr, end: Expr, strides: Expr, *, offset: bool
) -> list[Expr] | None:
    """Replace the option `offset`, which counts `end` from `begin`, by an absolute end."""
    starts = begin.need_constant("where it begins") if offset else None
    if starts is None or (starts < 0).any() or b.node.attrs.get("begin_mask"):
        return None
    return b.same_op(x, begin, begin + end, strides, offset=False)
