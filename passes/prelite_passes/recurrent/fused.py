"""Writing an LSTM as the function that the converter turns into UNIDIRECTIONAL_SEQUENCE_LSTM."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from prelite_passes.analysis.flow import invocations
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import is_tagged_lstm
from prelite_passes.control_flow.scan import Scan
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, Builder, Function, Module, Node, Type, Value, build_function
from prelite_passes.ir.calls import callee_name
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.pipeline import Context
from prelite_passes.recurrent import cells
from prelite_passes.recurrent.manifest import FusedLayer, Manifest
from prelite_passes.recurrent.recurrence import LAYER_NAME, Cell, Output, Recurrence


def fusion_obstacle(layer: Recurrence) -> tuple[str, str] | None:
    """Why the fused op cannot compute this layer, and the flag that would change that."""
    cell = layer.cell
    if cell.kind != "lstm":
        return f"TFLite has no fused {'simple RNN' if cell.kind == 'simple' else 'GRU'}", ""
    if cell.activation != "Tanh":
        return f"its activation is {cell.activation.lower()}, and the fused op's is tanh", ""
    if layer.mask:
        return "the fused op takes no mask", ""
    if Output.CELL in layer.readers.values():
        return "its final cell state is used, which the fused op does not give", ""
    if layer.has_constant_input:
        return "its input is a constant", ""
    if layer.steps is None:
        return "its number of steps is open", "--input-shape"
    if layer.batch is None:
        return "its batch size is open", "--batch-size"
    return None


class FusedWriter:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._written: list[FusedLayer] = []
        self._computed_states = 0

    def write(self, layer: Recurrence, builder: Builder) -> dict[Output, Value]:
        cell = layer.cell
        weights = _weights(cell)
        steps = layer.steps_in_order(builder)
        constants = [None if state is None else state.array for state in layer.constant_states]
        entry = FusedLayer.describe(layer.name, *weights, constants[0], constants[1])
        if any(entry.confusable_with(other) for other in self._written):
            constants = [None, None]
        else:
            self._written.append(entry)
        states = [
            self._computed(builder, layer, state, steps) if constant is None else constant
            for state, constant in zip(layer.states, constants, strict=True)
        ]
        last, sequence, *_ = builder.call(self._function(layer), [steps, *states, *weights])
        last.node.attrs[LAYER_NAME] = layer.name
        return {Output.SEQUENCE: sequence, Output.LAST: last, Output.HIDDEN: last}

    def _computed(self, builder: Builder, layer: Recurrence, state: Value, steps: Value) -> Value:
        """A copy of `state` that the converter can neither fold nor share with another reader.

        The fused op overwrites its state tensors. So each is cut from a wider one, which depends
        on the input and has a width of its own.
        """
        self._computed_states += 1
        batch, units = layer.batch or 0, layer.cell.units
        column = builder.op(
            "Reshape", builder.op("Slice", steps, [0] * 3, [1, batch, 1]), [batch, 1]
        )
        margin = builder.op("Tile", column, [1, self._computed_states])
        wide = builder.op("ConcatV2", state, margin, 1)
        return builder.op("Slice", wide, [0, 0], [batch, units], shape=(batch, units))

    def _function(self, layer: Recurrence) -> Function:
        """The converter never reads the body, but TensorFlow runs it."""
        cell, module = layer.cell, self._module
        row = Type(FLOAT32, (layer.batch, cell.units))
        weights = _weights(cell)
        types = [Type(FLOAT32, (layer.steps, layer.batch, cell.features)), row, row]
        types += [Type(FLOAT32, array.shape) for array in weights]

        def step(
            builder: Builder, rows: list[Value], now: list[Value]
        ) -> tuple[Value, list[Value]]:
            if cell.diagonal is None:
                recalled = builder.op("MatMul", now[0], rows[1])
            else:
                diagonals = builder.op("Reshape", builder.op("Transpose", rows[1], [1, 0]), [-1])
                recalled = builder.op("Mul", builder.op("Tile", now[0], [1, 4]), diagonals)
            total = builder.op("AddV2", rows[0], recalled)
            after = cells.lstm_step(builder, total, now[1])
            return after[0], after

        def body(builder: Builder, arguments: list[Value]) -> list[Value]:
            steps, hidden, state, kernel, recurrent_kernel, bias = arguments
            projected = cells.project(builder, steps, kernel, bias)
            projected.type = Type(FLOAT32, (layer.steps, layer.batch, 4 * cell.units))
            shape = (layer.batch, cell.units)
            scan = Scan(
                module, "fused_lstm", step, [projected], [shape] * 2, shape, [recurrent_kernel]
            )
            outputs, final = scan.outputs_and_states(builder, [hidden, state])
            runtime = np.zeros((), np.float32)  # Keras's fifth result, which the converter expects.
            return [*map(builder.identity, [final[0], outputs, *final]), builder.value(runtime)]

        function = build_function(module, "fused_lstm", types, body)
        tag = "lstm" if cell.diagonal is None else "indy_lstm"
        function.attrs.update(
            api_implements=f"{tag}_{function.name}", time_major=True, go_backwards=False
        )
        return function


def _weights(cell: Cell) -> tuple[Array, Array, Array]:
    return cell.kernel, cell.recurrent_kernel if cell.diagonal is None else cell.diagonal, cell.bias


def manifest_of(module: Module, context: Context, signatures: Iterable[str]) -> Manifest:
    """The fused ops that converting these signatures of `module` will give."""
    if not any(map(is_tagged_lstm, module.functions)):
        return Manifest()
    analysis = analyze(module, context)
    layers = []
    for name in signatures:
        signature = module.signatures[name]
        needed = ancestors(value.node for value in signature.outputs.values())
        nodes = [node for node in module.graph.body.nodes if node in needed]
        calls = _fused_calls(module, nodes)
        layers += [replace(_entry(call, analysis), signature=name) for call in calls]
    return Manifest(layers)


def _fused_calls(module: Module, nodes: list[Node]) -> Iterator[Node]:
    seen = set()
    for node in nodes:
        callee = module.functions.get(callee_name(node) or "")
        if callee and is_tagged_lstm(callee):
            if LAYER_NAME in node.attrs:
                yield node
            continue
        for each in invocations(module, node) or ():
            if each.function not in seen:
                seen.add(each.function)
                nodes += each.function.body.nodes


def _entry(call: Node, analysis: Analysis) -> FusedLayer:
    hidden, cell, *operands = (analysis[value].array for value in call.inputs[1:])
    weights: list[Array] = [array for array in operands if array is not None]
    if len(weights) != 3:
        raise PreliteError(f"the weights of '{call.attrs[LAYER_NAME]}' are not constant")
    return FusedLayer.describe(
        call.attrs[LAYER_NAME], weights[0], weights[1], weights[2], hidden, cell
    )
