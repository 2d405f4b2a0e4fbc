"""Seeing a `tfl` tensor of fixed sizes in another shape.

A view looks through the RESHAPE ops before it. So where one rule's result is reshaped for the next
rule's op, the shape in between is never made.
"""

import math
from collections.abc import Sequence
from itertools import groupby

from prelite_passes.ir import Array, Tensor
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import INT32
from prelite_passes.ops.facts import Dim
from prelite_passes.rewrite.expr import Expr
from prelite_passes.rewrite.rule import require
from prelite_passes.rewrite.tflite_builder import TfliteBuilder
from prelite_passes.targets.ranks import LOW_RANK


def sizes_of(x: Expr) -> list[int]:
    """Return the sizes of `x`. The rule declines if one of them is open."""
    return [x.need_size(axis, "a size") for axis in range(x.rank)]


def result_sizes(b: TfliteBuilder, index: int = 0) -> list[int]:
    return sizes_of(b.wrap(b.node.outputs[index]))


def reshape_keeps(dims: Sequence[Dim], others: Sequence[Dim]) -> bool:
    """Whether two shapes with the same number of elements are equal.

    If all sizes but one are equal, that number makes the last one equal too.
    """
    differing = sum(own != other for own, other in zip(dims, others, strict=False))
    return len(dims) == len(others) and differing <= 1


def view(b: TfliteBuilder, x: Expr, sizes: Sequence[int]) -> Expr:
    """Return `x` in this shape. A constant is reshaped at once, however it is stored."""
    scale = x.value.type.quantization
    while x.known_shape != tuple(sizes):
        sources = x.operands_of("tfl.reshape")
        if sources and sources[0].value.type.quantization == scale:
            x = sources[0]
        elif (array := x.constant if scale is None else tensors.stored_array(x.value)) is not None:
            return stored_like(b, x, array.reshape(sizes))
        elif stored := stored_operand(x):
            return b.op(opcodes.DEQUANTIZE, view(b, stored[0], sizes))
        else:
            return b.op("tfl.reshape", x, list(sizes))
    return x


def as_results(b: TfliteBuilder, *parts: Expr) -> list[Expr]:
    """Reshape each part to the shape of the result that it replaces."""
    return [view(b, part, result_sizes(b, index)) for index, part in enumerate(parts)]


def stored_operand(x: Expr) -> list[Expr]:
    """Return the constant that `x` dequantizes, in a list that is empty if there is none."""
    return [each for each in x.operands_of(opcodes.DEQUANTIZE) if tensors.is_constant(each.value)]


def stored_like(b: TfliteBuilder, like: Expr, array: Array) -> Expr:
    """Make a constant of these stored elements, with the type and the scale of `like`."""
    type = like.value.type.with_shape(array.shape)
    require(not type.quantization or type.quantization.is_per_tensor, "it has several scales")
    op = opcodes.QUANTIZED_CONSTANT if type.quantization else opcodes.CONSTANT
    return b.unchecked(op, (), [type], value=Tensor(like.dtype, array.shape, lambda: array))[0]


def with_rank(sizes: Sequence[int], rank: int = LOW_RANK) -> list[int]:
    """Pad the sizes with leading ones up to this rank."""
    return [*[1] * (rank - len(sizes)), *sizes]


def axis_groups(sizes: Sequence[int], kinds: Sequence[object]) -> list[list[int]]:
    """Group neighbouring axes of one kind, which can merge into one. Axes of size 1 drop out."""
    axes = (axis for axis, size in enumerate(sizes) if size != 1)
    return [list(group) for _, group in groupby(axes, kinds.__getitem__)]


def merged(sizes: Sequence[int], groups: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(sizes[axis] for axis in group) for group in groups]


def around(b: TfliteBuilder, x: Expr, axis: int) -> tuple[Expr, int]:
    """Merge the axes on each side of `axis`. Return that view, and the axis' position in it."""
    sizes, axis = sizes_of(x), axis % x.rank
    after = [math.prod(sizes[axis + 1 :])] if axis + 1 < x.rank else []
    low = with_rank([math.prod(sizes[:axis]), sizes[axis], *after])
    return view(b, x, low), LOW_RANK - 1 - len(after)


def flat_positions(b: TfliteBuilder, indices: Expr, sizes: Sequence[int]) -> Expr:
    """Turn each row of `indices`, which indexes axes of these sizes, into one flat position."""
    count, depth = math.prod(sizes_of(indices)[:-1]), len(sizes)
    flat = view(b, b.cast(indices, INT32), with_rank([count, depth]))
    if depth > 1:
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(depth)]
        flat = b.sum(flat * [[[strides]]], -1, keep=True)
    return view(b, flat, [count])


def on_axis(axis: int, value: object, others: object) -> list[object]:
    """Return an operand for a view of low rank, with `value` on one axis and `others` elsewhere."""
    return [value if each == axis else others for each in range(LOW_RANK)]
