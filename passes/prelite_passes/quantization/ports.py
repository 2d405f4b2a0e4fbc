"""Giving a quantized TFLite file inputs and outputs that are integers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Function, Module, Type, Uses, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import EntryPoint, entry_points
from prelite_passes.ir.types import FLOAT32, shapes_compatible
from prelite_passes.pipeline import Context, option
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.quantization.ranges import KEEP_FLOAT, range_of
from prelite_passes.tflite.base import TflitePass

_IS_STATE = "tfl.is_state"
"""An argument's attribute: whether the output of its name is fed back to it, if that is known."""


@dataclass(frozen=True)
class QuantizePorts(TflitePass):
    """Make the float inputs and outputs of a quantized TFLite file integers.

    A port takes the scale of the tensor behind its QUANTIZE or DEQUANTIZE, or else one for its
    `range`. An output with an input's name and shape is a stream's state, and shares that input's
    scale. Ports of another integer type are converted too.
    """

    name = "quantize-ports"

    type: Literal["int8", "uint8", "int16"] = option("int8", "the type of the ports")

    def rewrite(self, module: Module, context: Context) -> None:
        quantize_ports(module, self.type)


def set_states(module: Module, states: Mapping[str, Collection[str]]) -> None:
    """Say which inputs of each signature are states. The others share no output's scale."""
    for signature, entry in entry_points(module).items():
        for name, value in entry.inputs.items():
            value.node.attrs[_IS_STATE] = name in states.get(signature, ())


def quantize_ports(module: Module, dtype: str) -> None:
    """Give the float ports this integer type, except for inputs that are marked `KEEP_FLOAT`."""
    for entry in {each.function: each for each in reversed(entry_points(module).values())}.values():
        _make_float(entry.function, dtype)
        _retype(entry, _port_encodings(entry, dtype))


def _make_float(function: Function, dtype: str) -> None:
    """Put floats in front of the ports that are quantized in another type than this one."""

    def other_encoding(value: Value) -> Encoding | None:
        return found if (found := Encoding.of_value(value)) and found.dtype != dtype else None

    body, inner = NewBody(function), dict[Value, Value]()
    for value in function.arguments:
        if encoding := other_encoding(value):
            value.type = Type(FLOAT32, value.type.shape)
            inner[value] = body.converted(value, encoding)
    for node in function.body.nodes:
        node.inputs = [inner.get(value, value) for value in node.inputs]
        body.nodes.append(node)
    results = [inner.get(value, value) for value in function.body.results]
    floats = {v: body.converted(v, None) for v in dict.fromkeys(results) if other_encoding(v)}
    body.finish([floats.get(value, value) for value in results])


def _sharing_a_scale(entry: EntryPoint) -> list[tuple[str, list[Value]]]:
    """Return the float ports with their names, with a state's input and output in one group."""
    outputs, groups = entry.outputs, []
    for name, value in entry.inputs.items():
        is_alike = name in outputs and shapes_compatible(value.type.shape, outputs[name].type.shape)
        is_state = name in outputs and value.node.attrs.get(_IS_STATE, is_alike)
        groups.append((name, [value, outputs.pop(name)] if is_state else [value]))
    groups += [(name, [value]) for name, value in outputs.items()]
    spared = {value for value in entry.function.arguments if KEEP_FLOAT in value.node.attrs}
    return [
        (name, floats)
        for name, values in groups
        if spared.isdisjoint(values) and (floats := list(filter(tensors.is_float, values)))
    ]


def _port_encodings(entry: EntryPoint, dtype: str) -> dict[Value, Encoding]:
    inner: dict[Value, Encoding | None] = {}
    for node in opcodes.operators(entry.function):
        if node.op == opcodes.QUANTIZE:
            inner.setdefault(node.inputs[0], Encoding.of_value(node.output))
        elif node.op == opcodes.DEQUANTIZE:
            inner[node.output] = Encoding.of_value(node.inputs[0])
    uses = Uses(entry.function)
    for value in entry.inputs.values():
        # A trained rounding may clip what the input's other readers need.
        readers = (each for each in uses.readers(value) if each.op != "tfl.shape")
        if len({Encoding.of_value(each.outputs[0]) for each in readers if each.outputs}) > 1:
            inner.pop(value, None)
    encodings: dict[Value, Encoding] = {}
    for name, values in _sharing_a_scale(entry):
        ends = [end for value in values for end in range_of(value) or ()]
        if (behind := inner.get(values[0])) and not (ends and len(values) > 1):
            found = behind.as_type(dtype)
        elif ends:
            found = Encoding.of_range(dtype, min(ends), max(ends))
        else:
            message = f"the model has no trained range for its port '{name}'"
            raise PreliteError(message, hint="leave the ports float")
        encodings |= dict.fromkeys(values, found)
    return encodings


def _retype(entry: EntryPoint, encodings: dict[Value, Encoding]) -> None:
    """Give the ports their encodings, and drop each QUANTIZE or DEQUANTIZE that is now needless."""
    function = entry.function
    body, uses = NewBody(function), Uses(function)
    inputs = [value for value in function.arguments if value in encodings]
    restored: dict[Value, Value] = {}
    for value in inputs:
        value.type = encodings[value].type_for(value)
        if any(reader.op != opcodes.QUANTIZE for reader in uses.readers(value)):
            restored[value] = body.converted(value, None)
    same: dict[Value, Value] = {}
    for node in function.body.nodes:
        is_needless = node.op == opcodes.QUANTIZE and node.inputs[0] in inputs
        if is_needless and Encoding.of_value(node.output) == encodings[node.inputs[0]]:
            same[node.output] = node.inputs[0]
            continue
        floats = {} if node.op == opcodes.QUANTIZE else restored
        node.inputs = [same.get(value) or floats.get(value, value) for value in node.inputs]
        body.nodes.append(node)
    ports = {value: value for value in inputs}
    for value in function.body.results:
        if value in encodings and value not in ports:
            ports[value] = _output_port(value, encodings[value], body, {*ports.values()})
    unread = {v.node for v in ports if v.node.op == opcodes.DEQUANTIZE and not uses.readers(v)}
    kept = {port.node.inputs[0].node for port in ports.values() if port.node.op == opcodes.QUANTIZE}
    dropped = unread - kept
    body.nodes = [node for node in body.nodes if node not in dropped]
    body.finish([ports.get(value) or same.get(value, value) for value in function.body.results])


def _output_port(value: Value, encoding: Encoding, body: NewBody, taken: set[Value]) -> Value:
    source = value.node.inputs[0] if value.node.op == opcodes.DEQUANTIZE else value
    if not (found := Encoding.of_value(source)):
        return body.converted(value, encoding)
    return source if found == encoding and source not in taken else body.converted(source, encoding)
