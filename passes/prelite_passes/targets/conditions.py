"""Tests of a node that the runtimes' rows refer to."""

from prelite_passes.ir import Node
from prelite_passes.ir.tfl import lstm, tensors


def has_computed_bounds(node: Node) -> bool:
    return not all(map(tensors.is_constant, node.inputs[1:]))


def has_diagonal_weights(node: Node) -> bool:
    return bool(node.attrs.get("diagonal_recurrent_tensors"))


def is_hybrid(node: Node) -> bool:
    """Whether the node computes floats from quantized weights."""
    has_integers = any(value.type.quantization for value in node.inputs)
    return has_integers and any(map(tensors.is_float, tensors.outputs_of(node)))


def starts_from_other_than_zero(node: Node) -> bool:
    """Whether a fused LSTM's state is set to a constant that is not all zeros."""
    sources = (lstm.initial_constant(node.inputs[slot]) for slot in lstm.STATES)
    arrays = (tensors.real_array(source) for source in sources if source)
    return any(array is not None and array.any() for array in arrays)
