"""Making the ops of a calibrated TFLite file compute in integers."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Function, Module, Node, Uses, Value
from prelite_passes.ir.tfl import lstm, opcodes, tensors
from prelite_passes.pipeline import Context, option
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.quantization.kernels import KERNELS, Kernel, Scaling
from prelite_passes.quantization.quantizable import integer_ops
from prelite_passes.quantization.ranges import range_of
from prelite_passes.quantization.weighted import quantize_gates, quantize_weights_and_bias
from prelite_passes.targets import RUNTIMES, Runtime
from prelite_passes.tflite.base import TflitePass

_CELL_HEADROOM = 4.0
"""The calibrator sees a fused LSTM's cell only at the ends of a sequence, so it may grow larger."""
_LARGEST_CELL = 32.0
"""The fused LSTM's kernel takes no coarser scale for its cell than this range needs."""

_LoopEncodings = Mapping[int, Encoding]
"""The encoding of each value that a loop carries, by its position."""


@dataclass(frozen=True)
class QuantizeActivations(TflitePass):
    """Make each op of a float TFLite file compute in integers, by the ranges that the file holds.

    An op stays float if it has no integer kernel, or if one of its tensors has no `range`. The
    ports stay float too. `prelite convert` also finds the ranges, and checks the result.
    """

    name = "quantize-activations"

    type: Literal["int8", "int16"] = option("int8", "the type of the activations")
    runtime: Runtime = option("interpreter", "the runtime whose integer kernels may be used")

    def rewrite(self, module: Module, context: Context) -> None:
        operands = (value for node in opcodes.all_operators(module) for value in node.inputs)
        if not any("range" in tensors.fields_of(value) for value in operands):
            hint = "`prelite convert --quantize` finds them by running the file on samples"
            raise PreliteError("the file holds no ranges for its activations", hint=hint)
        chosen = integer_ops(module, self.type, RUNTIMES[self.runtime])
        quantize_activations(module, self.type, chosen)
        context.remarks.count("ops quantized", len(chosen))


def quantize_activations(module: Module, dtype: str, chosen: Collection[Node]) -> None:
    """`chosen` must be among the `integer_ops`. Every other op stays float, and so do the ports."""
    inputs: dict[str, _LoopEncodings] = {}
    results: dict[str, _LoopEncodings] = {}
    for loop in (node for node in opcodes.all_operators(module) if node in chosen):
        if loop.op == opcodes.WHILE:
            body, condition = loop.attrs["body"].name, loop.attrs["cond"].name
            found = _loop_encodings(loop, module.functions[body], dtype)
            inputs[body] = inputs[condition] = results[body] = found
    for function in module.functions:
        quantizer = _FunctionQuantizer(function, dtype, chosen, results)
        quantizer.run(inputs.get(function.name, {}), results.get(function.name, {}))


def _encoding_for(dtype: str, values: Iterable[Value]) -> Encoding:
    """The encoding that covers the ranges of all these values."""
    ends = [end for value in values for end in range_of(value) or (0, 0)]
    return Encoding.of_range(dtype, min(ends), max(ends))


def _loop_encodings(loop: Node, body: Function, dtype: str) -> _LoopEncodings:
    """A value keeps one encoding all the way round the loop, so that no step has to convert it."""
    carried = enumerate(zip(loop.inputs, body.arguments, body.body.results, strict=True))
    return {
        at: _encoding_for(dtype, values) for at, values in carried if tensors.is_float(values[0])
    }


