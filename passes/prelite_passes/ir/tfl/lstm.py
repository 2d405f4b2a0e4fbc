"""The operands of the fused LSTM."""

from prelite_passes.ir.graph import Value
from prelite_passes.ir.tfl import tensors

# The weights and the biases come as one tensor for each gate, in Keras's order.
KERNELS, RECURRENT_KERNELS, BIASES = range(1, 5), range(5, 9), range(12, 16)
STATES = HIDDEN, CELL = 18, 19


def is_reset(state: Value) -> bool:
    """Whether a SLICE writes this variable tensor on every call, as it does in a repaired file."""
    return state.node.op == "tfl.slice" and tensors.is_variable(state)


def initial_constant(state: Value) -> Value | None:
    """The constant that every call starts from, in a repaired file."""
    is_constant = is_reset(state) and tensors.is_constant(state.node.inputs[0])
    return state.node.inputs[0] if is_constant else None
