"""Storing constants in 8 or 16 bits again, after the converter has folded them into float32.

By then it has transposed the weights, and merged scales and batch normalization into them, so they
are recognized by their values. They come back behind a DEQUANTIZE, which XNNPACK runs only once.
"""

from collections.abc import Collection, Sequence
from itertools import takewhile

import numpy as np

from prelite_passes.constants.tables import LEAST_ELEMENTS
from prelite_passes.ir import Array, Module, Node, Quantization, Tensor, Type, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.tfl import named
from prelite_passes.quantization.conversions import BFLOAT16, store_narrower
from prelite_passes.quantization.kernels import WEIGHTED
from prelite_passes.quantization.quantizable import quantizable_functions

FLOATS_OF_16_BITS = frozenset({"float16", "bfloat16"})
_MULTIPLIES_BY_WEIGHTS = {*WEIGHTED, *named("batch_matmul conv_3d conv_3d_transpose")}
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
"""The relative error of a weight that has been multiplied by a few scales in float32."""
_LEVELS = 256
_MAX_GAP = 8
"""In a short row, the nearest two values may be several steps apart. This many are tried."""


def store_exactly(module: Module, narrow_types: Collection[str]) -> None:
    """Narrow the constants of a `tfl` module that lose nothing in one of the source's types."""
    has_bytes = "int8" in narrow_types or "uint8" in narrow_types
    has_halves = not FLOATS_OF_16_BITS.isdisjoint(narrow_types)

    def narrowed(array: Array, readers: Sequence[Node]) -> Value | None:
        if array.size < LEAST_ELEMENTS:
            return None
        if has_bytes and (found := as_int8(array)):
            return tensors.new_constant("int8", *found)
        if has_halves and (halves := as_float16(array)) is not None:
            return tensors.new_constant("float16", halves)
        # Only a CAST widens bfloat16, and XNNPACK would then rearrange weights on every call.
        is_weight = any(each.op in _MULTIPLIES_BY_WEIGHTS for each in readers)
        if "bfloat16" not in narrow_types or is_weight or (bits := as_bfloat16(array)) is None:
            return None
        type = Type(BFLOAT16, array.shape)
        stored = Node(opcodes.CONSTANT, "bfloat16", (), [type]).output
        tensors.set_fields(stored, data=Tensor.of(bits.ravel().view(np.uint8)))
        return stored

    for function in quantizable_functions(module) if has_bytes or has_halves else ():
        store_narrower(function, narrowed)


def as_bfloat16(array: Array) -> Array | None:
    """The upper 16 bits of each float32, if the lower ones are all zero."""
    bits = np.ascontiguousarray(array).view(np.uint32)
    return None if (bits & 0xFFFF).any() else (bits >> 16).astype("<u2")


def as_float16(array: Array) -> Array | None:
    with np.errstate(over="ignore"):
        halves = array.astype(np.float16)
    return halves if np.array_equal(halves, array) else None


def as_int8(array: Array) -> tuple[Array, Quantization] | None:
    """Integers and scales that give each element to within float32's rounding, if there are any."""
    if not np.isfinite(array).all():
        return None
    for axis in None, *dict.fromkeys((0, array.ndim - 1)):
        rows = [array] if axis is None else np.moveaxis(array, axis, 0)
        if array.size < len(rows) * 8:  # Each row's scale and zero point take 12 bytes.
            continue
        grids = list(takewhile(bool, map(_grid, rows)))
        if len(grids) < len(rows):
            continue
        scales, zero_points = zip(*filter(None, grids), strict=True)
        if len(rows) == 1:
            quantization = Quantization.per_tensor(scales[0], zero_points[0])
        else:
            quantization = Quantization(np.array(scales, np.float32), np.array(zero_points), axis)
        stored = quantization.quantize(array, np.int8)
        if np.allclose(quantization.dequantize(stored), array, rtol=_ROUNDING, atol=0):
            return stored, quantization
    return None


def _grid(row: Array) -> tuple[float, int] | None:
    """The scale and the zero point of an int8 encoding that has all of these values."""
    levels = np.union1d(row, 0).astype(float)
    if len(levels) == 1:
        return 1.0, 0
    for gap in range(1, _MAX_GAP + 1) if len(levels) <= _LEVELS else ():
        steps = np.round(levels * gap / np.diff(levels).min())
        if steps[-1] - steps[0] >= _LEVELS:
            return None
        scale = float(steps @ levels / (steps @ steps))
        if np.allclose(steps * scale, levels, rtol=_ROUNDING, atol=0):
            return scale, int(np.clip(0, -128 - steps[0], 127 - steps[-1]))
    return None
