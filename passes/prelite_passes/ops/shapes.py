"""Output dimensions of the ops around recurrent layers.

These rules keep symbols, which TensorFlow's shape functions lose. It is asked about all other ops.
A rule raises `LookupError`, `TypeError` or `ValueError` when it lacks something that it needs.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from prelite_passes.ir import Node
from prelite_passes.ir.opcodes import HELD_LAYER
from prelite_passes.ops.evaluation import slice_key, split_sizes
from prelite_passes.ops.facts import Dim, Fact, Symbol, as_dim

Rule = Callable[..., Any]
"""Takes the node and its operands' facts. Gives dimensions, or a list of them for each output."""

UNARY = frozenset(
    {"Abs", "Acos", "Angle", "Asin", "Atan", "Cast", "Ceil", "CheckNumerics", "ComplexAbs"}
    | {"Conj", "Cos", "Cosh", "Elu", "Erf", "Exp", "Expm1", "Floor", "Imag", "IsFinite", "IsInf"}
    | {"IsNan", "LeakyRelu", "Log", "Log1p", "LogicalNot", "Neg", "OnesLike", "Real"}
    | {"Reciprocal", "Relu", "Relu6", "Rint", "Round", "Rsqrt", "Selu", "Sigmoid", "Sign", "Sin"}
    | {"Sinh", "Softplus", "Softsign", "Sqrt", "Square", "Tan", "Tanh", "ZerosLike"}
)
BROADCASTING = frozenset(
    {"Add", "AddN", "AddV2", "Atan2", "ClipByValue", "Complex", "Div", "DivNoNan", "Equal"}
    | {"FloorDiv", "FloorMod", "Greater", "GreaterEqual", "Less", "LessEqual", "LogicalAnd"}
    | {"LogicalOr", "Maximum", "Minimum", "Mul", "MulNoNan", "NotEqual", "Pow", "RealDiv"}
    | {"SelectV2", "SquaredDifference", "Sub"}
)
REDUCTIONS = frozenset({"All", "Any", "Max", "Mean", "Min", "Prod", "Sum"})
_LIKE_FIRST = UNARY | {
    *("BiasAdd", "Cumsum", "EnsureShape", "LogSoftmax", "ReverseSequence", "ReverseV2", "Softmax"),
    *("XlaDynamicUpdateSlice", "TensorScatterUpdate"),
}


def _dims(fact: Fact) -> list[Dim]:
    if fact.dims is None:
        raise ValueError("unknown rank")
    return list(fact.dims)


def _listed(fact: Fact) -> list[Any]:
    if (elements := fact.listed()) is None:
        raise ValueError("unknown length")
    return elements


def _numbers(fact: Fact) -> list[int]:
    return [int(element) for element in _listed(fact)]


def _sizes(fact: Fact) -> tuple[Dim, ...]:
    return tuple(map(as_dim, _listed(fact)))


def _total(combine: Callable[[list[int]], int], dims: Sequence[Dim]) -> Dim:
    numbers = [dim for dim in dims if isinstance(dim, int)]
    return combine(numbers) if len(numbers) == len(dims) else Symbol()


def _agreed(dims: Sequence[Dim]) -> Dim:
    """The best description of sizes that have to be equal."""
    return next((dim for dim in dims if isinstance(dim, int)), dims[0])


def broadcast(*operands: Sequence[Dim]) -> tuple[Dim, ...]:
    result: list[Dim] = []
    for dims in zip_longest(*map(reversed, operands), fillvalue=1):
        others = list(dict.fromkeys(dim for dim in dims if dim != 1))
        known = next((dim for dim in others if isinstance(dim, int)), None)
        result.append(others[0] if len(others) == 1 else as_dim(known) if others else 1)
    return tuple(reversed(result))


def _matmul(node: Node, a: Fact, b: Fact) -> tuple[Dim, ...]:
    left, right = _dims(a), _dims(b)
    rows = left[-1 if node.attrs.get("transpose_a") or node.attrs.get("adj_x") else -2]
    columns = right[-2 if node.attrs.get("transpose_b") or node.attrs.get("adj_y") else -1]
    return (*broadcast(left[:-2], right[:-2]), rows, columns)


