"""Indexing, as in `x[..., None]`, squeezing and rolling."""

from collections.abc import Sequence

import numpy as np

from prelite_passes.ir.types import INT32
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.rewrite.rules import ANY, Builder, Expr, example, floats, integers, lowers, op

_OPEN = floats(2, 3, 4, hidden=True, least=2)


@lowers(
    "StridedSlice",
    because="the converter adds an axis by a reshape, which can leave only one size open",
    examples=[
        example(_OPEN, [0, 0], [0, 0], [1, 1], ellipsis_mask=1, new_axis_mask=2),
        example(_OPEN, [0, 1, 0, 1], [0, 2, 0, 3], [1] * 4, new_axis_mask=5, shrink_axis_mask=2),
        example(
            *(_OPEN, [0, 0, 0, 1, 0], [0, 0, 0, 4, 0], [1, 1, 1, 2, 1]),
            ellipsis_mask=2,
            new_axis_mask=21,
        ),
    ],
)
def new_axes(
    b: Builder, x: Expr, begin: Expr, end: Expr, strides: Expr, *, new_axis_mask: int
) -> Expr | None:
    """Slices without the new axes, and then adds each of them with ExpandDims."""
    if not new_axis_mask or (x.known_shape is not None and x.shape.count(None) < 2):
        return None
    count = begin.need_size(0, "the number of its bounds")
    key = slice_key(b.node, *(b.elements(each, count) for each in (begin, end, strides)))
    rest = tuple(each for each in key if each is not None)
    if not all(each is ... or each == slice(None, None, 1) for each in rest):
        x = x[rest]
    kept = [each for each in key if not isinstance(each, int | Expr)]
    middle = kept.index(...) if ... in kept else len(kept)
    for axis in (*range(middle), *range(-1, middle - len(kept), -1)):
        x = b.expand(x, axis) if kept[axis] is None else x
    return x


@lowers(
    "Roll",
    because="the converter writes it only for fixed shapes and shifts",
    needs="constant axes",
    examples=[
        example(floats(2, 4, 5), [-1, 7, 2], [1, -1, 1]),
        example(floats(3, 2), np.int64(-2), 0),
        example(floats(2, 5), integers(2, low=-9, high=9, batched=False), [0, 1]),
    ],
)
def roll(b: Builder, x: Expr, shift: Expr, axis: Expr) -> Expr | None:
    axes = axis.need_constant("its axes").ravel().tolist()
    if shift.constant is not None and None not in x.shape:
        return None
    known = None if shift.constant is None else shift.constant.ravel().tolist()
    steps = known or b.elements(b.reshape(shift, [-1]), len(axes))
    for step, at in zip(steps, (each % x.rank for each in axes), strict=True):
        size = x.size(at)
        if not (isinstance(size, int) and isinstance(step, int)):
            x = b.gather(x, (b.range(size) - step) % b.maximum(b.expr(size, INT32), 1), at)
        elif size and (start := -step % size):
            x = b.concat([x.along(at, slice(start, None)), x.along(at, slice(None, start))], at)
    return x


@lowers(
    op("Squeeze", op("Transpose", ANY, ANY).named("x")),
    because="the converter fails on a squeeze that follows a transpose, if several sizes are open",
    examples=[
        example(
            example(floats(1, 2, 3, 4, hidden=True, batched=False), [1, 0, 2, 3], op="Transpose"),
            squeeze_dims=[1],
        )
    ],
)
def squeeze_by_reshape(b: Builder, x: Expr, *, squeeze_dims: Sequence[int]) -> Expr | None:
    if not squeeze_dims or (x.known_shape or ()).count(None) < 2:
        return None
    dropped = [axis % x.rank for axis in squeeze_dims]
    return b.reshape(x, [x.size(axis) for axis in range(x.rank) if axis not in dropped])
