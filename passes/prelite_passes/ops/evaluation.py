"""Evaluating common ops in numpy, so that TensorFlow need not be asked."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prelite_passes.ir import Array, DType, Node

Evaluator = Callable[..., Any]
"""A function from a node and an array for each operand to an array, or a list of them."""


def slice_key(
    node: Node, begin: Sequence[Any], end: Sequence[Any], strides: Sequence[Any]
) -> tuple[Any, ...]:
    """Return a StridedSlice's bounds as a numpy index."""

    def masked(name: str, position: int) -> bool:
        return bool(node.attrs.get(f"{name}_mask", 0) >> position & 1)

    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        if masked("ellipsis", position):
            key.append(...)
        elif masked("new_axis", position):
            key.append(None)
        elif masked("shrink_axis", position):
            key.append(start)
        else:
            first = None if masked("begin", position) else start
            key.append(slice(first, None if masked("end", position) else stop, step))
    return tuple(key)


def slice_operands(key: Sequence[Any]) -> tuple[list[list[Any]], dict[str, int]]:
    """Return a numpy index as a StridedSlice's begin, end and strides, and its masks."""
    bounds: list[tuple[Any, Any, Any]] = []
    masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
    for position, item in enumerate(key):
        if item is None or item is ...:
            masks["new_axis" if item is None else "ellipsis"] |= 1 << position
            bounds.append((0, 0, 1))
        elif isinstance(item, slice):
            masks["begin"] |= (item.start is None) << position
            masks["end"] |= (item.stop is None) << position
            start, stop = (0 if each is None else each for each in (item.start, item.stop))
            bounds.append((start, stop, 1 if item.step is None else item.step))
        else:
            masks["shrink_axis"] |= 1 << position
            bounds.append((item, item + 1, 1))
    attrs = {f"{name}_mask": mask for name, mask in masks.items()}
    return list(map(list, zip(*bounds, strict=True))), attrs


def split_sizes(sizes: Sequence[int], total: int) -> list[int]:
    """SplitV's sizes, with the one -1 that they may hold worked out."""
    return [size if size >= 0 else total - sum(sizes) - 1 for size in sizes]


def _slice(node: Node, x: Array, begin: Array, size: Array) -> Array:
    return x[tuple(slice(b, None if n < 0 else b + n) for b, n in zip(begin, size, strict=True))]


def _split_v(node: Node, x: Array, sizes: Array, axis: Array) -> list[Array]:
    ends = np.cumsum(split_sizes(sizes.tolist(), x.shape[axis.item()]))
    return np.split(x, ends[:-1], axis.item())


def _gather(node: Node, x: Array, indices: Array, axis: Array) -> Any:
    if node.attrs.get("batch_dims", 0):
        raise ValueError("batch_dims")
    return np.take(x, indices.astype(int), axis.item())


MOVEMENTS: dict[str, Evaluator] = {
    "ConcatV2": lambda node, *xs: np.concatenate(xs[:-1], xs[-1].item()),
    "ExpandDims": lambda node, x, axis: np.expand_dims(x, axis.item()),
    "GatherV2": _gather,
    "Pack": lambda node, *xs: np.stack(xs, node.attrs.get("axis", 0)),
    "Reshape": lambda node, x, shape: x.reshape(shape.tolist()),
    "ReverseV2": lambda node, x, axes: np.flip(x, axes.tolist()),
    "Slice": _slice,
    "Split": lambda node, axis, x: np.split(x, len(node.outputs), axis.item()),
    "SplitV": _split_v,
    "Squeeze": lambda node, x: np.squeeze(x, node.attrs.get("squeeze_dims") or None),
    "StridedSlice": lambda node, x, *bounds: x[slice_key(node, *(b.tolist() for b in bounds))],
    "Tile": lambda node, x, multiples: np.tile(x, multiples.tolist()),
    "Transpose": lambda node, x, order: np.transpose(x, order.tolist()),
    "Unpack": lambda node, x: list(np.moveaxis(x, node.attrs.get("axis", 0), 0)),
    "BroadcastTo": lambda node, x, shape: np.broadcast_to(x, shape.tolist()),
    "Fill": lambda node, shape, x: np.broadcast_to(x, shape.tolist()),
}
"""Ops that only move elements about, and so work on arrays of anything."""


def _reduction(function: Evaluator) -> Evaluator:
    return lambda node, x, axes: function(
        x, tuple(axes.flat), keepdims=node.attrs.get("keep_dims", False)
    )


def _elementwise(function: Evaluator) -> Evaluator:
    return lambda node, *xs: function(*xs)


def _matmul(node: Node, a: Array, b: Array) -> Any:
    return (a.T if node.attrs.get("transpose_a") else a) @ (
        b.T if node.attrs.get("transpose_b") else b
    )


_ELEMENTWISE: dict[str, Evaluator] = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "RealDiv": np.divide,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "SelectV2": np.where,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Range": np.arange,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalNot": np.logical_not,
    "Cast": np.asarray,
}
_REDUCTIONS: dict[str, Evaluator] = {"Sum": np.sum, "Prod": np.prod, "Max": np.max, "Min": np.min}
EVALUATORS: dict[str, Evaluator] = {
    **MOVEMENTS,
    **{op: _elementwise(function) for op, function in _ELEMENTWISE.items()},
    **{op: _reduction(function) for op, function in _REDUCTIONS.items()},
    "MatMul": _matmul,
    "CudnnRNNCanonicalToParams": lambda node, *xs: np.concatenate([x.ravel() for x in xs[3:]]),
}


def apply(node: Node, inputs: Sequence[Array]) -> list[Array] | None:
    """The node's outputs in whatever type numpy gives them, or None if numpy cannot tell."""
    if node.op not in EVALUATORS:
        return None
    try:
        with np.errstate(all="ignore"):
            result = EVALUATORS[node.op](node, *inputs)
    except (ValueError, IndexError, TypeError, MemoryError):
        return None
    return [np.asarray(each) for each in (result if isinstance(result, list) else [result])]


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array] | None:
    dtypes = [v.type.dtype.numpy if isinstance(v.type.dtype, DType) else None for v in node.outputs]
    if any(dtype is None for dtype in dtypes) or (results := apply(node, inputs)) is None:
        return None
    return [r.astype(dtype, copy=False) for r, dtype in zip(results, dtypes, strict=False)]
