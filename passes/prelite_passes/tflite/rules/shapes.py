"""Ops that only change or fill a shape."""

import math

import numpy as np

from prelite_passes.ir import Type
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.families import REDUCTIONS
from prelite_passes.ops.tfl import counterparts_of
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed
from prelite_passes.rewrite.views import as_results, result_sizes, sizes_of, view, with_rank
from prelite_passes.targets import refused_forms as forms
from prelite_passes.targets.conditions import has_computed_bounds
from prelite_passes.tflite.lacking import INT8, lacked, legalizes

_X = fixed(2, 3)


def _floats(*sizes: int) -> Type:
    return Type(FLOAT32, sizes)


@legalizes(
    "tfl.expand_dims",
    "tfl.squeeze",
    "tfl.transpose",
    "tfl.depth_to_space",
    "tfl.space_to_depth",
    because="the runtime has only RESHAPE for an op that moves nothing",
    only_if=lacked(None, forms.has_rank_below_two, forms.has_blocks_of_one),
    examples=[
        example(_X, 1, op="tfl.expand_dims", **INT8),
        example(fixed(1, 1), op="tfl.squeeze"),
        example(fixed(3), [0], op="tfl.transpose"),
    ],
)
def as_reshape(b: TfliteBuilder, x: Expr, *_: Expr) -> Expr | None:
    is_view = b.node.op in ("tfl.expand_dims", "tfl.squeeze") or x.rank < 2
    if not (is_view or forms.has_blocks_of_one(b.node)):
        return None
    return b.op("tfl.reshape", x, result_sizes(b))


@legalizes(
    "tfl.reshape",
    because="the runtime takes a shape only as a constant that is not empty",
    only_if=lacked(has_computed_bounds, forms.has_empty_tensor),
    examples=[example(fixed(1, 1), np.zeros(0, np.int32), **INT8)],
)
def reshape_to_known_shape(b: TfliteBuilder, x: Expr, *shape: Expr) -> Expr | None:
    """Give a RESHAPE a constant shape. The empty shape of a scalar goes into the options."""
    if not (sizes := result_sizes(b)):
        return b.op("tfl.reshape", x, to=b.node.output.type, new_shape=()) if shape else None
    return b.op("tfl.reshape", x, sizes) if has_computed_bounds(b.node) else None


@legalizes(
    *sorted(counterparts_of(REDUCTIONS)),
    because="the runtime takes no empty list of axes",
    only_if=lacked(forms.has_empty_tensor),
    examples=[example(_X, np.zeros(0, np.int32), op="tfl.sum")],
    quantized=False,
)
def reduction_of_no_axes(b: TfliteBuilder, x: Expr, axes: Expr) -> Expr | None:
    return b.op("tfl.reshape", x, sizes_of(x)) if axes.shape == (0,) else None


@legalizes(
    "tfl.concatenation",
    because="the runtime takes no empty tensor",
    only_if=lacked(forms.has_empty_tensor),
    examples=[example(_X, np.zeros((2, 0)), fixed(2, 1), axis=1)],
    quantized=False,
)
def without_empty_parts(b: TfliteBuilder, *parts: Expr) -> list[Expr] | None:
    kept = [part for part in parts if 0 not in part.shape]
    return b.same_op(*kept) if 0 < len(kept) < len(parts) else None


@legalizes(
    "tfl.broadcast_to",
    "tfl.fill",
    because="the runtime repeats values only with TILE",
    only_if=lacked(),
    examples=[
        example(fixed(3, 1), [2, 3, 4], op="tfl.broadcast_to", **INT8),
        example([2, 3], fixed(), op="tfl.fill"),
    ],
)
def broadcast_by_tiling(b: TfliteBuilder, *operands: Expr) -> Expr | None:
    x, sizes = operands[b.node.op == "tfl.fill"], result_sizes(b)
    if b.target.lacks("tfl.tile") or 0 in sizes:
        return None
    held = with_rank(sizes_of(x), len(sizes))
    if held == sizes:
        return b.op("tfl.reshape", x, sizes)
    return b.tile(view(b, x, held), [size // n for size, n in zip(sizes, held, strict=True)])


@legalizes(
    "tfl.space_to_batch_nd",
    because="the runtime has no such op",
    only_if=lacked(),
    examples=[
        example(fixed(2, 5, 4, 3), [2, 3], [[1, 0], [1, 1]], to=_floats(12, 3, 2, 3), **INT8),
        example(fixed(1, 6, 3), [3], [[0, 0]], to=_floats(3, 2, 3)),
    ],
)
def space_to_batch(b: TfliteBuilder, x: Expr, blocks: Expr, paddings: Expr) -> list[Expr]:
    block, pads = (each.need_constant("its blocks").tolist() for each in (blocks, paddings))
    count, (_, *made) = len(block), result_sizes(b)
    if np.any(pads):
        x = b.op("tfl.pad", x, [[0, 0], *pads, *[[0, 0]] * (x.rank - count - 1)])
    pairs = (size for pair in zip(made, block, strict=False) for size in pair)
    x = view(b, x, [sizes_of(x)[0], *pairs, math.prod(made[count:])])
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)]
    return as_results(b, b.transpose(x, order))


@legalizes(
    "tfl.batch_to_space_nd",
    because="the runtime has no such op",
    only_if=lacked(),
    examples=[
        example(fixed(12, 3, 2, 3), [2, 3], [[1, 0], [1, 1]], to=_floats(2, 5, 4, 3), **INT8),
        example(fixed(3, 2, 3), [3], [[0, 0]], to=_floats(1, 6, 3)),
    ],
)
def batch_to_space(b: TfliteBuilder, x: Expr, blocks: Expr, crops: Expr) -> list[Expr]:
    block, cuts = (each.need_constant("its blocks").tolist() for each in (blocks, crops))
    count, (_, *held), sizes = len(block), sizes_of(x), result_sizes(b)
    x = view(b, x, [*block, sizes[0], *held[:count], math.prod(held[count:])])
    pairs = (axis for at in range(count) for axis in (count + 1 + at, at))
    whole = [sizes[0], *(n * each for n, each in zip(held, block, strict=False)), *held[count:]]
    x = view(b, b.transpose(x, [count, *pairs, 2 * count + 1]), whole)
    starts = [0, *(start for start, _ in cuts), *[0] * len(held[count:])]
    return [x if whole == sizes else b.op("tfl.slice", x, starts, sizes)]
