"""Ops on tensors of a higher rank than the target takes, as ops on views of rank 4.

Only the RESHAPE of a high-rank input or output of the file stays.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from prelite_passes.ir import Type
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.ops.families import BROADCASTING, REDUCTIONS, UNARY
from prelite_passes.ops.tfl import counterparts_of, named
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, require
from prelite_passes.rewrite.slicing import picked_ranges, sliced, split_by_slices
from prelite_passes.rewrite.views import (
    around,
    as_results,
    axis_groups,
    merged,
    on_axis,
    result_sizes,
    sizes_of,
    view,
    with_rank,
)
from prelite_passes.targets.ranks import LOW_RANK, has_too_high_rank
from prelite_passes.tflite.lacking import INT8, legalizes

_ROW_BY_ROW = set(counterparts_of(UNARY)) | named(
    "dequantize gelu hard_swish l2_normalization log_softmax quantize relu_0_to_1 relu_n1_to_1 "
    "softmax"
)
_X = fixed(2, 3, 2, 2, 3)
_TOP_TWO = [Type(dtype, (2, 3, 2, 2, 2)) for dtype in (FLOAT32, INT32)]
_in_low_rank = partial(
    legalizes,
    because="the runtime does not take the rank",
    only_if=lambda target, node: has_too_high_rank(target.table, node),
)


def _same_op(b: TfliteBuilder, *operands: Any, **changes: Any) -> list[Expr]:
    return as_results(b, *b.same_op(*operands, **changes))


@_in_low_rank(
    "tfl.reshape",
    "tfl.expand_dims",
    "tfl.squeeze",
    examples=[
        example(
            example(fixed(4, 6), [2, 2, 1, 2, 3], op="tfl.reshape"),
            [8, 3],
            op="tfl.reshape",
            **INT8,
        )
    ],
)
def reshape_as_view(b: TfliteBuilder, x: Expr, *_: Expr) -> list[Expr] | None:
    is_as_low_as_it_gets = b.node.op == "tfl.reshape" and not x.made_by("tfl.reshape")
    return None if is_as_low_as_it_gets else as_results(b, x)


@_in_low_rank(
    *sorted(_ROW_BY_ROW),
    examples=[
        example(_X, op="tfl.softmax", absolute=1e-6),
        example(_X, op="tfl.cast", out_data_type=INT32),
        example(_X, op="tfl.relu", **INT8),
    ],
)
def row_by_row(b: TfliteBuilder, x: Expr) -> list[Expr]:
    scale = b.node.output.type.quantization
    require(not scale or scale.is_per_tensor, "its result has several scales")
    sizes = sizes_of(x)
    return _same_op(b, view(b, x, [1, math.prod(sizes[:-2]), *sizes[-2:]]))


@_in_low_rank(
    *sorted([*counterparts_of(BROADCASTING), "tfl.prelu"]),
    examples=[
        example(_X, fixed(3, 2, 1, 1), op="tfl.mul", fused_activation_function="RELU"),
        example(fixed(2, 1, 2, 1, 2), fixed(3, 1, 3, 1), op="tfl.less"),
        example(_X, [1.0, -2.0, 0.5], op="tfl.maximum", **INT8),
    ],
)
def with_merged_axes(
    b: TfliteBuilder, *operands: Expr, fused_activation_function: str | None
) -> list[Expr]:
    """Merges the neighbouring axes that broadcast alike."""
    sizes = result_sizes(b)
    shapes = [with_rank(sizes_of(each), len(sizes)) for each in operands]
    groups = axis_groups(sizes, [[shape[at] == 1 for shape in shapes] for at in range(len(sizes))])
    # If that leaves too many, the operands are spread over the first ones, which then merge too.
    spread = groups[1 - LOW_RANK][0] if len(groups) > LOW_RANK else 0
    groups = [list(range(spread)), *groups[1 - LOW_RANK :]] if spread else groups
    views = []
    for x, shape in zip(operands, shapes, strict=True):
        if math.prod(shape) == 1:
            views.append(view(b, x, [1] * min(x.rank, 1)))
            continue
        wide = [*sizes[:spread], *shape[spread:]]
        widened = x if wide == shape else b.broadcast_to(x, wide)
        views.append(view(b, widened, with_rank(merged(wide, groups))))
    return _same_op(b, *views)


@_in_low_rank(
    "tfl.transpose",
    examples=[
        example(_X, [0, 1, 2, 4, 3], **INT8),
        example(fixed(2, 3, 2, 4, 2, 3), [5, 1, 3, 0, 4, 2]),
    ],
)
def transpose_in_steps(b: TfliteBuilder, x: Expr, permutation: Expr) -> list[Expr]:
    """Transpose at rank 4, by merging the axes that stay neighbours.

    If more than four axes are left, they are moved one at a time.
    """
    sizes = sizes_of(x)
    order = [axis % x.rank for axis in permutation.need_constant("its permutation").tolist()]
    places = {axis: at for at, axis in enumerate(axis for axis in order if sizes[axis] != 1)}
    held = sorted(places)
    groups = axis_groups(sizes, [a in places and places[a] - held.index(a) for a in range(x.rank)])
    lengths = merged(sizes, groups)
    wanted = sorted(range(len(groups)), key=lambda group: places[groups[group][0]])
    current = list(range(len(groups)))
    while current != wanted:
        done = next(at for at, group in enumerate(wanted) if current[at] != group)
        parts = [current[:done]] * bool(done) + [[group] for group in current[done:]]
        if len(parts) > LOW_RANK:
            at = current.index(wanted[done])
            parts = [current[:done], current[done:at], [current[at]], current[at + 1 :]]
            step = [0, 2, 1, 3]
        else:
            parts = [[]] * (LOW_RANK - len(parts)) + parts
            kept = LOW_RANK - len(wanted[done:])
            step = [*range(kept), *(parts.index([group]) for group in wanted[done:])]
        x = b.transpose(view(b, x, merged(lengths, parts)), step)
        current = [group for at in step for group in parts[at]]
    return as_results(b, x)


@_in_low_rank(
    *sorted(counterparts_of(REDUCTIONS)),
    examples=[
        example(_X, [1, 2, -1], op="tfl.mean", keep_dims=True, absolute=1e-5),
        example(_X, [0, 2, 4], op="tfl.reduce_max", **INT8),
    ],
)
def reduce_merged_axes(b: TfliteBuilder, x: Expr, axes: Expr) -> list[Expr]:
    sizes = sizes_of(x)
    listed = {int(axis) % x.rank for axis in axes.need_constant("its axes").flat}
    groups = axis_groups(sizes, [axis in listed for axis in range(x.rank)])
    if len(groups) > LOW_RANK:
        groups = [sorted(set(range(x.rank)) - listed), sorted(listed)]
        x = b.transpose(x, [*groups[0], *groups[1]])
    reduced = [at for at, group in enumerate(groups, LOW_RANK - len(groups)) if group[0] in listed]
    if not reduced:  # The op stays, since it may change the scale.
        groups, reduced = [list(range(x.rank)), []], [LOW_RANK - 1]
    return _same_op(b, view(b, x, with_rank(merged(sizes, groups))), reduced, keep_dims=True)


def _in_turn(
    b: TfliteBuilder, x: Expr, steps: Sequence[Any], apply: Callable[[Expr, int, Any], Expr]
) -> list[Expr]:
    """For each axis whose step is not None, calls `apply` with a view, its axis and the step."""
    for axis, step in enumerate(steps):
        if step is not None:
            sizes, (low, at) = sizes_of(x), around(b, x, axis)
            low = apply(low, at, step)
            sizes[axis] = low.need_size(at, "a size")
            x = view(b, low, sizes)
    return as_results(b, x)


@_in_low_rank(
    "tfl.slice",
    "tfl.strided_slice",
    examples=[
        example(_X, [0, 1, 0, 1, 0], [-1, 2, 2, 1, 3], op="tfl.slice", **INT8),
        example(
            *(_X, [-1, 0, 0, 9], [0, 0, 0, -9], [1, 1, 1, -2]),
            op="tfl.strided_slice",
            shrink_axis_mask=1,
            new_axis_mask=2,
            ellipsis_mask=4,
        ),
    ],
)
def slice_in_turn(b: TfliteBuilder, x: Expr, *bounds: Expr) -> list[Expr]:
    def apply(low: Expr, at: int, picked: range) -> Expr:
        whole = map(range, sizes_of(low))
        return sliced(b, low, [picked if axis == at else each for axis, each in enumerate(whole)])

    pairs = zip(picked_ranges(b, x, *bounds), sizes_of(x), strict=True)
    return _in_turn(b, x, [None if each == range(n) else each for each, n in pairs], apply)


@_in_low_rank(
    "tfl.pad",
    "tfl.padv2",
    "tfl.mirror_pad",
    examples=[
        example(_X, [[0, 0], [1, 0], [0, 0], [0, 2], [1, 1]], op="tfl.pad", **INT8),
        example(_X, [[1, 0], [2, 1], [0, 0], [0, 0], [0, 0]], op="tfl.mirror_pad", mode="REFLECT"),
    ],
)
def pad_in_turn(b: TfliteBuilder, x: Expr, paddings: Expr, *value: Expr) -> list[Expr]:
    steps = [
        pair if any(pair) else None for pair in paddings.need_constant("its paddings").tolist()
    ]
    return _in_turn(
        b, x, steps, lambda low, at, pair: b.same_op(low, on_axis(at, pair, [0, 0]), *value)[0]
    )


@_in_low_rank("tfl.reverse_v2", examples=[example(_X, [1], **INT8)])
def reverse_in_turn(b: TfliteBuilder, x: Expr, axes: Expr) -> list[Expr]:
    listed = {int(axis) % x.rank for axis in axes.need_constant("its axes").flat}
    steps = [axis in listed or None for axis in range(x.rank)]
    return _in_turn(b, x, steps, lambda low, at, _: b.same_op(low, [at])[0])


@_in_low_rank(
    "tfl.tile",
    "tfl.broadcast_to",
    examples=[
        example(_X, [1, 2, 1, 1, 3], op="tfl.tile", **INT8),
    ],
)
def repeat_in_turn(b: TfliteBuilder, x: Expr, _: Expr) -> list[Expr]:
    def apply(low: Expr, at: int, count: int) -> Expr:
        multiples = np.array(on_axis(at, count, 1))
        return b.same_op(low, multiples * (1 if b.node.op == "tfl.tile" else sizes_of(low)))[0]

    sizes = result_sizes(b)
    require(all(sizes), "its result is empty")
    x = view(b, x, with_rank(sizes_of(x), len(sizes)))
    counts = (size // held for size, held in zip(sizes, sizes_of(x), strict=True))
    return _in_turn(b, x, [count if count > 1 else None for count in counts], apply)


@_in_low_rank(
    "tfl.concatenation",
    "tfl.pack",
    examples=[
        example(_X, fixed(2, 3, 1, 2, 3), op="tfl.concatenation", axis=-3, **INT8),
        example(fixed(2, 3, 2, 2), fixed(2, 3, 2, 2), op="tfl.pack", axis=-1),
    ],
)
def join_views(b: TfliteBuilder, *parts: Expr, axis: int) -> list[Expr]:
    """Concatenate views of rank 4.

    All later axes are contiguous in memory, so they merge into the joined axis.
    """
    rows = math.prod(result_sizes(b)[:axis])
    require(rows, "its result is empty")
    views = [view(b, each, with_rank([rows, math.prod(sizes_of(each)) // rows])) for each in parts]
    to = b.node.output.type.with_shape(None)
    return as_results(b, b.op("tfl.concatenation", *views, axis=LOW_RANK - 1, to=to))


@_in_low_rank(
    "tfl.unpack",
    "tfl.split",
    "tfl.split_v",
    examples=[
        example(_X, op="tfl.unpack", num=3, axis=1, **INT8),
        example(-2, _X, op="tfl.split", num_splits=2),
        example(_X, [-1, 1], 4, op="tfl.split_v", num_splits=2),
    ],
)
def parts_as_slices(b: TfliteBuilder, *operands: Expr) -> list[Expr]:
    return split_by_slices(b, *operands)


@_in_low_rank(
    "tfl.arg_max",
    "tfl.arg_min",
    "tfl.cumsum",
    examples=[
        example(_X, 1, op="tfl.arg_max", output_type=INT32, **INT8),
        example(_X, -2, op="tfl.cumsum", absolute=1e-4),
    ],
)
def along_one_axis(b: TfliteBuilder, x: Expr, axis: Expr) -> list[Expr]:
    return _same_op(b, *around(b, x, axis.need_constant("its axis").item()))


@_in_low_rank(
    "tfl.topk_v2", examples=[example(fixed(2, 3, 2, 2, 8), 2, to=_TOP_TWO)], quantized=False
)
def top_of_rows(b: TfliteBuilder, x: Expr, count: Expr) -> list[Expr]:
    low, _ = around(b, x, -1)
    sizes = (*sizes_of(low)[:-1], result_sizes(b)[-1])
    types = [each.type.with_shape(sizes) for each in b.node.outputs]
    return as_results(b, *b.results("tfl.topk_v2", low, count, to=types))


@_in_low_rank(
    "tfl.fully_connected",
    examples=[
        example(_X, np.eye(4, 3) - 0.5, [1.0, 0.0, -2.0, 3.0], keep_num_dims=True, **settings)
        for settings in ({"absolute": 1e-4}, {"quantize": "int8", "absolute": 1.0})
    ],
)
def dense_on_rows(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> list[Expr]:
    depth = weights.need_size(-1, "the depth of its weights")
    rows = view(b, x, with_rank([math.prod(sizes_of(x)) // depth, depth]))
    return _same_op(b, rows, weights, bias, keep_num_dims=True)
