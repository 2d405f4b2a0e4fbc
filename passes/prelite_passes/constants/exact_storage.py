"""Storing constants in 4, 8 or 16 bits again, after the converter has folded them into float32.

By then it has transposed the weights, and merged scales and batch normalization into them, so they
are recognized by their values. They come back behind a DEQUANTIZE, which runs only once.
"""

from collections.abc import Collection, Sequence

import numpy as np

from prelite_passes.constants.grids import as_int8, as_integers
from prelite_passes.constants.tables import LEAST_ELEMENTS
from prelite_passes.ir import Array, Module, Node, Tensor, Type, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.tfl import named
from prelite_passes.quantization.blocks import INT4
from prelite_passes.quantization.conversions import BFLOAT16, store_narrower
from prelite_passes.quantization.kernels import WEIGHTED
from prelite_passes.quantization.quantizable import quantizable_functions

FLOATS_OF_16_BITS = frozenset({"float16", "bfloat16"})
_MULTIPLIES_BY_WEIGHTS = {*WEIGHTED, *named("batch_matmul conv_3d conv_3d_transpose")}
_GROUP_SIZES = 512, 256, 128, 64, 32
"""How many weights of 4 bits may share a scale, where a whole row does not."""


def store_exactly(module: Module, narrow_types: Collection[str]) -> None:
    """Narrow the constants of a `tfl` module that lose nothing in one of the source's types."""
    has_bytes = "int8" in narrow_types or "uint8" in narrow_types
    has_halves = not FLOATS_OF_16_BITS.isdisjoint(narrow_types)

    def narrowed(array: Array, readers: Sequence[Node]) -> Value | None:
        if array.size < LEAST_ELEMENTS:
            return None
        if "int4" in narrow_types and (restored := _from_4_bits(array)):
            return restored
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


def _from_4_bits(matrix: Array) -> Value | None:
    """Build ops that give the matrix from 4-bit integers, or return None if it does not fit them.

    The scales are for each row, or for each group of a row's weights.
    """
    if matrix.ndim != 2:
        return None
    count, depth = matrix.shape
    for size in depth, *(each for each in _GROUP_SIZES if each < depth):
        whole = depth - depth % size
        groups = matrix[:, :whole].reshape(-1, size)
        if not (found := as_integers(groups, 0, bits=4)):
            continue
        # The scales of blocks are float16 and have no zero points, so each group is a channel.
        stored = tensors.new_constant("int4", *found, INT4)
        result = _float_op(opcodes.DEQUANTIZE, [stored], groups.shape)
        if size < whole:
            sizes = tensors.new_constant("sizes", np.array([count, whole], np.int32))
            result = _float_op("tfl.reshape", [result, sizes], (count, whole))
        if whole == depth:
            return result
        rest = matrix[:, whole:]
        last = _from_4_bits(rest) or tensors.new_constant("float32", rest)
        return _float_op("tfl.concatenation", [result, last], matrix.shape, axis=1)
    return None


def _float_op(op: str, inputs: list[Value], shape: tuple[int, ...], **options: int) -> Value:
    return tensors.new_operator(op, "float32", inputs, Type(FLOAT32, shape), **options)


def as_bfloat16(array: Array) -> Array | None:
    """The upper 16 bits of each float32, if the lower ones are all zero."""
    bits = np.ascontiguousarray(array).view(np.uint32)
    return None if (bits & 0xFFFF).any() else (bits >> 16).astype("<u2")


def as_float16(array: Array) -> Array | None:
    with np.errstate(over="ignore"):
        halves = array.astype(np.float16)
    return halves if np.array_equal(halves, array) else None
