"""The dimensions of each op's results.

These rules keep symbols, which TensorFlow's shape functions lose. TensorFlow is asked about all
other ops. A rule raises `UnknownError` when it lacks something that it needs.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from prelite_passes.ir import Node
from prelite_passes.ir.opcodes import HELD_LAYER
from prelite_passes.ops.dimensions import (
    NO_NUMBERS,
    attribute,
    axis_in,
    broadcast,
    common,
    dims_of,
    elements_of,
    inserted,
    need,
    numbers_of,
    replaced,
    sizes_of,
    total,
)
from prelite_passes.ops.evaluation import slice_key, split_sizes
from prelite_passes.ops.facts import UNKNOWN, Dim, Element, Fact, Symbol, as_dim
from prelite_passes.ops.families import BROADCASTING, CUDNN_OPS, REDUCTIONS, UNARY

Rule = Callable[..., Any]
"""A function from a node and its operands' facts to dimensions, or a list of them per output."""

_Dims = tuple[Dim, ...]
_LIKE_FIRST = UNARY | {
    *("BiasAdd", "Cumsum", "EnsureShape", "LogSoftmax", "ReverseSequence", "ReverseV2", "Softmax"),
    *("XlaDynamicUpdateSlice", "TensorScatterUpdate"),
}


def _matmul(node: Node, a: Fact, b: Fact) -> _Dims:
    left, right = dims_of(a), dims_of(b)
    need(len(left) > 1 and len(right) > 1)
    rows = left[-1 if node.attrs.get("transpose_a") or node.attrs.get("adj_x") else -2]
    columns = right[-2 if node.attrs.get("transpose_b") or node.attrs.get("adj_y") else -1]
    return (*broadcast(left[:-2], right[:-2]), rows, columns)


def _reshape(node: Node, x: Fact, shape: Fact) -> _Dims:
    sizes = elements_of(shape)
    if sizes.count(-1) == 1 and None not in sizes and x.dims is not None:
        before = Counter[Element](x.dims)
        after = Counter(size for size in sizes if size != -1)
        left, divisors = [*(before - after).elements()], [*(after - before).elements()]
        symbols = [dim for dim in left if isinstance(dim, Symbol)]
        if all(isinstance(divisor, int) and divisor for divisor in divisors):
            factor, rest = divmod(
                math.prod(d for d in left if isinstance(d, int)),
                math.prod(d for d in divisors if isinstance(d, int)),
            )
            if not rest and (not symbols or (len(symbols), factor) == (1, 1)):
                sizes[sizes.index(-1)] = symbols[0] if symbols else factor
    return tuple(map(as_dim, sizes))


def _concat(node: Node, first: Fact, *rest: Fact) -> _Dims:
    *parts, axis_operand = first, *rest
    dims = common(parts)
    axis = axis_in(numbers_of(axis_operand, 1)[0], len(dims))
    lengths = [Symbol() if part.dims is None else part.dims[axis] for part in parts]
    return replaced(dims, axis, total(sum, lengths))


def _squeeze(node: Node, x: Fact) -> _Dims:
    dims = dims_of(x)
    axes = {axis_in(axis, len(dims)) for axis in attribute(node, "squeeze_dims", NO_NUMBERS)}
    need(axes or x.sizes is not None)  # An open size may be 1.
    return tuple(d for axis, d in enumerate(dims) if (axis not in axes if axes else d != 1))


