"""This module proves that a table of indices is evenly spaced, whatever the signal's length."""

import numpy as np

from prelite_passes.ir import Array, Value
from prelite_passes.streaming.sizes import Sizes

_MAX_DEPTH = 16
"""The table must be computed in at most this many ops, one after another."""


def index_strides(table: Value, sizes: Sizes, depth: int = 0) -> list[int] | None:
    """Return how much the table's entries grow along each axis, if they start at 0 and grow evenly.

    The stride along an axis of one entry is 0.
    """
    node, shape = table.node, sizes.shape(table)
    if (array := sizes.facts[table].array) is not None:
        return _constant_strides(array)
    if depth > _MAX_DEPTH:
        return None
    scalars = [sizes.facts[value].scalar() for value in node.inputs]
    if node.op == "Range":
        return [scalars[2]] if scalars[0] == 0 and isinstance(scalars[2], int) else None
    if node.op == "Mul" and isinstance(scalars[0], int) != isinstance(scalars[1], int):
        position = int(isinstance(scalars[0], int))
        factor, strides = (
            scalars[1 - position],
            index_strides(node.inputs[position], sizes, depth + 1),
        )
        if strides is None or not isinstance(factor, int):
            return None
        return _widened([each * factor for each in strides], len(shape))
    if node.op in ("Add", "AddV2"):
        first, second = (index_strides(value, sizes, depth + 1) for value in node.inputs)
        if first is None or second is None:
            return None
        return list(map(sum, zip(*(_widened(s, len(shape)) for s in (first, second)), strict=True)))
    is_forward_slice = node.op == "StridedSlice" and set(sizes.listed(node.inputs[3])) == {1}
    if is_forward_slice and node.attrs.get("shrink_axis_mask"):
        return None
    if node.op in ("Reshape", "ExpandDims") or is_forward_slice:  # Only axes of 1 may come or go.
        before, strides = (
            sizes.shape(node.inputs[0]),
            index_strides(node.inputs[0], sizes, depth + 1),
        )
        if strides is None or [n for n in before if n != 1] != [n for n in shape if n != 1]:
            return None
        kept = (stride for stride, size in zip(strides, before, strict=True) if size != 1)
        return [0 if size == 1 else next(kept) for size in shape]
    return None


def _widened(strides: list[int], rank: int) -> list[int]:
    """Add the leading axes that broadcasting gives to an operand."""
    return [0] * (rank - len(strides)) + strides


def _constant_strides(table: Array) -> list[int] | None:
    if not table.size:
        return None
    strides = [
        int(table.take(min(1, size - 1), axis).flat[0]) for axis, size in enumerate(table.shape)
    ]
    is_even = np.array_equal(table, np.tensordot(strides, np.indices(table.shape), 1))
    return strides if is_even else None
