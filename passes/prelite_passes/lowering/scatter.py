"""Writing to places that a tensor of indices names."""

import numpy as np

from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    example,
    floats,
    integers,
    lowers,
)


def as_rows(b: Builder, x: Expr, indices: Expr, updates: Expr) -> tuple[Expr, Expr, Expr]:
    """`x` as a table with a row for each place, the row of each update, and the updates as rows."""
    depth = indices.need_size(-1, "the length of an index")
    outer, width = x.sizes[:depth], b.product(x.sizes[depth:])
    count = b.product(indices.sizes[:-1])
    strides = [b.product(outer[axis + 1 :]) for axis in range(depth)]
    places = b.cast(indices, INT32)
    if depth != 1:
        places = b.sum(b.reshape(places, [count, depth]) * b.expr(strides, INT32), 1)
    rows = b.reshape(x, [b.product(outer), width])
    return rows, b.reshape(places, [count]), b.reshape(updates, [count, width])


@lowers(
    "TensorScatterUpdate",
    because="the converter makes it arithmetic: an infinity survives, and duplicates add up",
    examples=[
        example(
            floats(5, 2, least=2),
            integers(7, 1, high=2, batched=False),
            floats(7, 2, batched=False),
        ),
        example(floats(3, 4, batched=False), integers(4, 2, 2, high=3), floats(4, 2)),
        example(floats(3, 4, 2, least=2), [[1, 2]], floats(1, 2, batched=False)),
        example(
            floats(4, 2, batched=False), np.array([[3], [0], [3]]), floats(3, 2, batched=False)
        ),
        example(
            integers(6, high=9, dtype="int64", batched=False),
            integers(3, 1, high=6),
            integers(3, low=-(2**40), high=2**40, dtype="int64"),
        ),
        example(
            floats(6, dtype="bool", batched=False), integers(3, 1, high=6), floats(3, dtype="bool")
        ),
    ],
)
def tensor_scatter_update(b: Builder, x: Expr, indices: Expr, updates: Expr) -> Expr:
    rows, places, new = as_rows(b, x, indices, updates)
    if places.shape == (1,) and not b.target.integers:
        return b.reshape(b.op("XlaDynamicUpdateSlice", rows, new, [places[0], 0]), x.sizes)
    # Each row comes from its last update, or else from `x`. An empty segment gives the least int32.
    count = rows.size(0)
    last = b.op("UnsortedSegmentMax", b.range(new.size(0)) + count, places, count)
    sources = b.maximum(last, b.range(count))
    return b.reshape(b.gather(b.concat([rows, new], 0), sources), x.sizes)
