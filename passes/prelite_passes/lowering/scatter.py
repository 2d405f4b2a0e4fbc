"""Scattering, and updating slices."""

import numpy as np

from prelite_passes.ir.types import INT32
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


def as_rows(b: Builder, x: Expr, indices: Expr, updates: Expr) -> tuple[Expr, Expr, Expr]:
    """Flattens a scatter. Returns x as rows, the row that each update goes to, and the updates."""
    depth = indices.need_size(-1, "the length of an index")
    outer, width = x.sizes[:depth], b.product(x.sizes[depth:])
    count = b.product(indices.sizes[:-1])
    strides = [b.product(outer[axis + 1 :]) for axis in range(depth)]
    positions = b.cast(indices, INT32)
    if depth != 1:
        positions = b.sum(b.reshape(positions, [count, depth]) * b.expr(strides, INT32), 1)
    rows = b.reshape(x, [b.product(outer), width])
    return rows, b.reshape(positions, [count]), b.reshape(updates, [count, width])


@lowers(
    "TensorScatterUpdate",
    because="the converter uses arithmetic, so an old infinity stays and duplicates add up",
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
    rows, positions, new = as_rows(b, x, indices, updates)
    if positions.shape == (1,) and not b.target.integers:
        return b.reshape(b.op("XlaDynamicUpdateSlice", rows, new, [positions[0], 0]), x.sizes)
    # Each row comes from its last update, or else from `x`. An empty segment gives the least int32.
    count = rows.size(0)
    last = b.op("UnsortedSegmentMax", b.range(new.size(0)) + count, positions, count)
    sources = b.maximum(last, b.range(count))
    return b.reshape(b.gather(b.concat([rows, new], 0), sources), x.sizes)


@lowers(
    "TensorScatterMax",
    "TensorScatterMin",
    because=LACKING,
    examples=[example(fixed(5, 2), integers(7, 1, high=5), usual(7, 2))],
)
def scatter_extreme(b: Builder, x: Expr, indices: Expr, updates: Expr) -> Expr:
    rows, positions, new = as_rows(b, x, indices, updates)
    op, count = f"UnsortedSegment{b.node.op[-3:]}", rows.size(0)
    joined = b.op(op, b.concat([rows, new], 0), b.concat([b.range(count), positions], 0), count)
    return b.reshape(joined, x.sizes)


@lowers(
    "TensorScatterAdd",
    "TensorScatterSub",
    because="the converter supports them only for some shapes",
    examples=[
        example(
            usual(5, 2, least=3), integers(4, 1, high=3, batched=False), fixed(4, 2), absolute=1e-6
        )
    ],
)
def scatter_sum(b: Builder, x: Expr, indices: Expr, updates: Expr) -> Expr:
    sums = b.op("ScatterNd", b.cast(indices, INT32), updates, x.sizes)
    return x + sums if b.node.op.endswith("Add") else x - sums


def slice_masks(b: Builder) -> dict[str, int]:
    """Returns the mask attributes of the strided slice that is being replaced."""
    return {key: b.node.attrs[key] for key in b.node.attrs if key.endswith("_mask")}


@lowers(
    "TensorStridedSliceUpdate",
    because=LACKING,
    examples=[
        example(floats(3, 6, least=2), [0, 4], [2, 0], [1, -2], floats(2, 2, batched=False)),
        example(floats(3, 6), [0, 1], [0, 3], [1, 1], fixed(2), begin_mask=1, end_mask=1),
        example(
            floats(4, 3, batched=False),
            integers(1, low=-4, high=4, batched=False),
            [0],
            [1],
            fixed(3),
            shrink_axis_mask=1,
        ),
    ],
)
def slice_update(b: Builder, x: Expr, begin: Expr, end: Expr, strides: Expr, value: Expr) -> Expr:
    masks, count = slice_masks(b), begin.need_size(0, "the number of bounds")
    steps = strides.constant
    if (
        steps is not None
        and (steps == 1).all()
        and not (masks.get("ellipsis_mask") or masks.get("new_axis_mask"))
    ):
        # The slice is one contiguous block, as in `cache[position]`, so one op can write it.
        bounds = (b.elements(each, count) for each in (begin, end))
        corner: list[Size] = [0] * x.rank
        sizes = x.sizes
        for axis, (start, stop) in enumerate(zip(*bounds, strict=True)):
            start, stop = (_clipped_bound(b, each, sizes[axis]) for each in (start, stop))
            is_index = masks.get("shrink_axis_mask", 0) >> axis & 1
            corner[axis] = 0 if masks.get("begin_mask", 0) >> axis & 1 and not is_index else start
            stop = sizes[axis] if masks.get("end_mask", 0) >> axis & 1 else stop
            sizes[axis] = (
                1 if is_index else _clipped_bound(b, stop - corner[axis], sizes[axis], wrap=False)
            )
        kept = [
            size
            for axis, size in enumerate(sizes)
            if not masks.get("shrink_axis_mask", 0) >> axis & 1
        ]
        block = b.reshape(b.broadcast_to(value, kept), sizes)
        return b.op("XlaDynamicUpdateSlice", x, block, corner)
    numbers = b.reshape(b.range(b.product(x.sizes)), x.sizes)
    positions = b.op("StridedSlice", numbers, begin, end, strides, **masks)
    updates = b.reshape(b.broadcast_to(value, b.shape(positions)), [-1])
    return b.reshape(
        b.op("TensorScatterUpdate", b.reshape(x, [-1]), b.reshape(positions, [-1, 1]), updates),
        x.sizes,
    )


def _clipped_bound(b: Builder, bound: Size, length: Size, *, wrap: bool = True) -> Size:
    """Clips a slice bound to [0, length]. With `wrap`, a negative bound counts from the end."""
    if isinstance(bound, int) and isinstance(length, int):
        return min(max(bound + length * (wrap and bound < 0), 0), length)
    position = b.expr(bound)
    return b.clip(
        b.where(position < 0, position + length, position) if wrap else position, 0, length
    )


@lowers(
    "DynamicStitch",
    "ParallelDynamicStitch",
    because="the converter writes it only for constant indices and fixed shapes",
    examples=[
        example(
            [np.array([2, 0], np.int32), np.array([[1], [3]], np.int32)],
            [floats(2, 3, batched=False, hidden=True), floats(2, 1, 3, batched=False)],
        ),
        example(
            [integers(3, high=5, batched=False), np.arange(5, dtype=np.int32)[::-1]],
            [floats(3, batched=False), floats(5, batched=False)],
            op="DynamicStitch",
        ),
    ],
)
def stitch(b: Builder, *operands: Expr) -> Expr | None:
    indices, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    is_fixed = all(each.constant is not None for each in indices)
    if b.node.op == "DynamicStitch" and is_fixed and all(None not in x.shape for x in parts):
        return None
    counts, row = [b.product(each.sizes) for each in indices], parts[0].sizes[indices[0].rank :]
    positions = b.concat([b.reshape(each, [n]) for each, n in zip(indices, counts, strict=True)], 0)
    rows = b.concat([b.reshape(x, [n, *row]) for x, n in zip(parts, counts, strict=True)], 0)
    length = b.maximum(b.max(positions, 0) + 1, 0)
    return b.op(
        "TensorScatterUpdate", b.zeros([length, *row], rows.dtype), positions[:, None], rows
    )
