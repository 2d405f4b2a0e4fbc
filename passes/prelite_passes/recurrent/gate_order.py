"""The order of the gates in a cuDNN op's parameters.

The op does not state the order: it takes the gates as the GPU's library does. Keras splits its own
weights into gates, and joins them again in the order of the build that it runs on. So the graph
shows the order.
"""

from prelite_passes.analysis.constants import source_of
from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Node, Value
from prelite_passes.recurrent.recurrence import NotRecurrentError

Order = tuple[int, ...]
"""The place of each of Keras's gates in the op's parameters. Each order is its own inverse."""

CUDA: dict[str, Order] = {
    "lstm": (0, 1, 2, 3),
    "gru": (1, 0, 2),
    "rnn_tanh": (0,),
    "rnn_relu": (0,),
}
_OTHERS: dict[str, Order] = {"lstm": (0, 1, 3, 2), "gru": (0, 1, 2)}
"""The order of ROCm for the LSTM, and of ROCm and Metal for the GRU."""
_LAYOUT_OPS = ("Reshape", "Transpose")


def gate_order(node: Node, mode: str, analysis: Analysis, *, is_packed: bool) -> Order:
    if mode not in _OTHERS or is_packed:  # Keras writes an op for each layer and direction.
        return CUDA[mode]
    parameters, gates = source_of(node.inputs[3], analysis.module).node, len(CUDA[mode])
    if parameters.op == "Const" and _is_from_keras(node, mode, analysis):
        raise NotRecurrentError(
            "its parameters were folded into one constant, which hides the order of the gates, and "
            "Keras orders them by the kind of GPU; export the model again, on a CPU if you can"
        )
    if parameters.op != "ConcatV2" or len(parameters.inputs) != 4 * gates + 1:
        return CUDA[mode]
    parts = [_gate(value, analysis) for value in parameters.inputs[: 2 * gates]]
    if any(part.node.op != "Split" or len(part.node.outputs) != gates for part in parts):
        return CUDA[mode]
    order, recurrent = (tuple(v.index for v in half) for half in (parts[:gates], parts[gates:]))
    if order != recurrent or order not in (CUDA[mode], _OTHERS[mode]):
        raise NotRecurrentError(
            f"its weights are joined in the order {order}, which Keras does not write for any GPU, "
            "so the order of its gates cannot be told"
        )
    return order


def _gate(value: Value, analysis: Analysis) -> Value:
    while (value := source_of(value, analysis.module)).node.op in _LAYOUT_OPS:
        value = value.node.inputs[0]
    return value


def _is_from_keras(node: Node, mode: str, analysis: Analysis) -> bool:
    """Whether the op shows signs that Keras 3 wrote it.

    Keras 3 gives a GRU a scalar for its cell state, and an LSTM zeros for its first biases.
    """
    if node.op != "CudnnRNNV3":
        return False
    if mode == "gru":
        return analysis[node.inputs[2]].dims == ()
    parameters, units = analysis[node.inputs[3]].array, (analysis[node.inputs[1]].shape or [0])[-1]
    return parameters is not None and not parameters[-8 * (units or 0) : -4 * (units or 0)].any()
