"""Ragged and sparse tensors, and greedy CTC decoding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prelite_passes.ir.types import INT32, INT64
from prelite_passes.lowering.searching import search
from prelite_passes.lowering.segments import tally
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    Size,
    example,
    fixed,
    integers,
    lowers,
    require,
)


def _owners(b: Builder, splits: Expr, count: Size) -> Expr:
    """The row of each of `count` items."""
    return search(b, splits[None], b.range(count)[None], past_equals=True)[0] - 1


def _starts(b: Builder, lengths: Expr) -> Expr:
    return b.concat([[0], b.op("Cumsum", lengths, 0)], 0)


def _largest(b: Builder, counts: Expr) -> Expr:
    return b.max(b.concat([counts, [0]], 0), 0)


def _splits(*lengths: int) -> Any:
    return integers(
        len(lengths) + 1,
        high=9,
        dtype="int64",
        batched=False,
        adjust=lambda _: np.cumsum([0, *lengths]),
    )


@lowers(
    "RaggedTensorToTensor",
    because=LACKING,
    needs="a scalar default",
    examples=[
        example(
            np.int64(-1), fixed(6, 2), 0.5, [_splits(2, 0, 4)], row_partition_types=["ROW_SPLITS"]
        ),
        example(
            np.array([3, 2, -1], np.int64),
            fixed(6),
            0.0,
            [_splits(3, 1), _splits(1, 2, 0, 3)],
            row_partition_types=["ROW_SPLITS"] * 2,
        ),
        example(
            np.array([-1, 2], np.int64),
            fixed(6),
            9.0,
            [np.int64(5), integers(6, high=4, dtype="int64", adjust=np.sort, batched=False)],
            row_partition_types=["FIRST_DIM_SIZE", "VALUE_ROWIDS"],
        ),
    ],
)
def to_dense(
    b: Builder,
    shape: Expr,
    values: Expr,
    default: Expr,
    *partitions: Expr,
    row_partition_types: Sequence[str],
) -> Expr:
    """Going down the levels, each dense place keeps the number of its item, or -1."""
    require(default.shape == (), "its default is no scalar")
    levels = [
        (kind, b.cast(each, INT32))
        for kind, each in zip(row_partition_types, partitions, strict=True)
    ]
    rows: Size = levels.pop(0)[1] if levels[0][0] == "FIRST_DIM_SIZE" else levels[0][1].size(0) - 1
    rank = len(levels) + values.rank
    asked: list[Size] = b.elements(shape, rank) if shape.rank else [-1] * rank

    def sized(axis: int, found: Size) -> Size:
        size = asked[axis]
        return (
            (found if size < 0 else size)
            if isinstance(size, int)
            else b.where(size < 0, found, size)
        )

    items = b.range(sized(0, rows))
    items = b.where(items < rows, items, -1)
    for axis, (kind, splits) in enumerate(levels, 1):
        if kind == "VALUE_ROWIDS":
            splits, rows = _starts(b, tally(b, splits, b.ones_like(splits), rows)), splits.size(0)
        else:
            rows = splits[-1]
        padded = b.concat([[0], splits], 0)
        places = b.gather(padded, items + 1)[..., None] + b.range(
            sized(axis, _largest(b, splits[1:] - splits[:-1]))
        )
        items = b.where(places < b.gather(padded, items + 2)[..., None], places, -1)
    for axis, size in enumerate(asked[len(levels) + 1 :], 1):
        require(
            isinstance(size, int) and size in (-1, values.shape[axis]), "it resizes its dense axes"
        )
    blank = b.broadcast_to(default, [1, *values.sizes[1:]])
    return b.gather(b.concat([blank, values], 0), items + 1)


@lowers(
    "RaggedRange",
    because=LACKING,
    examples=[example(1, integers(4, high=6), 2), example(fixed(3), 2.0, 0.5, absolute=1e-6)],
)
def ragged_range(b: Builder, *bounds: Expr) -> list[Expr]:
    starts, limits, steps = b.broadcast(*(b.reshape(each, [-1]) for each in bounds))
    counts = (
        b.ceil((limits - starts) / steps)
        if starts.dtype.is_floating
        else 0 - (starts - limits) // steps
    )
    splits = _starts(b, b.maximum(b.cast(counts, INT32), 0))
    owners = _owners(b, splits, splits[-1])
    offsets = b.cast(b.range(splits[-1]) - b.gather(splits, owners), starts.dtype)
    return [
        b.cast(splits, b.result_type()),
        b.gather(starts, owners) + offsets * b.gather(steps, owners),
    ]


_PLACES = integers(5, 2, high=3, dtype="int64", batched=False)


@lowers(
    "SparseTensorDenseMatMul",
    because=LACKING,
    examples=[
        example(
            _PLACES,
            fixed(5),
            np.array([3, 3], np.int64),
            fixed(3, 3),
            adjoint_a=each,
            adjoint_b=each,
            absolute=1e-6,
        )
        for each in (False, True)
    ],
)
def sparse_product(
    b: Builder,
    places: Expr,
    values: Expr,
    shape: Expr,
    dense: Expr,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> Expr:
    places, dense = b.cast(places, INT32), b.transpose(dense, [1, 0]) if adjoint_b else dense
    terms = b.gather(dense, places[:, int(not adjoint_a)]) * values[:, None]
    return b.op(
        "UnsortedSegmentSum", terms, places[:, int(adjoint_a)], b.elements(shape, 2)[adjoint_a]
    )


@lowers(
    "SparseReshape",
    because=LACKING,
    examples=[example(_PLACES, np.array([4, 3], np.int64), np.array([2, -1, 2], np.int64))],
)
def sparse_reshape(b: Builder, places: Expr, shape: Expr, new_shape: Expr) -> list[Expr]:
    def strides(sizes: Expr) -> Expr:
        return b.op("Cumprod", sizes, 0, exclusive=True, reverse=True)

    rest = b.op("Prod", shape, [0]) // b.maximum(b.abs(b.op("Prod", new_shape, [0])), 1)
    sizes = b.where(new_shape < 0, rest, new_shape)
    return [b.sum(places * strides(shape), 1, keep=True) // strides(sizes) % sizes, sizes]


@lowers(
    "SparseFillEmptyRows",
    because=LACKING,
    examples=[example(_PLACES, fixed(5), np.array([6, 3], np.int64), 0.5)],
)
def fill_empty_rows(
    b: Builder, places: Expr, values: Expr, shape: Expr, default: Expr
) -> list[Expr]:
    width, rows = places.need_size(1, "the rank"), b.cast(places[:, 0], INT32)
    is_empty = b.equal(tally(b, rows, b.ones_like(rows), b.elements(shape, width)[0]), 0)
    empty = b.indices(is_empty)
    keys = b.concat([rows, empty], 0)
    order = b.results("TopKV2", 0 - keys, keys.size(0))[1]  # It keeps equals in order.
    added = b.pad(b.cast(empty, INT64)[:, None], 1, 0, width - 1)
    joined = (
        b.concat([places, added], 0),
        b.concat([values, b.broadcast_to(default, [empty.size(0)])], 0),
    )
    moved_to = tally(b, order, b.range(keys.size(0)), keys.size(0))[: rows.size(0)]
    return [*(b.gather(each, order) for each in joined), is_empty, b.cast(moved_to, INT64)]


@lowers(
    "CTCGreedyDecoder",
    because=LACKING,
    examples=[
        example(
            fixed(7, 3, 4),
            integers(3, high=8, batched=False),
            merge_repeated=each,
            blank_index=int(each) - 1,
            absolute=1e-5,
        )
        for each in (False, True)
    ],
)
def greedy(
    b: Builder, scores: Expr, lengths: Expr, *, merge_repeated: bool, blank_index: int
) -> list[Expr]:
    steps, batch, classes = scores.sizes
    best = b.transpose(b.op("ArgMax", scores, 2, output_type=INT32), [1, 0])
    is_inside = b.range(steps) < lengths[:, None]
    is_kept = is_inside & b.not_equal(
        best, blank_index + classes if blank_index < 0 else blank_index
    )
    if merge_repeated:
        is_kept = is_kept & b.not_equal(best, b.pad(best + 1, 1, 1, 0)[:, :-1] - 1)
    counts = b.op("Cumsum", b.cast(is_kept, INT32), 1)
    kept = b.indices(b.reshape(is_kept, [-1]))
    places = b.stack([kept // steps, b.gather(b.reshape(counts, [-1]), kept) - 1], 1)
    results = (
        places,
        b.gather(b.reshape(best, [-1]), kept),
        b.expr([batch, _largest(b, counts[:, -1])]),
    )
    chosen = b.where(is_inside, b.transpose(b.max(scores, 2), [1, 0]), 0.0)
    return [*(b.cast(each, INT64) for each in results), -b.sum(chosen, 1, keep=True)]
