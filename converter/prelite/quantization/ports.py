"""Giving a quantized file inputs and outputs that are integers."""

from ai_edge_litert import schema_py_generated as schema

from prelite.quantization.calibration import Ranges
from prelite.quantization.editor import Editor
from prelite.quantization.numbers import Encoding
from prelite.tflite.subgraph import Subgraph
from prelite_passes.errors import PreliteError

_Op = schema.BuiltinOperator


def set_port_type(model: schema.ModelT, dtype: str, ranges: Ranges) -> None:
    """An output with an input's name is a stream's state, and shares its encoding."""
    for number in sorted({entry.subgraphIndex for entry in model.signatureDefs}):
        entries = [each for each in model.signatureDefs if each.subgraphIndex == number]
        editor = Editor(subgraph := Subgraph(model, graph := model.subgraphs[number]))
        quantizers, restorers = subgraph.ops(_Op.QUANTIZE), subgraph.ops(_Op.DEQUANTIZE)
        inner = {op.inputs[0]: op.outputs[0] for op in reversed(quantizers)}
        inner |= {op.outputs[0]: op.inputs[0] for op in restorers}
        by_name: dict[bytes, list[int]] = {}
        for port in (*(entries[0].inputs or ()), *entries[0].outputs):
            if editor.is_real(port.tensorIndex):
                by_name.setdefault(port.name, []).append(port.tensorIndex)
        encodings: dict[int, Encoding] = {}
        for name, tensors in by_name.items():
            ends = [end for each in tensors for end in ranges.get((number, each), ())]
            if tensors[0] in inner and not (ends and len(tensors) > 1):
                found = Encoding.of_tensor(graph.tensors[inner[tensors[0]]]).as_type(dtype)
            elif ends:
                found = Encoding.of_range(dtype, min(ends), max(ends))
            else:
                message = f"the model has no trained range for its port '{name.decode()}'"
                raise PreliteError(message, hint="leave the ports float")
            encodings |= dict.fromkeys(tensors, found)
        moved = _rewire(editor, encodings, quantizers, restorers)
        graph.inputs, graph.outputs = (
            [moved.get(t, t) for t in side] for side in (graph.inputs, graph.outputs)
        )
        for port in dict.fromkeys(
            p for each in entries for p in (*(each.inputs or ()), *each.outputs)
        ):
            port.tensorIndex = moved.get(port.tensorIndex, port.tensorIndex)


def _rewire(
    editor: Editor,
    encodings: dict[int, Encoding],
    quantizers: list[schema.OperatorT],
    restorers: list[schema.OperatorT],
) -> dict[int, int]:
    """Returns the new tensor of each port. A conversion that is then needless goes."""
    graph, ops = editor.subgraph.graph, list(editor.subgraph.graph.operators)
    moved, same = {}, {}
    for tensor in (each for each in graph.inputs if each in encodings):
        port = moved[tensor] = editor.like(tensor, encodings[tensor])
        for op in (each for each in quantizers if each.inputs[0] == tensor):
            op.inputs[0] = port
            if Encoding.of_tensor(graph.tensors[op.outputs[0]]) == encodings[tensor]:
                same[op.outputs[0]] = port
                ops.remove(op)
        if any(tensor in op.inputs for op in ops):
            editor.convert(port, tensor)
    for op in ops:
        op.inputs = [same.get(each, each) for each in op.inputs]
    editor.ops += ops
    for tensor in (each for each in graph.outputs if each in encodings and each not in moved):
        writer = next((op for op in restorers if op.outputs[0] == tensor), None)
        source = writer.inputs[0] if writer else tensor
        if writer and not any(tensor in op.inputs for op in ops):
            editor.ops.remove(writer)
        is_taken = source in moved.values()
        if (
            writer
            and not is_taken
            and Encoding.of_tensor(graph.tensors[source]) == encodings[tensor]
        ):
            moved[tensor] = source
        else:
            editor.convert(source, moved.setdefault(tensor, editor.like(tensor, encodings[tensor])))
    for old, new in moved.items():
        graph.tensors[old].name, graph.tensors[new].name = (
            graph.tensors[new].name,
            graph.tensors[old].name,
        )
    editor.finish()
    return moved
