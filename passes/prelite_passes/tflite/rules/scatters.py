"""Scatters, segments and diagonals, as a SELECT over all pairs of a source and a destination."""

import math
from functools import partial

import numpy as np

from prelite_passes.ir import Type
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, integers, require
from prelite_passes.rewrite.views import as_results, flat_positions, result_sizes, sizes_of, view
from prelite_passes.tflite.lacking import lacked, legalizes

_MOST_PAIRS = 2**20
"""The choices form one tensor, which takes 4 MB at this many elements."""

_FLOATS = np.finfo(np.float32)
_SEGMENT_REDUCTIONS = {
    "tfl.unsorted_segment_sum": ("tfl.sum", 0.0),
    "tfl.unsorted_segment_prod": ("tfl.reduce_prod", 1.0),
    "tfl.unsorted_segment_max": ("tfl.reduce_max", float(_FLOATS.min)),
    "tfl.unsorted_segment_min": ("tfl.reduce_min", float(_FLOATS.max)),
}

_chosen = partial(
    legalizes,
    because="the runtime has no such op",
    # An arena would have to hold all the choices.
    only_if=lambda target, node: lacked()(target, node) and not target.table.has_arena,
    quantized=False,
)


def _reduce_by_place(
    b: TfliteBuilder, x: Expr, places: Expr, count: int, op: str, empty: float
) -> list[Expr]:
    """Reduce with `op` the rows of `x` that `places` sends to each of the `count` result rows."""
    sources, size = math.prod(sizes_of(places)), math.prod(result_sizes(b))
    require(0 < sources * size <= _MOST_PAIRS, f"it would make over {_MOST_PAIRS:,} choices")
    every_place = np.arange(count).reshape(1, count, 1, 1)
    is_its_place = b.equal(
        b.tile(view(b, places, [1, 1, sources, 1]), [1, count, 1, 1]), every_place
    )
    rows = b.tile(view(b, x, [1, 1, sources, size // count]), [1, count, 1, 1])
    chosen = b.where(is_its_place, rows, np.array(empty, x.dtype.numpy))
    return as_results(b, b.op(op, chosen, [2], keep_dims=True))


@_chosen(
    *_SEGMENT_REDUCTIONS,
    examples=[
        example(
            *(fixed(5, 3), integers(5, low=-1, high=4, batched=False), 4),
            to=Type(FLOAT32, (4, 3)),
            absolute=1e-5,
        )
    ],
)
def segments_by_choosing(b: TfliteBuilder, x: Expr, ids: Expr, _: Expr) -> list[Expr] | None:
    op, empty = _SEGMENT_REDUCTIONS[b.node.op]
    if ids.dtype != INT32 or not (x.dtype == FLOAT32 or empty in (0, 1)):
        return None
    return _reduce_by_place(b, x, ids, result_sizes(b)[0], op, empty)


@_chosen(
    "tfl.scatter_nd",
    examples=[
        example(
            integers(5, 2, high=2, batched=False),
            fixed(5, 3),
            [2, 4, 3],
            absolute=1e-5,
            to=Type(FLOAT32, (2, 4, 3)),
        )
    ],
)
def scatter_by_choosing(b: TfliteBuilder, indices: Expr, x: Expr, _: Expr) -> list[Expr] | None:
    if x.dtype not in (FLOAT32, INT32):
        return None
    indexed = result_sizes(b)[: sizes_of(indices)[-1]]
    places = flat_positions(b, indices, indexed)
    return _reduce_by_place(b, x, places, math.prod(indexed), "tfl.sum", 0)


@_chosen(
    "tfl.matrix_diag",
    "tfl.matrix_set_diag",
    examples=[
        example(fixed(2, 3), op="tfl.matrix_diag", to=Type(FLOAT32, (2, 3, 3))),
        example(fixed(2, 4, 3), fixed(2, 3), op="tfl.matrix_set_diag", to=Type(FLOAT32, (2, 4, 3))),
    ],
)
def diagonal_by_choosing(b: TfliteBuilder, *operands: Expr) -> list[Expr]:
    *batch, height, width = result_sizes(b)
    sizes, diagonal = [1, math.prod(batch), height, width], operands[-1]
    spread = [*sizes[:2], 1, width] if width <= height else [*sizes[:3], 1]
    others = view(b, operands[0], sizes) if operands[1:] else np.zeros((), diagonal.dtype.numpy)
    is_diagonal = np.eye(height, width, dtype=bool)[None, None]
    return as_results(b, b.where(is_diagonal, view(b, diagonal, spread), others))