def _split(node: Node, axis_operand: Fact, x: Fact) -> list[_Dims]:
    dims, count = dims_of(x), len(node.outputs)
    axis = axis_in(numbers_of(axis_operand, 1)[0], len(dims))
    return [
        replaced(dims, axis, total(lambda n: n[0] // count, [dims[axis]])) for _ in range(count)
    ]


def _split_v(node: Node, x: Fact, sizes: Fact, axis_operand: Fact) -> list[_Dims]:
    dims, parts = dims_of(x), numbers_of(sizes)
    axis = axis_in(numbers_of(axis_operand, 1)[0], len(dims))
    if isinstance(whole := dims[axis], int):
        parts = split_sizes(parts, whole)
    return [replaced(dims, axis, as_dim(part)) for part in parts]


def expanded_slice_key(node: Node, rank: int, begin: Fact, end: Fact, strides: Fact) -> list[Any]:
    """A StridedSlice as a numpy index with no ellipsis. An unknown bound is a `Symbol`."""
    count = len(elements_of(begin))
    need(all(isinstance(node.attrs[key], int) for key in node.attrs if key.endswith("_mask")))
    bounds = ([*map(_as_bound, elements_of(each, count))] for each in (begin, end, strides))
    key = list(slice_key(node, *bounds))
    left = rank - sum(item is not None and item is not ... for item in key)
    need(left >= 0 and key.count(...) <= 1)
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = [slice(None, None, 1)] * left
    return key


def strided_slice(
    node: Node, x: Fact, begin: Fact, end: Fact, strides: Fact, length: Callable[[slice, Dim], Dim]
) -> _Dims:
    dims = dims_of(x)
    result: list[Dim] = []
    for item in expanded_slice_key(node, len(dims), begin, end, strides):
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            result.append(length(item, dims.pop(0)))
        else:
            dims.pop(0)
    return tuple(result)


def _as_bound(element: Element) -> Dim:
    return Symbol() if element is None else element


def slice_length(item: slice, dim: Dim) -> Dim:
    need(item.step != 0)
    if item in (slice(None, None, 1), slice(0, None, 1), slice(None, None, -1)):
        return dim
    if any(isinstance(part, Symbol) for part in (item.start, item.stop, item.step)):
        return Symbol()
    return Symbol() if isinstance(dim, Symbol) else len(range(dim)[item])


def _slice(node: Node, x: Fact, begin: Fact, size: Fact) -> _Dims:
    dims = dims_of(x)
    bounds = zip(dims, elements_of(begin, len(dims)), elements_of(size, len(dims)), strict=True)
    return tuple(
        slice_length(slice(_as_bound(start), None, 1), dim) if length == -1 else as_dim(length)
        for dim, start, length in bounds
    )


def _tile(node: Node, x: Fact, multiples: Fact) -> _Dims:
    dims = dims_of(x)
    return tuple(
        count if dim == 1 else dim if count == 1 else total(math.prod, [dim, count])
        for dim, count in zip(dims, sizes_of(multiples, len(dims)), strict=True)
    )


def _transpose(node: Node, x: Fact, order: Fact) -> _Dims:
    dims = dims_of(x)
    return tuple(dims[axis_in(axis, len(dims))] for axis in numbers_of(order, len(dims)))


def _gather(node: Node, x: Fact, indices: Fact, axis: Fact | None = None) -> _Dims:
    batch_dims = attribute(node, "batch_dims", 0)
    at = numbers_of(axis, 1)[0] if axis else batch_dims
    return replaced(dims_of(x), at, *dims_of(indices)[batch_dims:])


def _gather_nd(node: Node, x: Fact, indices: Fact) -> _Dims:
    *outer, depth = dims_of(indices) or [Symbol()]
    need(isinstance(depth, int))
    return (*outer, *dims_of(x)[depth if isinstance(depth, int) else 0 :])


def _reduce(node: Node, x: Fact, axes_operand: Fact) -> _Dims:
    dims = dims_of(x)
    axes = {axis_in(axis, len(dims)) for axis in numbers_of(axes_operand)}
    if node.attrs.get("keep_dims"):
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(dims))
    return tuple(dim for axis, dim in enumerate(dims) if axis not in axes)


def _range(node: Node, start: Fact, limit: Fact, delta: Fact) -> _Dims:
    bounds: list[Any] = [operand.scalar() for operand in (start, limit, delta)]
    if all(isinstance(bound, int) for bound in bounds) and bounds[2]:
        return (len(range(*bounds)),)
    return (bounds[1] if isinstance(bounds[1], Symbol) and bounds[::2] == [0, 1] else Symbol(),)


def _pad(node: Node, x: Fact, paddings: Fact, *_: Fact) -> _Dims:
    dims = dims_of(x)
    amounts = sizes_of(paddings, 2 * len(dims))
    return tuple(
        dim if (before, after) == (0, 0) else total(sum, [dim, before, after])
        for dim, before, after in zip(dims, amounts[::2], amounts[1::2], strict=True)
    )


def _one_hot(node: Node, x: Fact, depth: Fact, *_: Fact) -> _Dims:
    return inserted(dims_of(x), attribute(node, "axis", -1), as_dim(depth.scalar()))


def _cudnn(node: Node, x: Fact, hidden: Fact, *_: Fact) -> list[_Dims | None]:
    directions = 2 if node.attrs.get("direction") == "bidirectional" else 1
    width = total(lambda units: directions * units[0], dims_of(hidden, 3)[2:])
    return [(*dims_of(x)[:2], width), hidden.dims, hidden.dims, None, None][: len(node.outputs)]


def _held_layer(node: Node, steps: Fact, *_: Fact) -> list[_Dims]:
    sequence = (*dims_of(steps)[:2], node.attrs["units"])
    return [sequence, *[sequence[1:]] * 3]


RULES: dict[str, Rule] = {
    HELD_LAYER: _held_layer,
    **dict.fromkeys(CUDNN_OPS, _cudnn),
    **dict.fromkeys(_LIKE_FIRST, lambda node, x, *_: x.dims),
    **dict.fromkeys(BROADCASTING, lambda node, *xs: broadcast(*map(dims_of, xs))),
    **dict.fromkeys((*REDUCTIONS, "ArgMax", "ArgMin"), _reduce),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    **dict.fromkeys(
        ("Fill", "RandomUniform", "RandomStandardNormal"), lambda n, s, *_: sizes_of(s)
    ),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    **dict.fromkeys(("Rank", "Size", "DeviceIndex"), lambda node, *_: ()),
    "BroadcastTo": lambda node, x, shape: sizes_of(shape),
    "ConcatV2": _concat,
    "ExpandDims": lambda node, x, axis: inserted(dims_of(x), numbers_of(axis, 1)[0], 1),
    "GatherNd": _gather_nd,
    "GatherV2": _gather,
    "OneHot": _one_hot,
    "Pack": lambda node, *xs: inserted(common(xs), attribute(node, "axis", 0), len(xs)),
    "Range": _range,
    "Reshape": _reshape,
    "ResourceGather": lambda node, handle, at: _gather(node, handle.target or UNKNOWN, at),
    "ScatterNd": lambda node, indices, updates, shape: sizes_of(shape),
    "Select": lambda node, condition, *xs: tuple(common(xs)),
    "Shape": lambda node, x: (Symbol() if x.dims is None else len(x.dims),),
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split_v,
    "Squeeze": _squeeze,
    "StridedSlice": lambda node, x, begin, end, strides: strided_slice(
        node, x, begin, end, strides, slice_length
    ),
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": lambda n, x: [replaced(dims_of(x), attribute(n, "axis", 0))] * len(n.outputs),
}