def _reshape(node: Node, x: Fact, shape: Fact) -> tuple[Dim, ...]:
    sizes = _listed(shape)
    if sizes.count(-1) == 1 and None not in sizes and x.dims is not None:
        before, after = Counter(x.dims), Counter(size for size in sizes if size != -1)
        left, divisors = [*(before - after).elements()], [*(after - before).elements()]
        symbols = [dim for dim in left if isinstance(dim, Symbol)]
        if all(isinstance(divisor, int) and divisor for divisor in divisors):
            factor = math.prod(d for d in left if isinstance(d, int)) / math.prod(
                d for d in divisors if isinstance(d, int)
            )
            if factor.is_integer() and (not symbols or (len(symbols), factor) == (1, 1)):
                sizes[sizes.index(-1)] = symbols[0] if symbols else int(factor)
    return tuple(map(as_dim, sizes))


def _inserted(dims: Sequence[Dim], axis: int, size: Dim) -> tuple[Dim, ...]:
    axis %= len(dims) + 1
    return (*dims[:axis], size, *dims[axis:])


def _replaced(dims: Sequence[Dim], axis: int, *sizes: Dim) -> tuple[Dim, ...]:
    axis = range(len(dims))[axis]
    return (*dims[:axis], *sizes, *dims[axis + 1 :])


def _common(operands: Sequence[Fact]) -> list[Dim]:
    ranked = [operand.dims for operand in operands if operand.dims is not None]
    if not ranked:
        raise ValueError("unknown rank")
    return [_agreed(dims) for dims in zip(*ranked, strict=True)]


def _concat(node: Node, *operands: Fact) -> tuple[Dim, ...]:
    *parts, axis_operand = operands
    (axis,) = _numbers(axis_operand)
    return _replaced(_common(parts), axis, _total(sum, [_dims(part)[axis] for part in parts]))


def _squeeze(node: Node, x: Fact) -> tuple[Dim, ...]:
    dims = _dims(x)
    axes = {axis % len(dims) for axis in node.attrs.get("squeeze_dims", ())}
    if not axes and x.sizes is None:
        raise ValueError("an open size may be 1")
    return tuple(d for axis, d in enumerate(dims) if (axis not in axes if axes else d != 1))


