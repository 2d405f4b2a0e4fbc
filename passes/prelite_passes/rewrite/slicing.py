"""The positions that a `tfl` op picks from a tensor of fixed sizes, and plain ops that do so."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prelite_passes.ir import Tensor, Type
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.rewrite.expr import Expr
from prelite_passes.rewrite.rule import require
from prelite_passes.rewrite.tflite_builder import TfliteBuilder
from prelite_passes.rewrite.views import around, as_results, result_sizes, sizes_of


def picked_ranges(b: TfliteBuilder, x: Expr, *bounds: Expr) -> list[range]:
    """Return, for each axis, the positions that the SLICE or STRIDED_SLICE picks."""
    listed = [each.need_constant("a bound").tolist() for each in bounds]
    key: list[Any]
    if b.node.op == "tfl.slice":
        key = [slice(at, None if n < 0 else at + n) for at, n in zip(*listed, strict=True)]
    else:
        key = [each for each in slice_key(b.node, *listed) if each is not None]
    at = key.index(...) if ... in key else len(key)
    before, after = key[:at], key[at + 1 :]
    key = [*before, *[slice(None)] * (x.rank - len(before) - len(after)), *after]
    slices = (each if isinstance(each, slice) else slice(each, each + 1 or None) for each in key)
    ranges = [range(size)[each] for size, each in zip(sizes_of(x), slices, strict=True)]
    require(all(ranges), "its result is empty")
    return [each if len(each) > 1 else range(each[0], each[0] + 1) for each in ranges]


def sliced(b: TfliteBuilder, x: Expr, ranges: Sequence[range]) -> Expr:
    """Make one op that picks these positions, with a bound for every axis."""
    if all(each == range(size) for each, size in zip(ranges, x.shape, strict=True) if size):
        return x
    if all(each.step == 1 for each in ranges):
        return b.op("tfl.slice", x, [each[0] for each in ranges], list(map(len, ranges)))
    ends = (each[-1] + np.sign(each.step).item() for each in ranges)
    pairs = zip(ranges, ends, strict=True)
    return x[tuple(slice(each[0], None if end < 0 else end, each.step) for each, end in pairs)]


def taken_from_constant(b: TfliteBuilder, x: Expr, positions: Mapping[int, Sequence[int]]) -> Expr:
    """Make a constant of these positions along these axes. Each channel keeps its scale."""
    array, scale = tensors.stored_array(x.value), x.value.type.quantization
    require(array is not None and not (scale and scale.block_shape), "it is sparse or in blocks")
    rows = np.asarray(array)
    for axis, own in positions.items():
        rows = rows.take(at := list(own), axis)
        if scale and scale.axis == axis:
            scale = replace(scale, scales=scale.scales[at], zero_points=scale.zero_points[at])
    type = Type(x.dtype, rows.shape, quantization=scale)
    tensor = Tensor(x.dtype, rows.shape, lambda: rows)
    return b.unchecked(x.value.node.op, (), [type], value=tensor)[0]


def split_by_slices(b: TfliteBuilder, *operands: Expr) -> list[Expr]:
    """The results of the UNPACK, SPLIT or SPLIT_V, each as a SLICE of a view of low rank."""
    x, is_unpack = operands[b.node.op == "tfl.split"], b.node.op == "tfl.unpack"
    if is_unpack:
        axis = b.node.attrs.get("axis", 0)
    else:
        axis = operands[0 if b.node.op == "tfl.split" else 2].need_constant("its axis").item()
    (low, at), parts, start = around(b, x, axis), [], 0
    for index in range(len(b.node.outputs)):
        length = 1 if is_unpack else result_sizes(b, index)[axis]
        parts.append(b.slice(low, at, start, length))
        start += length
    return as_results(b, *parts)
