"""Taking trained ranges from the places where a float file rounds.

A rounding is a QUANTIZE with a DEQUANTIZE behind it. It stays in the file, so a layer that computes
in floats still gets what the source gave it. The tensors around it get its range, so that layers in
integers write and read just its levels.
"""

from collections.abc import Collection, Mapping

import numpy as np

from prelite_passes.analysis.inference import analyze
from prelite_passes.ir import Array, Function, Module, Node, Quantization, Type, Uses, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.tfl import ACTIVATIONS, COPYING, named
from prelite_passes.pipeline import Context
from prelite_passes.quantization.conversions import NewBody, store_narrower
from prelite_passes.quantization.encoding import (
    Encoding,
    step_of,
    stored_weights,
    trained_scales,
)
from prelite_passes.quantization.kernels import KERNELS, WEIGHTED, Scaling
from prelite_passes.quantization.quantizable import has_constant_weights, quantizable_functions
from prelite_passes.quantization.ranges import (
    KEEP_FLOAT,
    range_of,
    set_range,
    set_trained_range,
    trained_range,
)
from prelite_passes.tflite.summary import is_rounding

_COMMUTE_WITH_ROUNDING = COPYING | set(ACTIVATIONS.values())
_STAY_IN_RANGE = _COMMUTE_WITH_ROUNDING | named(
    "average_pool_2d mean resize_bilinear resize_nearest_neighbor"
)
_SLICES = named("slice strided_slice")
_WITHOUT_ARITHMETIC = named("assign_variable dequantize if quantize read_variable shape while")


def only_rounds(module: Module) -> bool:
    """Whether the file has roundings, and no op that computes on quantized tensors."""
    nodes = list(opcodes.all_operators(module))
    read = (value for node in nodes if node.op != opcodes.DEQUANTIZE for value in node.inputs)
    return any(map(is_rounding, nodes)) and not any(value.type.quantization for value in read)


def round_in_int8(module: Module) -> None:
    """Make each rounding to uint8 use int8.

    The converter writes uint8, which not every runtime takes.
    """
    for node in filter(is_rounding, opcodes.all_operators(module)):
        found = Encoding.of_value(rounded := node.inputs[0])
        if found and found.dtype == "uint8":
            rounded.type = found.as_type("int8").type_for(rounded)


def fold_rounded_weights(module: Module, context: Context) -> None:
    """Make float constants of rounded weights, also behind ops that only move their elements."""
    for function in quantizable_functions(module):
        folded = set[Value]()
        for node in function.body.nodes:
            if node.op == opcodes.DEQUANTIZE and (array := _rounded_constant(node)) is not None:
                folded.add(_make_constant(node, array))
        analysis = analyze(module, context)
        for node in function.body.nodes:
            is_move = node.op in COPYING and len(node.outputs) == 1 and node.inputs[0] in folded
            array = analysis[node.output].array if is_move else None
            if array is not None and array.shape and array.size <= _size(node.inputs[0]):
                folded.add(_make_constant(node, array))
        _drop_unread_conversions(function)


def _size(constant: Value) -> int:
    return int(np.prod(tensors.default_shape(constant)))


def _rounded_constant(node: Node) -> Array | None:
    if not is_rounding(node):
        return tensors.real_array(node.output)
    type, floats = node.inputs[0].type, tensors.float_array(node.inputs[0].node.inputs[0])
    if floats is None or not type.quantization:
        return None
    stored = type.quantization.quantize(floats, tensors.numpy_type(node.inputs[0]))
    return type.quantization.dequantize(stored)


def _make_constant(node: Node, array: Array) -> Value:
    node.op, node.inputs = opcodes.CONSTANT, []
    node.attrs = tensors.new_constant(node.name, array).node.attrs
    node.output.type = Type(FLOAT32, array.shape)
    return node.output


def _drop_unread_conversions(function: Function) -> None:
    uses, body = Uses(function), function.body
    body.nodes = [n for n in body.nodes if n.op != opcodes.QUANTIZE or uses.is_used(n.output)]
    tensors.set_results(function, body.results)
    tensors.drop_unused_tensors(function)


def adopt_trained_ranges(module: Module, dtype: str) -> None:
    """Set the ranges that training gives, for activations of this type, and those that follow."""
    states = {
        value: entry.outputs[name]
        for entry in entry_points(module).values()
        for name, value in entry.inputs.items()
        if name in entry.outputs
    }
    for function in quantizable_functions(module):
        _adopt_roundings(function, dtype)
        _mark_constants(function, dtype)
        _propagate_backward(function)
        _propagate_forward(function, dtype, states)


