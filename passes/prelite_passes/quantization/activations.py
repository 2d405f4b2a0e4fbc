"""Making the ops of a calibrated TFLite file compute in integers."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Function, Module, Node, Uses, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.tfl import lstm, opcodes, tensors
from prelite_passes.ir.traversal import ancestors
from prelite_passes.pipeline import Context, option
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import BYTES, Encoding
from prelite_passes.quantization.formulas import Formula, Formulas
from prelite_passes.quantization.kernels import INTEGER_TYPE, KERNELS, TABLE, Kernel, Scaling
from prelite_passes.quantization.loop_conditions import condition_floats
from prelite_passes.quantization.one_scale import prefer_one_scale
from prelite_passes.quantization.quantizable import integer_ops
from prelite_passes.quantization.ranges import range_of, trained_range
from prelite_passes.quantization.round_trips import remove_round_trips
from prelite_passes.quantization.stored_integers import StoredIntegers
from prelite_passes.quantization.stored_tables import float_lookups, share_integer_tables
from prelite_passes.quantization.tables import tables_in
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
        prefer_one_scale(chosen, self.type, RUNTIMES[self.runtime])
        quantize_activations(module, self.type, chosen)
        context.remarks.count("ops quantized", len(chosen))


def quantize_activations(module: Module, dtype: str, chosen: Collection[Node]) -> None:
    """Make the `chosen` ops, which must be among the `integer_ops`, compute in integers.

    Every other op stays float, and so do the ports.
    """
    tables = tables_in(module)
    chosen = set(chosen) - float_lookups(tables, chosen)
    inputs: dict[str, _LoopEncodings] = {}
    results: dict[str, _LoopEncodings] = {}
    floats = condition_floats(module).carried
    for loop in (node for node in opcodes.all_operators(module) if node in chosen):
        if loop.op == opcodes.WHILE:
            body, condition = loop.attrs["body"].name, loop.attrs["cond"].name
            found = _loop_encodings(loop, module.functions[body], dtype)
            found = {at: each for at, each in found.items() if loop.outputs[at] not in floats}
            inputs[body] = inputs[condition] = results[body] = found
    for function in module.functions:
        quantizer = _FunctionQuantizer(function, dtype, chosen, results)
        quantizer.run(inputs.get(function.name, {}), results.get(function.name, {}))
    share_integer_tables(module, tables)
    remove_round_trips(module)


def _encoding_for(dtype: str, values: Iterable[Value]) -> Encoding:
    """The encoding that covers the ranges of all these values."""
    ends = [end for value in values for end in range_of(value) or (0, 0)]
    return Encoding.of_range(dtype, min(ends), max(ends))


def _loop_encodings(loop: Node, body: Function, dtype: str) -> _LoopEncodings:
    """Return one encoding for each float that the loop carries.

    A value keeps it all the way round the loop, so that no step has to convert it.
    """
    carried = enumerate(zip(loop.inputs, body.arguments, body.body.results, strict=True))
    return {
        at: _encoding_for(dtype, values) for at, values in carried if tensors.is_float(values[0])
    }


def _take_formulas(function: Function, chosen: Collection[Node]) -> dict[Node, Formula]:
    """Make each table read its formula's source, and drop the ops that only the formulas needed."""
    ends = [node for node in function.body.nodes if node in chosen and TABLE in node.attrs]
    if not ends:
        return {}
    formulas = Formulas(function)
    found = {node: formulas.ending_in(node) for node in ends}
    for node, formula in found.items():
        node.inputs = [formula.source]
    roots = [node for node in function.body.nodes if node not in formulas.sources]
    needed = ancestors([*roots, *(value.node for value in function.body.results)])
    function.body.nodes = [node for node in function.body.nodes if node in needed]
    return found


