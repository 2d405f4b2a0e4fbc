"""Segment reductions and counting."""

from typing import Any

import numpy as np

from prelite_passes.ir import DType
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    Size,
    example,
    fixed,
    floats,
    integers,
    lowers,
    usual,
)

_IDS = integers(6, high=5, adjust=np.sort, least=1)
_CLOSE: dict[str, Any] = {"absolute": 1e-6}


def _counts(b: Builder, ids: Expr, count: Size, like: Expr) -> Expr:
    """Counts the rows of each segment, in a shape that broadcasts against those of `like`."""
    if like.known_shape is None:
        return b.op("UnsortedSegmentSum", b.ones_like(like), ids, count)
    found = b.op("UnsortedSegmentSum", b.ones_like(ids), ids, count)
    return b.cast(b.reshape(found, [count, *[1] * (like.rank - 1)]), like.dtype)


def reduce_segments(b: Builder, kind: str, x: Expr, ids: Expr, count: Size | None) -> Expr:
    """Reduces each segment. Without a `count`, the largest id gives the number of segments."""
    ids = b.cast(ids, INT32)
    count = b.max(b.concat([ids, [-1]], 0), 0) + 1 if count is None else count
    result = b.op(f"UnsortedSegment{'Sum' if kind in ('Mean', 'SqrtN') else kind}", x, ids, count)
    if kind in ("Sum", "Prod"):
        return result
    sizes = _counts(b, ids, count, x)
    if kind in ("Max", "Min"):
        return b.where(sizes > 0, result, 0)
    return b.op("Div", result, b.maximum(sizes if kind == "Mean" else b.sqrt(sizes), 1))


@lowers(
    *(f"Segment{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod")),
    because="TFLite has only `SegmentSum`, which refuses an empty segment",
    examples=[example(usual(6, 2, least=1), _IDS, **_CLOSE)],
)
def sorted_segments(b: Builder, x: Expr, ids: Expr) -> Expr:
    return reduce_segments(b, b.node.op.removeprefix("Segment"), x, ids, None)


_KINDS = "Sum", "Mean", "SqrtN"


@lowers(
    *(f"SparseSegment{kind}{more}" for kind in _KINDS for more in ("", "WithNumSegments")),
    because=LACKING,
    examples=[
        *(
            example(fixed(4, 2), integers(6, high=4), _IDS, op=f"SparseSegment{kind}", **_CLOSE)
            for kind in _KINDS
        ),
        example(
            fixed(4, 2),
            integers(6, high=4),
            _IDS,
            7,
            op="SparseSegmentMeanWithNumSegments",
            **_CLOSE,
        ),
    ],
)
def sparse_segments(b: Builder, x: Expr, rows: Expr, ids: Expr, count: Expr | None = None) -> Expr:
    kind = b.node.op.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return reduce_segments(
        b, kind, b.gather(x, rows), ids, None if count is None else b.cast(count, INT32)
    )


def sum_by_index(b: Builder, indices: Expr, weights: Expr, count: Size) -> Expr:
    """Sums the weights at each of `count` indices. A weight at index -1 is dropped."""
    sums = b.op("ScatterNd", b.reshape(indices, [-1, 1]) + 1, b.reshape(weights, [-1]), [count + 1])
    return sums[1:]


@lowers(
    "Bincount",
    "DenseBincount",
    because=LACKING,
    examples=[
        example(integers(9, high=7), 5, np.zeros(0, "i")),
        example(integers(9, high=7), 5, usual(9), **_CLOSE),
        example(
            integers(3, 4, high=7, least=1),
            6,
            np.zeros(0, "f"),
            op="DenseBincount",
            binary_output=True,
        ),
    ],
)
def bincount(
    b: Builder, values: Expr, size: Expr, weights: Expr, *, binary_output: bool | None
) -> Expr:
    (count,), dtype = b.elements(b.reshape(size, [1]), 1), weights.dtype
    rows = values.sizes[:-1] if b.node.op == "DenseBincount" else []
    is_counted, indices = values < b.cast(size, values.dtype), b.cast(values, INT32)
    indices = indices + b.range(rows[0])[:, None] * count if rows else indices
    if binary_output or 0 in weights.shape:
        weights = b.cast(is_counted, dtype)
    sums = sum_by_index(b, b.where(is_counted, indices, -1), weights, b.product([*rows, count]))
    return b.reshape(b.minimum(sums, 1) if binary_output else sums, [*rows, count])


@lowers(
    "HistogramFixedWidth",
    because=LACKING,
    examples=[
        example(floats(4, 9, low=-1e4, high=1e4), [-1.0, 2.0], 6),
        example(usual(4, 9), [-1.0, 2.0], 6),
    ],
)
def histogram(b: Builder, values: Expr, value_range: Expr, bins: Expr) -> Expr:
    (count,), value_range = b.elements(b.reshape(bins, [1]), 1), b.cast(value_range, FLOAT32)
    total = b.cast(bins, FLOAT32)
    scaled = (b.cast(values, FLOAT32) - value_range[0]) / (
        (value_range[1] - value_range[0]) / total
    )
    indices = b.cast(b.clip(scaled, 0.0, total - 1.0), INT32)
    return b.cast(sum_by_index(b, indices, b.ones_like(indices), count), b.result_type())


@lowers("UniqueWithCounts", because=LACKING, examples=[example(integers(9, high=5, least=1))])
def unique_with_counts(b: Builder, x: Expr, *, out_idx: DType) -> list[Expr]:
    unique, indices = b.results("Unique", x, out_idx=INT32)
    counts = sum_by_index(b, indices, b.ones_like(indices), unique.size(0))
    return [unique, b.cast(indices, out_idx), b.cast(counts, out_idx)]


@lowers(
    "DynamicPartition",
    because=LACKING,
    examples=[example(floats(6, 2, 3), integers(6, 2, high=3), num_partitions=3)],
)
def partition(b: Builder, x: Expr, partitions: Expr, *, num_partitions: int) -> list[Expr]:
    rows = b.reshape(x, [b.product(partitions.sizes), *x.sizes[partitions.rank :]])
    flat = b.reshape(partitions, [rows.size(0)])
    return [b.gather(rows, b.indices(b.equal(flat, n))) for n in range(num_partitions)]
