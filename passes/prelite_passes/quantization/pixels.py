"""Inputs whose bytes are a picture's pixels, and the ops that normalize them inside the file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from prelite_passes.ir import Array, DType, Function, Type, Uses, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import BYTES, Encoding
from prelite_passes.targets.table import RuntimeTable


@dataclass(frozen=True)
class Normalization:
    """The model wants `(pixel - mean) / std`. Each is one number, or one for each channel."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    axis: int = -1
    """The axis of the channels, counted from the end."""

    @property
    def channels(self) -> int:
        return max(len(self.mean), len(self.std))

    @property
    def is_identity(self) -> bool:
        return not any(self.mean) and set(self.std) == {1}

    @property
    def range(self) -> tuple[float, float]:
        """The least and the largest value that a pixel gives."""
        black, white = (self.normalized(np.array(each)) for each in (0, 255))
        return float(black.min()), float(white.max())

    def normalized(self, pixels: Array) -> Array:
        return np.asarray((pixels - self.shaped(self.mean)) / self.shaped(self.std), np.float32)

    def pixels_of(self, values: Array) -> Array:
        """Return the bytes whose normalized values are nearest to these."""
        return BYTES.store(np.asarray(values * self.shaped(self.std) + self.shaped(self.mean)))

    def rounded(self, values: Array) -> Array:
        """Return the nearest values that normalized bytes can have."""
        return self.normalized(self.pixels_of(values))

    def shaped(self, numbers: tuple[float, ...]) -> Array:
        """These numbers in the shape that broadcasts along the channels."""
        return np.reshape(numbers, (-1, *[1] * (-1 - self.axis)) if len(numbers) > 1 else ())


def take_pixels(
    function: Function, inputs: Mapping[Value, Normalization], runtime: RuntimeTable
) -> None:
    """Make these arguments bytes, and normalize them inside the file.

    A quantized argument is normalized in integers, and a float one in floats.
    """
    body, uses, nodes = NewBody(function), Uses(function), function.body.nodes
    replacements: dict[Value, Value] = {}
    for port, normalization in inputs.items():
        wanted, readers = Encoding.of_value(port), uses.readers(port)
        if wanted == BYTES and normalization.is_identity:
            continue
        port.type = BYTES.type_for(port)
        if not wanted:
            replacements[port] = _in_floats(port, normalization, body, runtime)
            continue
        value = _in_integers(port, normalization, wanted.as_type("int8"), body)
        conversions = [n for n in readers if n.op in (opcodes.QUANTIZE, opcodes.DEQUANTIZE)]
        for node in conversions:
            node.inputs[0] = value
            if node.output.type == value.type:
                replacements[node.output] = value
        if len(conversions) < len(readers) or uses.is_returned(port):
            replacements[port] = body.converted(value, wanted)
    for node in nodes:
        node.inputs = [replacements.get(value, value) for value in node.inputs]
    body.nodes += [node for node in nodes if replacements.keys().isdisjoint(node.outputs)]
    body.finish([replacements.get(value, value) for value in function.body.results])


def _in_floats(
    port: Value, normalization: Normalization, body: NewBody, runtime: RuntimeTable
) -> Value:
    value = body.converted(port, None)
    if runtime.takes("tfl.cast", "uint8"):  # Then no tensor of the float file needs a scale.
        port.type = Type(DType.named("uint8"), port.type.shape)
        value.node.op = "tfl.cast"
        value.node.attrs.update(in_data_type=port.type.dtype, out_data_type=value.type.dtype)
    mean, std = (normalization.shaped(each) for each in (normalization.mean, normalization.std))
    if mean.any():
        value = _with_constant("tfl.add", value, -mean, None, body)
    return _with_constant("tfl.mul", value, 1 / std, None, body) if (std != 1).any() else value


def _in_integers(
    port: Value, normalization: Normalization, result: Encoding, body: NewBody
) -> Value:
    """Add the integer ops that normalize the port's bytes, and return their result.

    The product comes first, because with one `std` it only changes the scale, and is exact.
    """
    if normalization.is_identity:
        return body.converted(port, result)
    factor = 1 / normalization.shaped(normalization.std)
    scaled = Encoding.of_range("int8", *replace(normalization, mean=(0,)).range)
    value = body.converted(port, BYTES.as_type("int8"))
    if not any(normalization.mean):
        return _with_constant("tfl.mul", value, factor, result, body)
    value = _with_constant("tfl.mul", value, factor, scaled, body)
    offset = -normalization.shaped(normalization.mean) * factor
    return _with_constant("tfl.add", value, offset, result, body)


def _with_constant(
    op: str, value: Value, numbers: Array, result: Encoding | None, body: NewBody
) -> Value:
    """Add the op on a value and a constant, in integers if its result has an encoding."""
    name, numbers = f"normalization/{op.removeprefix(opcodes.PREFIX)}", np.asarray(numbers, "f")
    if result:
        own = Encoding.of_range("int8", float(numbers.min()), float(numbers.max()))
        constant = tensors.new_constant(f"{name}/y", own.store(numbers), own.quantization)
    else:
        constant = tensors.new_constant(f"{name}/y", numbers)
    type = result.type_for(value) if result else value.type
    operands = [value, body.add(constant)]
    made = tensors.new_operator(op, name, operands, type, fused_activation_function="NONE")
    tensors.set_fields(made, shape=tensors.fields_of(value).get("shape"))
    return body.add(made)
