"""Finding the ops of a float TFLite file that can compute in integers."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from prelite_passes.ir import Function, Module, Node, Value
from prelite_passes.ir.calls import references
from prelite_passes.ir.tfl import lstm, opcodes, tensors
from prelite_passes.ir.types import INT32
from prelite_passes.ops.tfl import data_operand
from prelite_passes.quantization.kernels import INTEGER_TYPE, KERNELS, TABLE, Kernel, Scaling
from prelite_passes.quantization.loop_conditions import condition_floats
from prelite_passes.quantization.ranges import KEEP_FLOAT, range_of
from prelite_passes.targets.conditions import has_int16_weights
from prelite_passes.targets.table import RuntimeTable

LSTM_INTERMEDIATES = 5
"""The calibrator and the integer kernel both need the fused LSTM to have this many."""


def quantizable_functions(module: Module) -> list[Function]:
    """Return all functions but the bodies of composites, which a delegate may replace whole."""
    composites = (node for node in opcodes.all_operators(module) if node.op == opcodes.COMPOSITE)
    bodies = [each for node in composites for each in opcodes.subgraphs_of(module, node)]
    for body in bodies:  # The loops and branches in a body belong to it.
        inner = dict.fromkeys(module.functions[name] for _, name in references(body))
        bodies += [each for each in inner if each not in bodies]
    return [function for function in module.functions if function not in bodies]


def has_kernel(op: str, dtype: str, runtime: RuntimeTable) -> bool:
    """Whether the quantizer knows an integer form of the op that the runtime takes."""
    if (kernel := KERNELS.get(op)) is None:
        return False
    if kernel.scaling in (Scaling.COMPARISON, Scaling.CAST):
        return runtime.takes(op, INT32)
    if kernel.scaling == Scaling.LSTM and dtype != "int8":
        return False  # The quantizer writes only the fused LSTM's form for 8 bits.
    ops = [op]
    if op in (opcodes.WHILE, "tfl.dynamic_update_slice"):
        ops.append("tfl.gather")  # A loop reads its steps with it, or else carries floats.
    condition = has_int16_weights if op == "tfl.prelu" and dtype == "int16" else None
    return all(runtime.takes(each, f"quantized {dtype}", condition) for each in ops)


def integer_ops(module: Module, dtype: str, runtime: RuntimeTable) -> set[Node]:
    """The ops on floats that have an integer kernel, and whose tensors calibration has seen."""
    callers = Counter(name for function in module.functions for _, name in references(function))
    found, in_conditions = set(), condition_floats(module).nodes
    for node in (n for each in quantizable_functions(module) for n in opcodes.operators(each)):
        if KEEP_FLOAT in node.attrs or node in in_conditions:
            continue
        # Two loops that share a function would need the same scales.
        is_shared = any(callers[each.name] > 1 for each in opcodes.subgraphs_of(module, node))
        if TABLE in node.attrs or (not is_shared and _suits_its_kernel(node, dtype, runtime)):
            found.add(node)
    return found


def _suits_its_kernel(node: Node, dtype: str, runtime: RuntimeTable) -> bool:
    if not has_kernel(node.op, node.attrs.get(INTEGER_TYPE, dtype), runtime):
        return False
    kernel = KERNELS[node.op]
    is_wanted = INTEGER_TYPE in node.attrs or dtype not in kernel.prefers_float
    return is_wanted and _is_ready(node, kernel)


def _is_ready(node: Node, kernel: Kernel) -> bool:
    floats = [each for each in (*node.inputs, *tensors.outputs_of(node)) if tensors.is_float(each)]
    if kernel.scaling == Scaling.LOOP:
        return bool(floats) and _are_finite(filter(None, map(range_of, floats)))
    if kernel.scaling == Scaling.CAST:
        is_from_integers = np.dtype(tensors.numpy_type(node.inputs[0])).kind in "biu"
        return is_from_integers and bool(floats) and _have_ranges(floats)
    data = data_operand(node.op, node.inputs)
    if not (data and tensors.is_float(data)) or any(map(_is_unreadable, floats)):
        return False
    if kernel.scaling == Scaling.LSTM:
        return _is_plain_lstm(node) and _are_finite(filter(None, map(range_of, floats)))
    if kernel.scaling == Scaling.WEIGHTED and not has_constant_weights(node, kernel):
        return False
    return _have_ranges(floats)


def _have_ranges(values: Iterable[Value]) -> bool:
    return _are_finite(range_of(value) or (math.nan,) for value in values)


def _are_finite(ranges: Iterable[Iterable[float]]) -> bool:
    return all(math.isfinite(end) for ends in ranges for end in ends)


def _is_unreadable(value: Value) -> bool:
    """Whether the value is a constant whose elements are not available, such as sparse weights."""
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
    """Whether the LSTM has four gates, and no peepholes, projection or layer normalization."""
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
    """Whether nothing computes the state, except for the reset that a repair has added.

    Only then can the quantizer give the state its type.
    """
    return state.node.op == opcodes.UNWRITTEN or lstm.is_reset(state)
