"""Turning a quantized TFLite file into a float one that computes what its integers stand for."""

import numpy as np

from prelite_passes.ir import Array, Function, Module, Node, Tensor, Type, Value
from prelite_passes.ir.clone import clone_module
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.tfl import named
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import BYTES, Encoding

_IGNORING_SCALES = named("bitcast cast custom")
"""These ops work on the stored integers, so they keep their types."""
HYBRID = {"tfl.conv_2d": (1, 2, 3), "tfl.fully_connected": (-1,)}
"""The ops that an int8 file may give float inputs, with the axes that then share one scale."""
_STEPS_IN_INT8, _LEAST_STEP = 255, 1e-30


def has_quantized_activations(module: Module) -> bool:
    results = (value for node in opcodes.all_operators(module) for value in node.outputs)
    return any(value.type.quantization for value in results)


def simulated(
    module: Module, dither: np.random.Generator | None = None, *, rounds_activations: bool = False
) -> Module:
    """A copy of the file in which every quantized tensor holds floats.

    With `dither`, each stored number moves at random by as much as its rounding may have moved it.
    With `rounds_activations`, each computed tensor is still rounded and clipped as its scale says.
    Among integer activations, the input of a hybrid op is rounded too.
    """
    copy, _ = clone_module(module)
    for function in copy.functions:
        if rounds_activations and has_quantized_activations(module):
            _round_hybrid_inputs(function)
        _Simulation(function, dither, rounds_activations).run()
    return copy


def _round_hybrid_inputs(function: Function) -> None:
    body = NewBody(function)
    for node in function.body.nodes:
        if (
            node.op in HYBRID
            and tensors.is_float(node.inputs[0])
            and node.inputs[1].type.quantization
        ):
            node.inputs[0] = _rounded_by_own_range(node.inputs[0], HYBRID[node.op], body)
        body.nodes.append(node)
    body.finish(function.body.results)


def _rounded_by_own_range(x: Value, axes: tuple[int, ...], body: NewBody) -> Value:
    shape = tensors.default_shape(x) or (1,)
    shared = {axis % len(shape) for axis in axes}
    sizes = enumerate(x.type.shape or shape)
    of_steps = Type(FLOAT32, tuple(1 if axis in shared else size for axis, size in sizes))

    def constant(values: object, dtype: str = "float32") -> Value:
        return body.add(tensors.new_constant("constant", np.array(values, dtype)))

    def op(name: str, *operands: Value, like: Value | None = None, **options: object) -> Value:
        type = like.type if like else of_steps
        return body.add(tensors.new_operator(f"tfl.{name}", name, operands, type, **options))

    low, high = (
        op(bound, op(reduction, x, constant(axes, "int32"), keep_dims=True), constant(0))
        for bound, reduction in (("minimum", "reduce_min"), ("maximum", "reduce_max"))
    )
    step = op("div", op("sub", high, low), constant(_STEPS_IN_INT8))
    step = op("maximum", step, constant(_LEAST_STEP))
    return op("mul", op("round", op("div", x, step, like=x), like=x), step, like=x)