class _FunctionQuantizer:
    """A quantized op's result changes its type in place. Each reader gets the form it needs."""

    def __init__(
        self,
        function: Function,
        dtype: str,
        chosen: Collection[Node],
        loops: Mapping[str, _LoopEncodings],
    ) -> None:
        """`loops` has the encodings of each quantized loop, by the name of its body."""
        self._function = function
        self._dtype = dtype
        self._loops = loops
        self._kernels = {n: KERNELS[n.op] for n in function.body.nodes if n in chosen}
        self._uses = Uses(function)
        self._body = NewBody(function)
        self._encodings: dict[Value, Encoding] = {}
        """For each value that was float and is now computed in integers."""
        self._required: dict[Value, Encoding] = {}
        """The encoding that a value's reader needs, so that its writer can produce just that."""
        self._forms: dict[tuple[Value, Encoding | None], Value] = {}
        self._suited: dict[Value, Encoding] = {}

    def run(self, inputs: _LoopEncodings, results: _LoopEncodings) -> None:
        function = self._function
        self._required = {function.body.results[at]: each for at, each in results.items()}
        for node in reversed(function.body.nodes):
            self._propagate_required_scales(node)
        for at, encoding in inputs.items():
            self._encode(function.arguments[at], encoding)
        for node in function.body.nodes:
            self._convert(node)
            self._body.nodes.append(node)
        returned = enumerate(function.body.results)
        self._body.finish([self._form(value, results.get(at)) for at, value in returned])

    def _propagate_required_scales(self, node: Node) -> None:
        scaling = self._kernels[node].scaling if node in self._kernels else None
        required: dict[Value, Encoding] = {}
        if scaling == Scaling.LSTM:
            self._required |= self._state_encodings(node)
        elif scaling == Scaling.LOOP:
            carried = self._loops[node.attrs["body"].name]
            required = {node.inputs[at]: encoding for at, encoding in carried.items()}
        elif node.op in ("tfl.maximum", "tfl.minimum"):
            return  # Their operands may range far beyond their result.
        elif scaling == Scaling.SAME_AS_OUTPUT or (scaling and node.op == "tfl.reshape"):
            required = dict.fromkeys(node.inputs, self._encoding_of(node.output))
        for value, encoding in required.items():
            if len(self._uses.readers(value)) == 1 and not self._uses.is_returned(value):
                self._required[value] = encoding

    def _convert(self, node: Node) -> None:
        kernel = self._kernels.get(node)
        writes_state = bool(node.inputs and node.outputs) and tensors.is_variable(node.output)
        if writes_state and node.output in self._required:  # This resets a fused LSTM's state.
            node.inputs[0] = self._form(node.inputs[0], self._required[node.output])
        elif kernel is None or writes_state:
            node.inputs = [self._form(value, None) for value in node.inputs]
        elif kernel.scaling == Scaling.WEIGHTED:
            self._convert_weighted(node, kernel)
        elif kernel.scaling == Scaling.LSTM:
            self._convert_lstm(node)
        elif kernel.scaling == Scaling.LOOP:
            for at, encoding in self._loops[node.attrs["body"].name].items():
                node.inputs[at] = self._form(node.inputs[at], encoding)
                self._encode(node.outputs[at], encoding)
        else:
            self._convert_unweighted(node, kernel)

    def _is_real(self, value: Value) -> bool:
        return tensors.is_float(value) or value in self._encodings

    def _encode(self, value: Value, encoding: Encoding) -> None:
        self._encodings[value] = encoding
        value.type = encoding.type_for(value)

    def _form(self, value: Value, encoding: Encoding | None) -> Value:
        """The value in this encoding, or for None as floats."""
        if not self._is_real(value) or self._encodings.get(value) == encoding:
            return value
        if (value, encoding) not in self._forms:
            if encoding and (array := tensors.float_array(value)) is not None:
                stored = encoding.store(array)
                form = tensors.new_constant(encoding.dtype, stored, encoding.quantization)
                self._forms[value, encoding] = self._body.add(form)
            else:
                self._forms[value, encoding] = self._body.converted(value, encoding)
        return self._forms[value, encoding]

    def _encoding_of(self, value: Value) -> Encoding:
        """The encoding that the value has, or that its reader needs, or that suits its range."""
        if known := self._encodings.get(value) or self._required.get(value):
            return known
        if value not in self._suited:
            low, high = range_of(value) or (0, 0)
            bound = self._saturation_bound(value)
            self._suited[value] = Encoding.of_range(self._dtype, max(low, -bound), min(high, bound))
        return self._suited[value]

    def _saturation_bound(self, value: Value) -> float:
        """The magnitude beyond which none of the value's readers can tell a difference."""
        if self._dtype != "int8" or self._uses.is_returned(value) or tensors.is_constant(value):
            return math.inf
        kernels = (self._kernels.get(reader) for reader in self._uses.readers(value))
        return max(((each and each.saturates_at) or math.inf for each in kernels), default=math.inf)

    def _convert_unweighted(self, node: Node, kernel: Kernel) -> None:
        shared = None
        if kernel.scaling == Scaling.SAME_AS_INPUT:
            shared = self._encoding_of(next(filter(self._is_real, node.inputs)))
        elif kernel.scaling == Scaling.SAME_AS_OUTPUT:
            shared = self._encoding_of(node.output)
        node.inputs = [
            self._form(value, shared or self._encoding_of(value)) if self._is_real(value) else value
            for value in node.inputs
        ]
        fixed = shared or kernel.fixed_result.get(self._dtype)
        for value in filter(self._is_real, node.outputs):
            self._encode(value, fixed or self._encoding_of(value))
        if node.op in ("tfl.add", "tfl.sub"):  # Otherwise int16 scales must be powers of two.
            node.attrs["pot_scale_int16"] = False

    def _convert_weighted(self, node: Node, kernel: Kernel) -> None:
        data = node.inputs[kernel.data_position]
        encoding = self._encoding_of(data)
        quantize_weights_and_bias(node, kernel, encoding, self._body)
        node.inputs[kernel.data_position] = self._form(data, encoding)
        self._encode(node.output, self._encoding_of(node.output))

    def _state_encodings(self, node: Node) -> dict[Value, Encoding]:
        """The hidden state, the output and the last intermediate all hold the same numbers."""
        hidden, cell = (node.inputs[slot] for slot in lstm.STATES)
        encoding = _encoding_for(self._dtype, [node.output, hidden])
        bound = min(_CELL_HEADROOM * max(1, *map(abs, range_of(cell) or (0, 0))), _LARGEST_CELL)
        cell_encoding = Encoding("int16", 2.0 ** (math.ceil(math.log2(bound)) - 15))
        return dict.fromkeys((node.output, hidden, node.outputs[-1]), encoding) | {
            cell: cell_encoding
        }

    def _convert_lstm(self, node: Node) -> None:
        encoding = self._encoding_of(node.inputs[0])
        for value, own in self._state_encodings(node).items():
            self._encode(value, own)
        quantize_gates(node, encoding, self._body)
        node.inputs[0] = self._form(node.inputs[0], encoding)
