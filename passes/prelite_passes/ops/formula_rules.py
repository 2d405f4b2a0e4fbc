"""The shape rules that carry formulas through an op.

They add to the rules in `shapes`, which do no arithmetic on a slice's bounds, and leave
convolutions and the like to TensorFlow. A formula holds wherever no tensor is empty.
"""

from collections.abc import Callable, Sequence
from typing import Any

from prelite_passes.ir import Node
from prelite_passes.ops import shapes
from prelite_passes.ops.dimensions import (
    NO_NUMBERS,
    UnknownError,
    attribute,
    broadcast,
    dims_of,
    elements_of,
    need,
    numbers_of,
    replaced,
    sizes_of,
)
from prelite_passes.ops.facts import Dim, Element, Fact, Symbol, as_dim
from prelite_passes.ops.families import MORE_BROADCASTING, MORE_UNARY
from prelite_passes.ops.formulas import (
    Exact,
    Formula,
    assuming_positive,
    is_never_negative,
    maximum,
    minimum,
    product,
    quotient,
)

_Dims = tuple[Dim, ...]


def computed(function: Callable[..., Exact | None], *operands: Element) -> Element:
    """Apply the function if all operands are numbers or formulas. Otherwise return None."""
    is_exact = all(isinstance(each, int | Formula) for each in operands)
    return function(*operands) if is_exact else None


def _size(function: Callable[..., Exact | None], *operands: Element) -> Dim:
    return as_dim(computed(function, *operands))


def _remainder(dividend: Exact, divisor: Exact) -> Exact | None:
    return None if (whole := quotient(dividend, divisor)) is None else dividend - whole * divisor


ARITHMETIC: dict[str, Callable[..., Exact | None]] = {
    **dict.fromkeys(("Add", "AddV2", "AddN", "Sum"), lambda *sizes: sum(sizes)),
    **dict.fromkeys(("Mul", "Prod"), lambda *sizes: product(sizes)),
    "Sub": lambda first, second: first - second,
    "Neg": lambda size: -size,
    "FloorDiv": quotient,
    "FloorMod": _remainder,
    "Maximum": maximum,
    "Minimum": minimum,
}
"""What each op computes from one element of each operand, or from all those that it reduces."""


def slice_bounds(item: slice, size: Exact) -> tuple[Exact, Exact] | None:
    """Return where a forward slice that is not empty starts and stops, or None if it is unknown."""
    if not isinstance(item.step, int) or item.step < 1:
        return None
    start = 0 if item.start is None else _position(item.start, size)
    stop = size if item.stop is None else _position(item.stop, size)
    if start is None or stop is None:
        return None
    # The axis has at least one entry, so its first and its last need no clamping.
    is_inside = item.start == -1 or start is item.start
    return start if is_inside else maximum(start, 0), stop if stop == 1 else minimum(stop, size)


def _position(bound: object, size: Exact) -> Exact | None:
    """Return the position that a slice's bound means, or None if its sign is unknown.

    A negative bound counts from the end. One such as `length - 3` counts from the start.
    """
    if not isinstance(bound, int | Formula):
        return None
    if is_never_negative(-1 - bound):
        return size + bound
    return bound if is_never_negative(bound) or isinstance(size - bound, int) else None


def _slice_length(item: slice, dim: Dim) -> Dim:
    is_open = any(isinstance(each, Formula) for each in (dim, item.start, item.stop))
    if is_open and isinstance(dim, int | Formula) and (bounds := slice_bounds(item, dim)):
        return as_dim(_count(*bounds, item.step))
    return shapes.slice_length(item, dim)


def _count(start: Exact, stop: Exact, stride: Exact) -> Exact | None:
    is_forward = isinstance(stride, int) and stride > 0
    return quotient(stop - start + stride - 1, stride) if is_forward else None


def _strided_slice(node: Node, x: Fact, begin: Fact, end: Fact, strides: Fact) -> _Dims:
    length = _slice_length if x.constant is None else _table_slice_length
    return shapes.strided_slice(node, x, begin, end, strides, length)


def _table_slice_length(item: slice, dim: Dim) -> Dim:
    """Return the length of a slice of a constant table.

    A table that is cut to the signal's length is taken to be long enough, since it limits that
    length.
    """
    start = item.start or 0
    is_forward = isinstance(start, int) and start >= 0 and item.step == 1
    if is_forward and isinstance(item.stop, Formula) and is_never_negative(item.stop):
        return item.stop - start
    return _slice_length(item, dim)


def _slice(node: Node, x: Fact, begin: Fact, size: Fact) -> _Dims:
    dims = dims_of(x)
    bounds = zip(dims, elements_of(begin, len(dims)), elements_of(size, len(dims)), strict=True)
    return tuple(
        _size(ARITHMETIC["Sub"], dim, start) if length == -1 else as_dim(length)
        for dim, start, length in bounds
    )


def _reshape(node: Node, x: Fact, shape: Fact) -> _Dims:
    sizes = [computed(assuming_positive, each) for each in elements_of(shape)]
    need(sizes.count(-1) == 1)
    others = [each for each in sizes if each != -1]
    before, after = (computed(ARITHMETIC["Prod"], *each) for each in (dims_of(x), others))
    need(before is not None and after is not None)
    sizes[sizes.index(-1)] = computed(quotient, before, after)
    return tuple(map(as_dim, sizes))


def _range(node: Node, start: Fact, limit: Fact, delta: Fact) -> _Dims:
    need(isinstance(start.scalar(), Formula) or isinstance(limit.scalar(), Formula))
    return (_size(_count, start.scalar(), limit.scalar(), delta.scalar()),)


def _is_channels_first(node: Node) -> bool:
    return attribute(node, "data_format", "").startswith("NC")


