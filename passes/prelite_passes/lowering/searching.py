"""Searches, and the largest elements."""

import numpy as np

from prelite_passes.ir import DType
from prelite_passes.ir.types import INT32, INT64
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    fixed,
    floats,
    integers,
    lowers,
    usual,
)


def search(b: Builder, rows: Expr, values: Expr, *, past_equals: bool) -> Expr:
    """Counts, by binary search, the items of each sorted row that come before each value.

    With `past_equals`, the items that equal the value are counted too.
    """
    length, flat = rows.size(1), b.concat([b.reshape(rows, [-1]), b.zeros([1], rows.dtype)], 0)
    starts = b.range(rows.size(0))[:, None] * length

    def step(first: Expr, count: Expr) -> list[Expr]:
        half = count // 2
        item = b.gather(flat, starts + first + half)
        is_before = (~(values < item) if past_equals else item < values) & (count > 0)
        return [
            b.where(is_before, first + half + 1, first),
            b.where(is_before, count - half - 1, half),
        ]

    state = [first := b.zeros(b.shape(values), INT32), first + length]
    if not isinstance(length, int):
        return b.loop(
            lambda remaining, *_: remaining > 0,
            lambda remaining, *bounds: [remaining // 2, *step(*bounds)],
            [length, *state],
        )[1]
    for _ in range(length.bit_length()):
        state = step(*state)
    return state[0]


@lowers(
    "LowerBound",
    "UpperBound",
    because=LACKING,
    examples=[
        example(floats(2, 7, nan=False, adjust=np.sort), floats(2, 5, nan=False)),
        example(usual(2, 6), usual(2, 5)),
        example(
            integers(2, 8, high=6, adjust=np.sort, hidden=True, batched=False),
            integers(2, 5, high=7, batched=False),
            out_type="int64",
        ),
    ],
)
def bound(b: Builder, rows: Expr, values: Expr, *, out_type: DType) -> Expr:
    return b.cast(search(b, rows, values, past_equals=b.node.op == "UpperBound"), out_type)


@lowers(
    "ListDiff",
    because=LACKING,
    examples=[example(integers(8, high=9), integers(4, high=9, batched=False))],
)
def list_difference(b: Builder, x: Expr, y: Expr, *, out_idx: DType) -> list[Expr]:
    """Keeps the items of x whose lower and upper bound in the sorted y are equal."""
    ordered = b.op("ReverseV2", b.op("TopKV2", y, y.size(0)), [0])[None]
    first, past = (search(b, ordered, x[None], past_equals=each)[0] for each in (False, True))
    positions = b.indices(b.equal(first, past))
    return [b.gather(x, positions), b.cast(positions, out_idx)]


@lowers(
    "InTopKV2",
    because=LACKING,
    examples=[example(floats(4, 6), integers(4, low=-1, high=7), 2)],
)
def in_top_k(b: Builder, scores: Expr, targets: Expr, count: Expr) -> Expr:
    targets, classes = b.cast(targets, INT32), scores.size(1)
    target_score = b.gather(scores, b.clip(targets, 0, classes - 1)[:, None], 1, batch_dims=1)
    better = b.sum(b.cast(scores > target_score, INT32), 1)
    is_finite = b.equal(b.sum(b.cast(b.abs(scores) <= 3.4028235e38, INT32), 1), classes)
    return (better < b.cast(count, INT32)) & (targets >= 0) & (targets < classes) & is_finite


@lowers(
    "UnravelIndex",
    because=LACKING,
    examples=[
        example(integers(5, high=24, least=1), [2, 3, 4]),
        example(integers(high=24), [6, 4]),
    ],
)
def unravel(b: Builder, flat: Expr, sizes: Expr) -> Expr:
    column = [sizes.size(0), *[1] * flat.rank]
    strides = b.op("Cumprod", sizes, 0, exclusive=True, reverse=True)
    return flat // b.reshape(strides, column) % b.reshape(sizes, column)


@lowers(
    "TopKV2",
    because="TFLite takes its count, and gives its indices, only in 32 bits or fewer",
    examples=[example(fixed(2, 5), np.int64(3), index_type="int64")],
    counter_examples=[example(fixed(2, 5), 3)],
)
def top_k(b: Builder, x: Expr, count: Expr) -> list[Expr] | None:
    if INT64 not in (count.dtype, b.result_type(1)):
        return None
    values, indices = b.same_op(x, b.cast(count, INT32), index_type=INT32)
    return [values, b.cast(indices, b.result_type(1))]
