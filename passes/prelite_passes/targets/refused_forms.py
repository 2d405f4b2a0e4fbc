"""Tests for the forms of ops that the GPU back end refuses. Its rows and their rules share them."""

import math

from prelite_passes.ir import Node, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import BOOL, INT32, INT64
from prelite_passes.ops.tfl import activation_of, data_operand

_MASKS_THAT_CHANGE_AXES = "ellipsis_mask", "new_axis_mask", "shrink_axis_mask", "offset"
_WIDE_TYPES = "complex64", "complex128", "float64", "string", "uint64"


def _shape(value: Value) -> tuple[int, ...]:
    return tensors.default_shape(value)


def _given(node: Node) -> list[Value]:
    return [value for value in node.inputs if not tensors.is_absent(value)]


def is_stored_as_float16(value: Value) -> bool:
    source = value.node.inputs[0] if value.node.op == opcodes.DEQUANTIZE else None
    return bool(source and tensors.is_constant(source) and str(source.type.dtype) == "float16")


def is_fixed(value: Value) -> bool:
    """Whether the back end sees a constant. It looks through the DEQUANTIZE of float16 alone."""
    return tensors.is_constant(value) or is_stored_as_float16(value)


def has_int64(node: Node) -> bool:
    return any(value.type.dtype == INT64 for value in (*node.inputs, *node.outputs))


def has_int16(node: Node) -> bool:
    return any(str(value.type.dtype) == "int16" for value in (*node.inputs, *node.outputs))


def has_wide_type(node: Node) -> bool:
    return any(str(value.type.dtype) in _WIDE_TYPES for value in (*node.inputs, *node.outputs))


def has_empty_tensor(node: Node) -> bool:
    """Whether an operand or a result is empty, even a list of axes or the shape of a scalar."""
    return any(0 in _shape(value) for value in (*node.inputs, *node.outputs))


def has_only_constants(node: Node) -> bool:
    return all(map(is_fixed, _given(node)))


def has_constant_data(node: Node) -> bool:
    data = data_operand(node.op, node.inputs)
    return data is not None and is_fixed(data)


def has_computed_bias(node: Node) -> bool:
    bias = tensors.operand(node, 3 if node.op == "tfl.transpose_conv" else 2)
    return bias is not None and not is_fixed(bias)


def has_computed_table(node: Node) -> bool:
    return not is_fixed(node.inputs[1])


def has_computed_axis(node: Node) -> bool:
    return not is_fixed(node.inputs[0])


def has_constant_start(node: Node) -> bool:
    return is_fixed(node.inputs[2])


def has_float16_constant(node: Node) -> bool:
    return any(map(is_stored_as_float16, node.inputs))


def has_one_operand_twice(node: Node) -> bool:
    computed = [value for value in node.inputs if not is_fixed(value)]
    return len(set(computed)) < len(computed)


def has_over_two_operands(node: Node) -> bool:
    return len(node.inputs) > 2


def broadcasts_computed_scalar(node: Node) -> bool:
    is_scalar = {not _shape(value) for value in node.inputs}
    return len(is_scalar) == 2 and not any(map(is_fixed, node.inputs))


def has_single_boolean_constant(node: Node) -> bool:
    constants = (v for v in node.inputs if v.type.dtype == BOOL and tensors.is_constant(v))
    return any(_shape(value) in ((), (1,)) for value in constants)


def broadcasts_branch(node: Node) -> bool:
    return any(_shape(value) not in ((), (1,), _shape(node.output)) for value in node.inputs[1:])


def broadcasts_batch(node: Node) -> bool:
    """Whether the operands' batches differ. A constant matrix on the right serves any batch."""
    left, right = (_shape(value) for value in node.inputs)
    if len(right) == 2 and is_fixed(node.inputs[1]):
        return False
    return (1, 1, *left)[-4:-2] != (1, 1, *right)[-4:-2]


def has_no_vector_of_indices(node: Node) -> bool:
    indices = node.inputs[1]
    return len(_shape(indices)) != 1 or indices.type.dtype != INT32


def has_batch_dims(node: Node) -> bool:
    return bool(node.attrs.get("batch_dims"))


def has_no_matrix_as_table(node: Node) -> bool:
    return len(_shape(node.inputs[1])) != 2


def has_one_scale_for_all_rows(node: Node) -> bool:
    scale = node.inputs[1].type.quantization
    return bool(scale and scale.is_per_tensor)


def has_uint8_weights(node: Node) -> bool:
    return str(node.inputs[1].type.dtype) == "uint8"


def has_rank_below_two(node: Node) -> bool:
    return len(_shape(node.inputs[0])) < 2


def has_rank_below_three(node: Node) -> bool:
    return len(_shape(node.inputs[0])) < 3


def is_symmetric(node: Node) -> bool:
    return bool(node.attrs.get("mode") == "SYMMETRIC")


def has_beta(node: Node) -> bool:
    return bool(node.attrs.get("beta") != 1)


def has_fused_activation(node: Node) -> bool:
    return activation_of(node) != "NONE"


def has_blocks_of_one(node: Node) -> bool:
    return bool(node.attrs.get("block_size") == 1)


def has_inner_axis(node: Node) -> bool:
    return bool(node.attrs.get("axis", 0) != -1)


def has_unusual_slopes(node: Node) -> bool:
    """Whether the GPU refuses these slopes of a PRELU.

    It takes a constant with a slope for each channel, or for each value of one picture.
    """
    data, slopes = (_shape(value) for value in node.inputs)
    is_per_channel = slopes[-1:] == data[-1:] == (math.prod(slopes),)
    is_per_value = len(slopes) > 2 and (1, *slopes)[-4:] == data
    return not (is_fixed(node.inputs[1]) and (is_per_channel or is_per_value))


def is_no_plain_range(node: Node) -> bool:
    """Whether a STRIDED_SLICE does more than step forward between bounds inside each axis."""
    sizes, bounds = _shape(node.inputs[0]), list(map(tensors.stored_array, node.inputs[1:]))
    if any(map(node.attrs.get, _MASKS_THAT_CHANGE_AXES)) or any(each is None for each in bounds):
        return True
    begin, end, steps = (each.tolist() for each in bounds if each is not None)
    return not len(sizes) == len(begin) == len(end) == len(steps) or any(
        step < 0 or max(abs(start), abs(stop)) > size
        for size, start, stop, step in zip(sizes, begin, end, steps, strict=True)
    )


def has_several_scales(node: Node) -> bool:
    scales = (value.type.quantization for value in (*node.inputs, *node.outputs))
    return any(scale and not scale.is_per_tensor for scale in scales)


def restores_unreadable_constant(node: Node) -> bool:
    """Whether the node dequantizes a constant whose shape the back end cannot read.

    The constant must have rank 4, or rank 2 or 3 and a first axis of size 1.
    """
    stored, shape = node.inputs[0], _shape(node.output)
    is_readable = len(shape) == 4 or (len(shape) > 1 and shape[0] == 1)
    return tensors.is_constant(stored) and bool(stored.type.quantization) and not is_readable


def has_no_scale(node: Node) -> bool:
    return not (node.inputs[0].type.quantization or is_stored_as_float16(node.output))