def _windows(node: Node, x: Fact, sizes: Sequence[Dim]) -> list[Dim]:
    """Return the number of windows along each axis."""
    dims, is_same = dims_of(x, len(sizes)), node.attrs.get("padding") == "SAME"
    strides = attribute(node, "strides", NO_NUMBERS)
    dilations = attribute(node, "dilations", NO_NUMBERS) or (1,) * len(dims)
    amounts = attribute(node, "explicit_paddings", NO_NUMBERS) or (0, 0) * len(dims)
    need(len(dims) == len(strides) == len(dilations) == len(amounts) // 2)

    def count(dim: Exact, size: Exact, stride: int, rate: int, *padding: int) -> Exact | None:
        return _count(0, dim if is_same else dim + sum(padding) - (size - 1) * rate, stride)

    axes = zip(dims, sizes, strides, dilations, amounts[::2], amounts[1::2], strict=True)
    return [_size(count, *each) for each in axes]


def _convolution(node: Node, x: Fact, kernel: Fact) -> _Dims:
    need(len(dims_of(kernel)) > 2)
    *sizes, inputs, outputs = dims_of(kernel)
    if node.op == "DepthwiseConv2dNative":
        outputs = _size(ARITHMETIC["Mul"], inputs, outputs)
    if _is_channels_first(node):
        return replaced(_windows(node, x, [1, 1, *sizes]), 1, outputs)
    return replaced(_windows(node, x, [1, *sizes, 1]), -1, outputs)


def _pool(node: Node, x: Fact) -> _Dims:
    return tuple(_windows(node, x, attribute(node, "ksize", NO_NUMBERS)))


def _resize(node: Node, x: Fact, size: Fact) -> _Dims:
    dims = dims_of(x, 4)
    return dims[0], *sizes_of(size, 2), dims[3]


def _shuffle_pixels(node: Node, x: Fact) -> _Dims:
    need(not _is_channels_first(node))
    batch, height, width, depth = dims_of(x, 4)
    block, scales = attribute(node, "block_size", 0), (ARITHMETIC["Mul"], quotient)
    in_space, in_depth = scales if node.op == "DepthToSpace" else reversed(scales)
    sides = (_size(in_space, each, block) for each in (height, width))
    return batch, *sides, _size(in_depth, depth, block * block)


def _space_and_batch(node: Node, x: Fact, block_operand: Fact, margins: Fact) -> _Dims:
    blocks, dims = numbers_of(block_operand), dims_of(x)
    need(len(dims) > len(blocks))
    amounts, to_batch = elements_of(margins, 2 * len(blocks)), node.op == "SpaceToBatchND"

    def side(dim: Exact, block: int, before: Exact, after: Exact) -> Exact | None:
        return quotient(dim + before + after, block) if to_batch else dim * block - before - after

    axes = zip(dims[1:], blocks, amounts[::2], amounts[1::2], strict=False)
    batch = _size(ARITHMETIC["Mul"] if to_batch else quotient, dims[0], product(blocks))
    return batch, *(_size(side, *each) for each in axes), *dims[len(blocks) + 1 :]


def _real_fft(node: Node, x: Fact, length: Fact) -> _Dims:
    (size,) = sizes_of(length, 1)
    return *dims_of(x)[:-1], _size(lambda n: n // 2 + 1, size) if node.op == "RFFT" else size


def _bitcast(node: Node, x: Fact) -> _Dims:
    before, after = (getattr(v.type.dtype, "numpy", None) for v in (node.inputs[0], node.output))
    if before is None or after is None:
        raise UnknownError
    if before.itemsize > after.itemsize:
        return *dims_of(x), before.itemsize // after.itemsize
    return tuple(dims_of(x)[: -1 if before.itemsize < after.itemsize else None])


def einsum_labels(term: str, rank: int) -> list[str | int]:
    """Return a label for each axis. An ellipsis is numbered from its end, as axes broadcast."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _einsum(node: Node, *operands: Fact) -> _Dims:
    left, _, right = attribute(node, "equation", "").replace(" ", "").partition("->")
    sizes: dict[str | int, Dim] = {}
    for term, dims in zip(left.split(","), map(dims_of, operands), strict=False):
        for label, dim in zip(einsum_labels(term, len(dims)), dims, strict=False):
            (sizes[label],) = broadcast([sizes.get(label, 1)], [dim])
    rank = len(right.replace("...", "")) + sum(isinstance(label, int) for label in sizes)
    return tuple(sizes.get(label, Symbol()) for label in einsum_labels(right, rank))


def _batch_normalization(node: Node, x: Fact, *_: Fact) -> list[Any]:
    return [x.dims, *[None] * (len(node.outputs) - 1)]


RULES: dict[str, shapes.Rule] = {
    **dict.fromkeys(
        (*MORE_UNARY, "Cumprod", "FFT", "IFFT", "LRN", "MatrixBandPart", "Roll"),
        lambda node, x, *_: x.dims,
    ),
    **dict.fromkeys(MORE_BROADCASTING, lambda node, *xs: broadcast(*map(dims_of, xs))),
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), _convolution),
    **dict.fromkeys(("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"), _pool),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor"), _resize),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _shuffle_pixels),
    **dict.fromkeys(("BatchToSpaceND", "SpaceToBatchND"), _space_and_batch),
    **dict.fromkeys(("IRFFT", "RFFT"), _real_fft),
    **dict.fromkeys(
        ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_normalization
    ),
    "Bitcast": _bitcast,
    "Conv2DBackpropInput": lambda node, sizes, *_: sizes_of(sizes, 4),
    "Einsum": _einsum,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "TopKV2": lambda node, x, k: [(*dims_of(x)[:-1], as_dim(k.scalar()))] * 2,
}