def _split(node: Node, axis_operand: Fact, x: Fact) -> list[tuple[Dim, ...]]:
    (axis,), dims, count = _numbers(axis_operand), _dims(x), len(node.outputs)
    return [_replaced(dims, axis, _total(lambda size: size[0] // count, [dims[axis]]))] * count


def _split_v(node: Node, x: Fact, sizes: Fact, axis_operand: Fact) -> list[tuple[Dim, ...]]:
    (axis,), dims, parts = _numbers(axis_operand), _dims(x), _numbers(sizes)
    if isinstance(total := dims[axis], int):
        parts = split_sizes(parts, total)
    return [_replaced(dims, axis, as_dim(part)) for part in parts]


def _strided_slice(node: Node, x: Fact, *bounds: Fact) -> tuple[Dim, ...]:
    key = list(slice_key(node, *([_as_bound(e) for e in _listed(bound)] for bound in bounds)))
    dims = _dims(x)
    rest = [slice(None)] * (len(dims) - sum(item is not None and item is not ... for item in key))
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = rest
    result: list[Dim] = []
    for item in key:
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            result.append(_slice_length(item, dims.pop(0)))
        else:
            dims.pop(0)
    return tuple(result)


def _as_bound(element: Any) -> Dim:
    return Symbol() if element is None else element


def _slice_length(item: slice, dim: Dim) -> Dim:
    whole = item.stop is None and (item.start, item.step) in ((None, None), (None, 1), (0, 1))
    if whole or item == slice(None, None, -1):
        return dim
    if isinstance(dim, Symbol) or any(
        isinstance(part, Symbol) for part in (item.start, item.stop, item.step)
    ):
        return Symbol()
    return len(range(dim)[item])


def _slice(node: Node, x: Fact, begin: Fact, size: Fact) -> tuple[Dim, ...]:
    return tuple(
        _slice_length(slice(_as_bound(start), None, 1), dim) if length == -1 else as_dim(length)
        for dim, start, length in zip(_dims(x), _listed(begin), _listed(size), strict=True)
    )


def _tile(node: Node, x: Fact, multiples: Fact) -> tuple[Dim, ...]:
    return tuple(
        count if dim == 1 else dim if count == 1 else _total(math.prod, [dim, count])
        for dim, count in zip(_dims(x), _sizes(multiples), strict=True)
    )


def _gather(node: Node, x: Fact, indices: Fact, axis: Fact | None = None) -> tuple[Dim, ...]:
    batch_dims = node.attrs.get("batch_dims", 0)
    at = _numbers(axis)[0] if axis else batch_dims
    return _replaced(_dims(x), at, *_dims(indices)[batch_dims:])


def _resource_gather(node: Node, handle: Fact, indices: Fact) -> tuple[Dim, ...]:
    return _gather(node, handle.target or Fact(), indices)


def _reduce(node: Node, x: Fact, axes_operand: Fact) -> tuple[Dim, ...]:
    dims = _dims(x)
    axes = {range(len(dims))[axis] for axis in _numbers(axes_operand)}
    if node.attrs.get("keep_dims"):
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(dims))
    return tuple(dim for axis, dim in enumerate(dims) if axis not in axes)


def _range(node: Node, start: Fact, limit: Fact, delta: Fact) -> tuple[Dim, ...]:
    bounds: list[Any] = [operand.scalar() for operand in (start, limit, delta)]
    if all(isinstance(bound, int) for bound in bounds):
        return (len(range(*bounds)),)
    return (bounds[1] if isinstance(bounds[1], Symbol) and bounds[::2] == [0, 1] else Symbol(),)


def _pad(node: Node, x: Fact, paddings: Fact, *_: Fact) -> tuple[Dim, ...]:
    amounts = _sizes(paddings)
    return tuple(
        dim if (before, after) == (0, 0) else _total(sum, [dim, before, after])
        for dim, before, after in zip(_dims(x), amounts[::2], amounts[1::2], strict=True)
    )


def _cudnn(node: Node, x: Fact, hidden: Fact, *_: Fact) -> list[tuple[Dim, ...] | None]:
    directions = 2 if node.attrs.get("direction") == "bidirectional" else 1
    width = _total(lambda units: directions * units[0], _dims(hidden)[2:])
    return [(*_dims(x)[:2], width), hidden.dims, hidden.dims, None, None][: len(node.outputs)]


def _held_layer(node: Node, steps: Fact, *_: Fact) -> list[tuple[Dim, ...]]:
    sequence = (*_dims(steps)[:2], node.attrs["units"])
    return [sequence, *[sequence[1:]] * 3]


RULES: dict[str, Rule] = {
    HELD_LAYER: _held_layer,
    **dict.fromkeys(("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"), _cudnn),
    **dict.fromkeys(_LIKE_FIRST, lambda node, x, *_: x.dims),
    **dict.fromkeys(BROADCASTING, lambda node, *xs: broadcast(*map(_dims, xs))),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    **dict.fromkeys(("Fill", "RandomUniform", "RandomStandardNormal"), lambda n, s, *_: _sizes(s)),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    **dict.fromkeys(("Rank", "Size", "DeviceIndex"), lambda node, *_: ()),
    "BroadcastTo": lambda node, x, shape: _sizes(shape),
    "ConcatV2": _concat,
    "ExpandDims": lambda node, x, axis: _inserted(_dims(x), _numbers(axis)[0], 1),
    "GatherV2": _gather,
    "Pack": lambda node, *xs: _inserted(_common(xs), node.attrs.get("axis", 0), len(xs)),
    "Range": _range,
    "Reshape": _reshape,
    "ResourceGather": _resource_gather,
    "Select": lambda node, condition, *xs: tuple(_common(xs)),
    "Shape": lambda node, x: (Symbol() if x.dims is None else len(x.dims),),
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split_v,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": lambda node, x, order: tuple(_dims(x)[axis] for axis in _numbers(order)),
    "Unpack": lambda n, x: [_replaced(_dims(x), n.attrs.get("axis", 0))] * len(n.outputs),
}
