"""Writing an LSTM as the function that the converter turns into UNIDIRECTIONAL_SEQUENCE_LSTM."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from prelite_passes.analysis.flow import invocations
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import is_tagged_lstm
from prelite_passes.control_flow.scan import Scan
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, Function, FunctionRef, Module, Node, Type
from prelite_passes.ir.calls import callee_name
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.pipeline import Context
from prelite_passes.recurrent import cells
from prelite_passes.recurrent.manifest import FusedLayer, Manifest
from prelite_passes.recurrent.recurrence import LAYER_NAME, Cell, Output, Outputs, Recurrence
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr


def fusion_obstacle(layer: Recurrence) -> tuple[str, str] | None:
    """Return why the fused op cannot compute this layer, and the flag that would change that.

    The result is None if the layer can be fused.
    """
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
    def __init__(self) -> None:
        self._written: list[FusedLayer] = []
        self._computed_states = 0

    def write(self, b: Builder, layer: Recurrence) -> Outputs:
        weights, steps = _weights(layer.cell), layer.steps_in_order(b)
        constants = [None if state is None else state.array for state in layer.constant_states]
        entry = FusedLayer.describe(layer.name, *weights, constants[0], constants[1])
        if any(entry.confusable_with(other) for other in self._written):
            constants = [None, None]
        else:
            self._written.append(entry)
        states = [
            self._computed(b, state, steps) if constant is None else constant
            for state, constant in zip(layer.initial_states(b), constants, strict=True)
        ]
        function = _function(b.analysis, layer)
        operands = [steps, *states, *weights]
        last, sequence, *_ = b.call(FunctionRef(function.name), operands, function.body.results)
        last.value.node.attrs[LAYER_NAME] = layer.name
        return {Output.SEQUENCE: sequence, Output.LAST: last, Output.HIDDEN: last}

    def _computed(self, b: Builder, state: Expr, steps: Expr) -> Expr:
        """A copy of `state` that the converter can neither fold nor share with another reader.

        The fused op overwrites its state tensors. So each is cut from a wider one, which depends
        on the input and has a width of its own.
        """
        self._computed_states += 1
        batch, units = state.shape
        column = b.reshape(b.op("Slice", steps, [0] * 3, [1, batch, 1]), [batch, 1])
        wide = b.concat([state, b.tile(column, [1, self._computed_states])], 1)
        return b.op("Slice", wide, [0, 0], [batch, units])


def _function(analysis: Analysis, layer: Recurrence) -> Function:
    """Add the tagged function that the converter turns into the fused op.

    The converter never reads the body, but TensorFlow runs it.
    """
    cell = layer.cell

    def body(b: Builder, *arguments: Expr) -> list[Expr]:
        steps, hidden, cell_state, kernel, recurrent_kernel, bias = arguments

        def step(rows: Sequence[Expr], states: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
            if cell.diagonal is None:
                recurrent = b.op("MatMul", states[0], recurrent_kernel)
            else:
                diagonals = b.reshape(b.transpose(recurrent_kernel, [1, 0]), [-1])
                recurrent = b.tile(states[0], [1, 4]) * diagonals
            after = cells.lstm_step(b, rows[0] + recurrent, states[1])
            return after[0], after

        scan = Scan(b, "fused_lstm", step, [b.op("BiasAdd", steps @ kernel, bias)], hidden.shape)
        outputs, finals = scan.outputs_and_states([hidden, cell_state])
        runtime = b.expr(0.0)  # Keras's fifth result, which the converter expects.
        return [*(b.op("Identity", each) for each in (finals[0], outputs, *finals)), runtime]

    types = [Type(FLOAT32, (layer.steps, layer.batch, cell.features)), *[layer.state_type] * 2]
    types += [Type(FLOAT32, array.shape) for array in _weights(cell)]
    function = Builder.function(analysis, "fused_lstm", types, body)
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
