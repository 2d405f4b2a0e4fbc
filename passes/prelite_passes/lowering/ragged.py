"""Ragged tensors, and greedy CTC decoding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prelite_passes.ir.types import INT32, INT64
from prelite_passes.lowering.searching import search
from prelite_passes.lowering.segments import sum_by_index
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


def _row_ids(b: Builder, splits: Expr, count: Size) -> Expr:
    """Returns the row that each of `count` values belongs to."""
    return search(b, splits[None], b.range(count)[None], past_equals=True)[0] - 1


def _row_splits(b: Builder, lengths: Expr) -> Expr:
    """Turns row lengths into row splits."""
    return b.concat([[0], b.op("Cumsum", lengths, 0)], 0)


def _largest(b: Builder, counts: Expr) -> Expr:
    """Returns the largest count, or 0 if there are none."""
    return b.max(b.concat([counts, [0]], 0), 0)


def _splits_input(*lengths: int) -> Any:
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
            np.int64(-1),
            fixed(6, 2),
            0.5,
            [_splits_input(2, 0, 4)],
            row_partition_types=["ROW_SPLITS"],
        ),
        example(
            np.array([3, 2, -1], np.int64),
            fixed(6),
            0.0,
            [_splits_input(3, 1), _splits_input(1, 2, 0, 3)],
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
    """Gathers the values into a dense tensor.

    It builds the indices one ragged level at a time. An index of -1 stands for the default value.
    """
    require(default.shape == (), "its default value is not a scalar")
    levels = [
        (kind, b.cast(each, INT32))
        for kind, each in zip(row_partition_types, partitions, strict=True)
    ]
    rows: Size = levels.pop(0)[1] if levels[0][0] == "FIRST_DIM_SIZE" else levels[0][1].size(0) - 1
    rank = len(levels) + values.rank
    requested: list[Size] = b.elements(shape, rank) if shape.rank else [-1] * rank

    def dense_size(axis: int, actual: Size) -> Size:
        size = requested[axis]
        return (
            (actual if size < 0 else size)
            if isinstance(size, int)
            else b.where(size < 0, actual, size)
        )

    items = b.range(dense_size(0, rows))
    items = b.where(items < rows, items, -1)
    for axis, (kind, splits) in enumerate(levels, 1):
        if kind == "VALUE_ROWIDS":
            splits, rows = (
                _row_splits(b, sum_by_index(b, splits, b.ones_like(splits), rows)),
                splits.size(0),
            )
        else:
            rows = splits[-1]
        padded = b.concat([[0], splits], 0)
        indices = b.gather(padded, items + 1)[..., None] + b.range(
            dense_size(axis, _largest(b, splits[1:] - splits[:-1]))
        )
        items = b.where(indices < b.gather(padded, items + 2)[..., None], indices, -1)
    for axis, size in enumerate(requested[len(levels) + 1 :], 1):
        require(
            isinstance(size, int) and size in (-1, values.shape[axis]), "it resizes its dense axes"
        )
    default_row = b.broadcast_to(default, [1, *values.sizes[1:]])
    return b.gather(b.concat([default_row, values], 0), items + 1)


@lowers(
    "RaggedTensorToSparse",
    because=LACKING,
    needs="scalar values",
    examples=[example([_splits_input(3, 1), _splits_input(1, 2, 0, 3)], fixed(6))],
)
def to_sparse(b: Builder, *operands: Expr) -> list[Expr]:
    """Finds each value's row and its place in that row, from the innermost level outwards."""
    *levels, values = operands
    require(values.rank == 1, "it has dense axes")
    items, columns, sizes = b.range(values.size(0)), [], []
    for splits in (b.cast(each, INT32) for each in reversed(levels)):
        rows = search(b, splits[None], items[None], past_equals=True)[0] - 1
        columns.append(items - b.gather(splits, rows))
        sizes.append(_largest(b, splits[1:] - splits[:-1]))
        items = rows
    indices, shape = b.stack([items, *columns[::-1]], 1), [levels[0].size(0) - 1, *sizes[::-1]]
    return [b.cast(indices, INT64), values, b.cast(shape, INT64)]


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
    splits = _row_splits(b, b.maximum(b.cast(counts, INT32), 0))
    row_ids = _row_ids(b, splits, splits[-1])
    offsets = b.cast(b.range(splits[-1]) - b.gather(splits, row_ids), starts.dtype)
    return [
        b.cast(splits, b.result_type()),
        b.gather(starts, row_ids) + offsets * b.gather(steps, row_ids),
    ]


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
def ctc_greedy_decoder(
    b: Builder, scores: Expr, lengths: Expr, *, merge_repeated: bool, blank_index: int
) -> list[Expr]:
    """Takes the best class of each step, and drops blanks and, if asked to, repeats."""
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
    indices = b.stack([kept // steps, b.gather(b.reshape(counts, [-1]), kept) - 1], 1)
    results = (
        indices,
        b.gather(b.reshape(best, [-1]), kept),
        b.expr([batch, _largest(b, counts[:, -1])]),
    )
    chosen = b.where(is_inside, b.transpose(b.max(scores, 2), [1, 0]), 0.0)
    return [*(b.cast(each, INT64) for each in results), -b.sum(chosen, 1, keep=True)]
