"""Finding the ops of a float TFLite file that can compute in integers."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from prelite_passes.ir import Function, Module, Node, Value
from prelite_passes.ir.calls import references
from prelite_passes.ir.tfl import lstm, opcodes, tensors
from prelite_passes.ops.tfl import data_operand
from prelite_passes.quantization.kernels import KERNELS, Kernel, Scaling
from prelite_passes.quantization.ranges import KEEP_FLOAT, range_of
from prelite_passes.targets.table import RuntimeTable

LSTM_INTERMEDIATES = 5
"""The calibrator and the integer kernel both need the fused LSTM to have this many."""


def quantizable_functions(module: Module) -> list[Function]:
    """All but the bodies of composites, which a delegate may replace as a whole."""
    composites = (node for node in opcodes.all_operators(module) if node.op == opcodes.COMPOSITE)
    bodies = {each for node in composites for each in opcodes.subgraphs_of(module, node)}
    return [function for function in module.functions if function not in bodies]


def integer_ops(module: Module, dtype: str, runtime: RuntimeTable) -> set[Node]:
    """The ops on floats that have an integer kernel, and whose tensors calibration has seen."""
    type = f"quantized {dtype}"
    lacking = {op for op in KERNELS if not runtime.takes(op, type)}
    if "tfl.gather" in lacking:  # A loop reads its steps with it, so loops carry floats instead.
        lacking |= {opcodes.WHILE, "tfl.dynamic_update_slice"}
    callers = Counter(name for function in module.functions for _, name in references(function))
    found = set()
    for node in (n for each in quantizable_functions(module) for n in opcodes.operators(each)):
        kernel = KERNELS.get(node.op)
        if not kernel or node.op in lacking or KEEP_FLOAT in node.attrs:
            continue
        # Two loops that share a function would need the same scales.
        is_shared = any(callers[each.name] > 1 for each in opcodes.subgraphs_of(module, node))
        if (kernel.has_int16 or dtype == "int8") and not is_shared and _is_ready(node, kernel):
            found.add(node)
    return found


def _is_ready(node: Node, kernel: Kernel) -> bool:
    floats = [each for each in (*node.inputs, *tensors.outputs_of(node)) if tensors.is_float(each)]
    if kernel.scaling == Scaling.LOOP:
        return bool(floats) and _are_finite(filter(None, map(range_of, floats)))
    data = data_operand(node.op, node.inputs)
    if not (data and tensors.is_float(data)) or any(map(_is_unreadable, floats)):
        return False
    if kernel.scaling == Scaling.LSTM:
        return _is_plain_lstm(node) and _are_finite(filter(None, map(range_of, floats)))
    if kernel.scaling == Scaling.WEIGHTED and not has_constant_weights(node, kernel):
        return False
    return _are_finite(range_of(value) or (math.nan,) for value in floats)


def _are_finite(ranges: Iterable[Iterable[float]]) -> bool:
    return all(math.isfinite(end) for ends in ranges for end in ends)


def _is_unreadable(value: Value) -> bool:
    """Sparse weights are constants whose elements are not at hand."""
    return tensors.is_constant(value) and tensors.stored_array(value) is None


def has_constant_weights(node: Node, kernel: Kernel) -> bool:
    """Whether the weights and the bias, if there is one, are float constants that fit the op."""
    weights, bias = tensors.float_array(node.inputs[1]), tensors.operand(node, kernel.bias_position)
    if weights is None or weights.ndim != kernel.weight_rank or not weights.size:
        return False
    stored = tensors.float_array(bias)
    return bias is None or (
        stored is not None and stored.size == weights.shape[kernel.channel_axis]
    )


def _is_plain_lstm(node: Node) -> bool:
    """Whether it has four gates, and no peepholes, projection or layer normalization."""
    gates = {*lstm.KERNELS, *lstm.RECURRENT_KERNELS, *lstm.BIASES}
    given = {at for at, value in enumerate(node.inputs) if not tensors.is_absent(value)}
    arrays = [tensors.float_array(node.inputs[at]) for at in gates]
    return (
        given == {0, *gates, *lstm.STATES}
        and all(array is not None and np.size(array) for array in arrays)
        and node.attrs.get(tensors.INTERMEDIATES) == LSTM_INTERMEDIATES
        and all(_is_own_state(node.inputs[slot]) for slot in lstm.STATES)
        and node.inputs[lstm.HIDDEN] is not node.inputs[lstm.CELL]
        and node.attrs.get("fused_activation_function") == "TANH"
    )


def _is_own_state(state: Value) -> bool:
    """The quantizer can give a state its type only if nothing computes it but a repair's reset."""
    return state.node.op == opcodes.UNWRITTEN or lstm.is_reset(state)
