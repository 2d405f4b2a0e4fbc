"""This module follows a product's scores through the ops that only pad, reshape and cut them."""

from collections.abc import Sequence

import numpy as np

from prelite_passes.ir import Array, Node, Value
from prelite_passes.ops.families import RESHAPES_AND_COPIES
from prelite_passes.streaming.attention.subgraph import SLICES
from prelite_passes.streaming.axis_links import Labels, full_slice_key
from prelite_passes.streaming.sizes import Sizes, fixed

_MOVES = RESHAPES_AND_COPIES | {*SLICES, "ConcatV2", "Pad", "PadV2", "Transpose"}
_PADDING = -1


def moves_up_to(last: Node, sizes: Sizes) -> list[Node]:
    """Return the nearest node that computes something, and then the moves from it to `last`."""
    nodes = [last]
    while nodes[0].op in _MOVES and (at := _data_position(nodes[0], sizes)) is not None:
        nodes.insert(0, nodes[0].inputs[at].node)
    return nodes


def _data_position(node: Node, sizes: Sizes) -> int | None:
    """Return the position of the one operand that the op moves. A concatenation may add zeros."""
    if node.op != "ConcatV2":
        return 0
    data = [at for at, value in enumerate(node.inputs[:-1]) if not sizes.is_zero(value)]
    return data[0] if len(data) == 1 else None


def follow_moves(
    chain: Sequence[Node], matrix: Array, labels: Labels, pair: tuple[str | int, ...], sizes: Sizes
) -> tuple[Array, Labels] | None:
    """Apply the ops to a matrix whose axes have the labels in `pair`.

    Return it with the result's labels, or None if an op also moves entries along another axis.
    """
    for node in chain:
        before, after = map(
            sizes.shape, (node.inputs[_data_position(node, sizes) or 0], node.output)
        )
        if node.op == "Transpose":
            labels = [labels[axis] for axis in sizes.axes(node.inputs[1], len(labels))]
            continue
        axes = sorted(map(labels.index, pair))
        others = [at for at in range(len(labels)) if at not in axes]
        if len(before) != len(after) or any(before[at] != after[at] for at in others):
            return None
        is_flipped = labels[axes[0]] != pair[0]
        moved = _moved(node, matrix.T if is_flipped else matrix, axes, sizes)
        if moved is None:
            return None
        matrix = moved.T if is_flipped else moved
    return matrix, labels


def _moved(node: Node, matrix: Array, axes: list[int], sizes: Sizes) -> Array | None:
    """Apply an op that keeps the sizes of all other axes, or return None if it moves those too."""

    def on_axes(value: Value) -> list[int]:
        return fixed((sizes.shape(value)[at] for at in axes), "shifts an axis")

    if node.op in SLICES:
        key = full_slice_key(node, sizes)
        if not all(isinstance(item, slice) and item.step in (1, None) for item in key):
            return None
        fixed(filter(None, (end for at in axes for end in (key[at].start, key[at].stop))), "cuts")
        return np.asarray(matrix[key[axes[0]], key[axes[1]]])
    if node.op in ("Pad", "PadV2"):
        widths = np.reshape(fixed(sizes.listed(node.inputs[1]), "pads"), (-1, 2))[axes]
        return np.pad(matrix, widths, constant_values=_PADDING)
    if node.op == "ConcatV2":
        parts = [np.full(on_axes(value), _PADDING) for value in node.inputs[:-1]]
        parts[_data_position(node, sizes) or 0] = matrix
        (axis,) = sizes.axes(node.inputs[-1], sizes.rank(node.output))
        return np.concatenate(parts, axes.index(axis)) if axis in axes else None
    shape = on_axes(node.output)
    return matrix.reshape(shape) if axes[1] == axes[0] + 1 or matrix.shape == (*shape,) else None