class _FunctionQuantizer:
    """Quantizes the chosen ops of one function.

    A quantized op's result changes its type in place. Each reader gets the form that it needs.
    """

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
        self._formulas = _take_formulas(function, chosen)
        self._kernels = {
            node: Kernel(Scaling.FREE) if node in self._formulas else KERNELS[node.op]
            for node in function.body.nodes
            if node in chosen
        }
        self._uses = Uses(function)
        self._body = NewBody(function)
        self._encodings: dict[Value, Encoding] = {}
        """The encoding of each value that was float and is now computed in integers."""
        self._required: dict[Value, Encoding] = {}
        """The encoding that a value's reader needs, so that its writer can produce just that."""
        self._forms: dict[tuple[Value, Encoding | None], Value] = {}
        self._suited: dict[tuple[Value, str], Encoding] = {}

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
        self._body.finish([self._returned(value, results.get(at)) for at, value in returned])

    def _returned(self, value: Value, encoding: Encoding | None) -> Value:
        """Return the value in the form in which the function returns it.

        Without an `encoding`, that is floats. Integers pass through the file's own activation type
        first, which an integer port then takes over.
        """
        if encoding or value not in self._encodings:
            return self._form(value, encoding)
        own = self._encoding_of(value, self._dtype)
        if own == self._encodings[value]:
            return self._form(value, None)
        return self._body.converted(self._form(value, own), None)

    def _type_of(self, node: Node) -> str:
        return str(node.attrs.get(INTEGER_TYPE, self._dtype))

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
            required = dict.fromkeys(
                node.inputs, self._encoding_of(node.output, self._type_of(node))
            )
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
        elif node in self._formulas:
            self._convert_to_table(node)
        elif kernel.scaling == Scaling.COMPARISON:
            self._convert_comparison(node)
        elif kernel.scaling == Scaling.CAST:
            self._convert_cast(node)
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
        node.attrs.pop(INTEGER_TYPE, None)
        node.attrs.pop(TABLE, None)

    def _is_real(self, value: Value) -> bool:
        return tensors.is_float(value) or value in self._encodings

    def _encode(self, value: Value, encoding: Encoding) -> None:
        self._encodings[value] = encoding
        value.type = encoding.type_for(value)

    def _form(self, value: Value, encoding: Encoding | None) -> Value:
        """Return the value in this encoding, or as floats if the encoding is None."""
        if not self._is_real(value) or self._encodings.get(value) == encoding:
            return value
        if (value, encoding) not in self._forms:
            if encoding and (array := tensors.float_array(value)) is not None:
                stored = encoding.store(array)
                form = tensors.new_constant(encoding.dtype, stored, encoding.quantization)
                self._forms[value, encoding] = self._body.add(form)
            else:
                source = value
                is_port = value.node.op == ARGUMENT and value not in self._encodings
                if is_port and encoding and encoding.dtype != self._dtype == "int8":
                    source = self._form(value, self._encoding_of(value, self._dtype))
                self._forms[value, encoding] = self._body.converted(source, encoding)
        return self._forms[value, encoding]

    def _encoding_of(self, value: Value, dtype: str) -> Encoding:
        """The encoding that the value has, or that its reader needs, or that suits its range."""
        known = self._encodings.get(value) or self._required.get(value)
        if known and known.dtype == dtype:
            return known
        if (value, dtype) not in self._suited:
            low, high = range_of(value) or (0, 0)
            bound = self._saturation_bound(value) if dtype == "int8" else math.inf
            self._suited[value, dtype] = Encoding.of_range(
                dtype, max(low, -bound), min(high, bound)
            )
        return self._suited[value, dtype]

    def _saturation_bound(self, value: Value) -> float:
        """The magnitude beyond which none of the value's readers can tell a difference."""
        if self._uses.is_returned(value) or tensors.is_constant(value) or trained_range(value):
            return math.inf
        kernels = (self._kernels.get(reader) for reader in self._uses.readers(value))
        return max(((each and each.saturates_at) or math.inf for each in kernels), default=math.inf)

    def _convert_unweighted(self, node: Node, kernel: Kernel) -> None:
        shared, dtype = None, self._type_of(node)
        if kernel.scaling == Scaling.SAME_AS_INPUT:
            shared = self._encoding_of(next(filter(self._is_real, node.inputs)), dtype)
        elif kernel.scaling == Scaling.SAME_AS_OUTPUT:
            shared = self._encoding_of(node.output, dtype)
        if shared and node.op == "tfl.maximum" and INTEGER_TYPE in node.attrs:
            node.inputs = [self._kept_above_zero(value, shared) for value in node.inputs]
        node.inputs = [
            self._form(value, shared or self._encoding_of(value, dtype))
            if self._is_real(value)
            else value
            for value in node.inputs
        ]
        fixed = shared or kernel.fixed_result.get(dtype)
        for value in filter(self._is_real, node.outputs):
            self._encode(value, fixed or self._encoding_of(value, dtype))
        if node.op in ("tfl.add", "tfl.sub"):  # Otherwise int16 scales must be powers of two.
            node.attrs["pot_scale_int16"] = False

    def _kept_above_zero(self, bound: Value, encoding: Encoding) -> Value:
        """Raise a tiny positive lower bound to one step.

        Such a bound guards a divisor, so it must not round to zero.
        """
        array = tensors.float_array(bound)
        if array is None or array.size != 1 or not 0 < array.item() < encoding.scale:
            return bound
        return self._body.add(tensors.constant_like(bound.node.name, bound, encoding.scale))

    def _become(self, node: Node, op: str, operands: list[Value]) -> None:
        self._encode(node.output, self._encoding_of(node.output, self._type_of(node)))
        node.op, node.inputs = op, operands
        node.attrs = node.attrs.without(*(key for key in node.attrs if key != tensors.FIELDS))

    def _as_stored(self, value: Value, dtype: str) -> Encoding:
        """Return the encoding that needs no conversion, for a reader that takes either type."""
        return self._encodings.get(value) or self._encoding_of(value, dtype)

    def _convert_to_table(self, node: Node) -> None:
        formula, dtype = self._formulas[node], self._type_of(node)
        x = self._form(formula.source, self._as_stored(formula.source, self._dtype))
        result, seen = self._encoding_of(node.output, dtype), range_of(formula.source) or (0, 0)
        integers = StoredIntegers(self._body, node.output)
        self._become(node, *integers.table_operands(x, formula, result, seen))

    def _convert_cast(self, node: Node) -> None:
        (given,) = node.inputs
        if Encoding.of_value(given) == BYTES:
            counts = self._body.converted(given, BYTES.as_type("int8"))
        else:
            counts = StoredIntegers(self._body, node.output).scaled(given, 1)
        self._become(node, opcodes.QUANTIZE, [counts])

    def _convert_comparison(self, node: Node) -> None:
        """Make a comparison read its operands' stored integers as plain int32.

        The quantized kernels abort on a scale above 1, and lose steps below 1/256.
        """
        computed = [each for each in node.inputs if not tensors.is_constant(each)]
        if len(computed) == 1:
            encoding = self._as_stored(computed[0], self._dtype)
        else:
            encoding = _encoding_for(self._dtype, node.inputs)
        for at, value in enumerate(node.inputs):
            integers = StoredIntegers(self._body, value)
            if (array := tensors.float_array(value)) is None:
                node.inputs[at] = integers.cast(self._form(value, encoding))
            else:  # In 32 bits, a threshold beyond the range stays beyond it.
                node.inputs[at] = integers.constant(encoding.quantization.quantize(array, "int32"))

    def _convert_weighted(self, node: Node, kernel: Kernel) -> None:
        data = node.inputs[kernel.data_position]
        encoding = self._encoding_of(data, self._dtype)
        quantize_weights_and_bias(node, kernel, encoding, self._body)
        node.inputs[kernel.data_position] = self._form(data, encoding)
        self._encode(node.output, self._encoding_of(node.output, self._dtype))

    def _state_encodings(self, node: Node) -> dict[Value, Encoding]:
        """Return the encodings of a fused LSTM's states and results.

        The hidden state, the output and the last intermediate all hold the same numbers.
        """
        hidden, cell = (node.inputs[slot] for slot in lstm.STATES)
        encoding = _encoding_for(self._dtype, [node.output, hidden])
        bound = min(_CELL_HEADROOM * max(1, *map(abs, range_of(cell) or (0, 0))), _LARGEST_CELL)
        cell_encoding = Encoding("int16", 2.0 ** (math.ceil(math.log2(bound)) - 15))
        return dict.fromkeys((node.output, hidden, node.outputs[-1]), encoding) | {
            cell: cell_encoding
        }

    def _convert_lstm(self, node: Node) -> None:
        encoding = self._encoding_of(node.inputs[0], self._dtype)
        for value, own in self._state_encodings(node).items():
            self._encode(value, own)
        quantize_gates(node, encoding, self._body)
        node.inputs[0] = self._form(node.inputs[0], encoding)