class _Simulation:
    def __init__(
        self, function: Function, dither: np.random.Generator | None, rounds_activations: bool
    ) -> None:
        self._function = function
        self._dither = dither
        self._rounds_activations = rounds_activations
        self._body = NewBody(function)
        self._replacements: dict[Value, Value] = {}
        self._encodings: dict[Value, Encoding | None] = {}
        """For each value that now holds floats, the encoding that it had."""

    def run(self) -> None:
        for value in self._function.arguments:
            if Encoding.of_value(value) == BYTES:  # The calls may give it bytes.
                self._replacements[value] = self._body.converted(value, None)
            else:
                self._make_float(value)
        for node in self._function.body.nodes:
            if node.op in opcodes.CONSTANTS:
                self._convert_constant(node)
            elif node.op in _IGNORING_SCALES:
                self._keep_integers(node)
            else:
                self._convert_operator(node)
        self._body.finish(list(map(self._current, self._function.body.results)))

    def _current(self, value: Value) -> Value:
        return self._replacements.get(value, value)

    def _convert_constant(self, node: Node) -> None:
        self._body.nodes.append(node)
        value, stored = node.output, tensors.stored_array(node.output)
        if stored is not None and (quantization := value.type.quantization):
            self._encodings[value] = Encoding.of_value(value)
            steps = stored + self._offsets(stored) if self._dither else stored
            node.op, value.type = opcodes.CONSTANT, Type(FLOAT32, stored.shape)
            node.attrs = tensors.new_constant(node.name, quantization.dequantize(steps)).node.attrs
        elif stored is not None and stored.dtype == np.float16 and self._dither:
            # Only whole steps can be stored, so these move by -1, 0 or 1.
            steps = np.rint(3 * self._offsets(stored)) * np.nan_to_num(np.spacing(stored), posinf=0)
            node.attrs["value"] = Tensor.of(np.asarray(stored + steps, np.float16))

    def _offsets(self, stored: Array) -> Array:
        assert self._dither
        return np.asarray(self._dither.random(stored.shape, np.float32) - np.float32(0.5))

    def _keep_integers(self, node: Node) -> None:
        """Keep an op that works on stored integers, and convert its operands and results.

        A table rounds its index in every simulation, so each random draw makes it round another
        way.
        """
        node.inputs = [
            self._body.converted(self._shifted(self._current(value), encoding), encoding)
            if (encoding := self._encodings.get(value))
            else self._current(value)
            for value in node.inputs
        ]
        self._body.nodes.append(node)
        for value in node.outputs:
            if encoding := Encoding.of_value(value):
                self._replacements[value] = self._body.converted(value, None)
                self._encodings[value] = encoding
            elif node.op == "tfl.cast" and (quantization := value.type.quantization):
                # DEQUANTIZE does not take int32.
                value.type, node.attrs["out_data_type"] = Type(FLOAT32, value.type.shape), FLOAT32
                scale = self._body.add(
                    tensors.new_constant("scale", np.asarray(quantization.scales, np.float32))
                )
                real = tensors.new_operator("tfl.mul", "real", [value, scale], value.type)
                self._replacements[value] = self._body.add(real)

    def _convert_operator(self, node: Node) -> None:
        node.inputs = list(map(self._current, node.inputs))
        if node.op in (opcodes.QUANTIZE, opcodes.DEQUANTIZE) and tensors.is_float(node.inputs[0]):
            is_returned = node.output in self._function.body.results
            if (
                tensors.is_constant(node.inputs[0])
                and tensors.is_float(node.output)
                and not is_returned
            ):
                self._replacements[node.output] = node.inputs[0]
                return
            # A product with 1 leaves the result a tensor of its own, which loops and ports need.
            one = self._body.add(tensors.new_constant("one", np.array(1, np.float32)))
            node.op, node.inputs = "tfl.mul", [node.inputs[0], one]
            node.attrs["fused_activation_function"] = "NONE"
        node.attrs.pop("quantized_bias_type", None)
        self._body.nodes.append(node)
        for value in node.outputs:
            self._make_float(value)

    def _shifted(self, value: Value, encoding: Encoding) -> Value:
        """Return the value, moved at random by up to half a step if the simulation is dithered.

        This imitates the kernels that round down or up.
        """
        if not self._dither:
            return value
        shift = np.array(encoding.scale * self._dither.uniform(-0.5, 0.5), np.float32)
        operands = [value, self._body.add(tensors.new_constant("shift", shift))]
        options = {"fused_activation_function": "NONE"}
        return self._body.add(
            tensors.new_operator("tfl.add", "shifted", operands, value.type, **options)
        )

    def _make_float(self, value: Value) -> None:
        if not value.type.quantization:
            return
        self._encodings[value] = encoding = Encoding.of_value(value)
        value.type = Type(FLOAT32, value.type.shape)
        is_plain = value in tensors.outputs_of(value.node) and not tensors.is_variable(value)
        if self._rounds_activations and encoding and is_plain:
            rounded = self._body.converted(self._shifted(value, encoding), encoding)
            self._replacements[value] = self._body.converted(rounded, None)