def _adopt_roundings(function: Function, dtype: str) -> None:
    """Rewrite each rounding in `dtype`, if that type can hold the rounding's levels.

    If the type has more levels, or too few, the value is clipped to the trained range.
    """
    body, uses, new = NewBody(function), Uses(function), dict[Value, Value]()
    for node in function.body.nodes:
        node.inputs = [new.get(value, value) for value in node.inputs]
        found = node.inputs[0].type.quantization if is_rounding(node) else None
        if not (found and found.is_per_tensor):
            body.nodes.append(node)
            continue
        own = Encoding(str(node.inputs[0].type.dtype), float(found.scales), int(found.zero_points))
        low, high = _used_range(node.output, own, uses)
        value, encoding = node.inputs[0].node.inputs[0], _same_levels(own, dtype, low, high)
        ends = low, high
        if encoding:
            rounded = body.converted(value, encoding)
            value = body.converted(rounded, None)
            rounded.node.name, value.node.name = node.inputs[0].node.name, node.name
            bottom, top = encoding.range
            ends = (-top if dtype == "int16" else bottom), top
            set_trained_range(value, *ends)
        if not encoding or np.ptp(encoding.range) > np.ptp(own.range) + own.scale / 2:
            value = _bounded("tfl.maximum", value, low, node.name, body)
            if high == own.range[1]:  # Otherwise the file has this op already.
                value = _bounded("tfl.minimum", value, high, node.name, body)
            set_trained_range(value, *ends)
        new[node.output] = value
    body.finish([new.get(value, value) for value in function.body.results])
    _drop_unread_conversions(function)


def _used_range(value: Value, own: Encoding, uses: Uses) -> tuple[float, float]:
    """Return the part of a rounding's range that is really used.

    A rounding of fewer bits than its type has is followed by an op that cuts off the rest.
    """
    (low, high), readers = own.range, uses.readers(value)
    if len(readers) == 1 and readers[0].op == "tfl.minimum" and not uses.is_returned(value):
        bound = tensors.float_array(readers[0].inputs[1])
        high = high if bound is None else min(high, float(bound.max(initial=0)))
    return low, high


def _same_levels(own: Encoding, dtype: str, low: float, high: float) -> Encoding | None:
    """An encoding in `dtype` that has all the levels of `own` in this range, if there is one."""
    if dtype == "int8":
        return own.as_type(dtype) if np.iinfo(own.dtype).bits == 8 else None
    fits = round(max(-low, high) / own.scale) <= -np.iinfo(dtype).min
    return Encoding(dtype, own.scale) if fits else None


def _bounded(op: str, value: Value, end: float, name: str, body: NewBody) -> Value:
    bound = body.add(tensors.new_constant(name, np.array(end, np.float32)))
    result = body.add(tensors.new_operator(op, name, [value, bound], value.type))
    tensors.set_fields(result, shape=tensors.fields_of(value).get("shape"))
    return result


def _mark_constants(function: Function, dtype: str) -> None:
    """Give trained ranges to the weights and the other constants that training has rounded.

    The range of weights only marks them. That of any other constant reproduces its levels.
    """
    for node in opcodes.operators(function):
        if node.op in WEIGHTED:
            if _trained_weight_scales(node) is not None:
                set_trained_range(node.inputs[1], *range_of(node.inputs[1]) or ())
            continue
        for value in node.inputs if dtype == "int8" else ():
            array = tensors.float_array(value)
            if array is not None and (step := step_of(array)):
                low, high = float(array.min(initial=0)), float(array.max(initial=0))
                if round((high - low) / step) <= 255:
                    set_trained_range(value, low, low + 255 * step)


def _trained_weight_scales(node: Node) -> Array | None:
    kernel = WEIGHTED.get(node.op)
    if not (kernel and has_constant_weights(node, kernel)):
        return None
    return trained_scales(np.asarray(tensors.float_array(node.inputs[1])), kernel.channel_axis)


