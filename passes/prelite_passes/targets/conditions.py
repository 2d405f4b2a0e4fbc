"""Tests of a node that the runtimes' rows refer to."""

from prelite_passes.ir import Node
from prelite_passes.ir.tfl import lstm, tensors
from prelite_passes.ir.types import INT32


def has_computed_bounds(node: Node) -> bool:
    return not all(map(tensors.is_constant, node.inputs[1:]))


def has_computed_sizes(node: Node) -> bool:
    """Whether the operand that sets the result's shape is computed."""
    return not tensors.is_constant(node.inputs[0 if node.op == "tfl.fill" else 1])


def has_diagonal_weights(node: Node) -> bool:
    return bool(node.attrs.get("diagonal_recurrent_tensors"))


def has_int16_weights(node: Node) -> bool:
    return any(str(value.type.dtype) == "int16" for value in node.inputs[1:])


def has_int32_bias(node: Node) -> bool:
    """Whether the node has a quantized int32 bias.

    The bias is the last operand, and unlike an output shape it has a scale.
    """
    bias = node.inputs[-1].type
    return bias.dtype == INT32 and bias.quantization is not None


def has_lstm_extensions(node: Node) -> bool:
    """Whether a fused LSTM has peepholes, a projection or layer normalization."""
    plain = {0, *lstm.KERNELS, *lstm.RECURRENT_KERNELS, *lstm.BIASES, *lstm.STATES}
    return any(tensors.operand(node, at) for at in range(len(node.inputs)) if at not in plain)


def has_operands_of_two_types(node: Node) -> bool:
    return len({value.type.dtype for value in node.inputs}) > 1


def has_variable_tensors(node: Node) -> bool:
    return any(map(tensors.is_variable, node.inputs))


def is_hybrid(node: Node) -> bool:
    """Whether the node computes floats from quantized weights."""
    has_integers = any(value.type.quantization for value in node.inputs)
    return has_integers and any(map(tensors.is_float, tensors.outputs_of(node)))


def starts_from_other_than_zero(node: Node) -> bool:
    """Whether a fused LSTM's state is set to a constant that is not all zeros."""
    sources = (lstm.initial_constant(node.inputs[slot]) for slot in lstm.STATES)
    arrays = (tensors.real_array(source) for source in sources if source)
    return any(array is not None and array.any() for array in arrays)