def _propagate_backward(function: Function) -> None:
    """Give a value that is only ever rounded the rounding's range, so that it is rounded once."""
    uses, wanted = Uses(function), dict[Node, tuple[float, float] | None]()
    arguments = (value.node for value in function.arguments)
    for node in reversed([*arguments, *function.body.nodes]):
        # A fused LSTM feeds its result back, unrounded.
        is_free = node.op != opcodes.FUSED_LSTM and node.op not in opcodes.CONSTANTS
        for value in filter(tensors.is_float, node.outputs if is_free else ()):
            found = {wanted.get(each) for each in uses.readers(value) if each.op != "tfl.shape"}
            is_decided = trained_range(value) or uses.is_returned(value)
            if not is_decided and len(found) == 1 and (ends := found.pop()):
                set_trained_range(value, *ends)
        if is_rounding(node):
            wanted[node.inputs[0].node] = trained_range(node.output)
        elif node.op in _COMMUTE_WITH_ROUNDING and len(node.outputs) == 1:
            wanted[node] = trained_range(node.output)


def _propagate_forward(function: Function, dtype: str, states: Mapping[Value, Value]) -> None:
    """Derive the ranges of each op's results from those of its operands.

    Levels that an op passes on count as trained. Calibration replaces the other ranges set here.
    `states` maps each input that is a stream's state to the output that is fed back to it.
    """
    for node in opcodes.operators(function):
        kernel = KERNELS.get(node.op)
        fixed = kernel.fixed_result.get(dtype) if kernel else None
        operands = list(filter(tensors.is_float, node.inputs))
        if node.op == "tfl.concatenation" and operands and operands[0] in states:
            _mark_history(node, states[operands[0]])
        if node.op in ("tfl.maximum", "tfl.minimum"):
            operands = [each for each in operands if not _is_bound_within(each, operands)]
        ranges, trained = list(map(range_of, operands)), set(map(trained_range, operands))
        keeps_levels = node.op in _COMMUTE_WITH_ROUNDING or (
            kernel and kernel.scaling == Scaling.SAME_AS_INPUT
        )
        for value in filter(tensors.is_float, tensors.outputs_of(node)):
            if trained_range(value):
                continue
            if keeps_levels and len(trained) == 1 and (ends := trained_range(operands[0])):
                set_trained_range(value, *ends)
            elif fixed:
                set_range(value, *fixed.range)
            elif node.op in _STAY_IN_RANGE and ranges and all(ranges):
                every = [end for each in ranges for end in each or ()]
                set_range(value, min(every), max(every))


def _mark_history(concatenation: Node, fed_back: Value) -> None:
    """Give a state that holds only earlier steps of a trained tensor that tensor's range."""
    while fed_back.node.op in _SLICES:
        fed_back = fed_back.node.inputs[0]
    state, *steps = concatenation.inputs
    if fed_back.node is concatenation and len(steps) == 1 and (ends := trained_range(steps[0])):
        set_trained_range(state, *ends)


def _is_bound_within(value: Value, operands: list[Value]) -> bool:
    """Whether the value is a constant inside the trained range of a computed operand."""
    if (array := tensors.float_array(value)) is None:
        return False
    ranges = (trained_range(each) for each in operands if not tensors.is_constant(each))
    return any(((low <= array) & (array <= high)).all() for low, high in filter(None, ranges))


def ops_without_ranges(module: Module) -> list[Node]:
    """The ops that compute on a float whose range only calibration can find."""
    return [
        node
        for function in quantizable_functions(module)
        for node in opcodes.operators(function)
        if node.op not in _WITHOUT_ARITHMETIC
        and not all(map(range_of, filter(tensors.is_float, (*node.inputs, *node.outputs))))
    ]


def keep_loops_float(module: Module) -> None:
    """Mark every loop to stay float.

    Without calibration, the ranges of what it carries are unknown.
    """
    for node in opcodes.all_operators(module):
        if node.op == opcodes.WHILE:
            node.attrs[KEEP_FLOAT] = True


def store_trained_weights(module: Module, float_ops: Collection[Node]) -> None:
    """Store as int8 the trained weights of these ops, which go on computing in floats."""

    def narrowed(array: Array, readers: Collection[Node]) -> Value | None:
        first = next(iter(readers))
        scales = _trained_weight_scales(first) if all(n in float_ops for n in readers) else None
        if scales is None or array.ndim != scales.ndim:
            return None
        quantization = Quantization.symmetric(scales, WEIGHTED[first.op].channel_axis)
        return tensors.new_constant("int8", stored_weights(array, scales), quantization)

    for function in quantizable_functions(module):
        store_narrower(function, narrowed)
