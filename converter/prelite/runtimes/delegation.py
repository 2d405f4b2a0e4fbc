"""The LiteRT worker's job: find the ops that XNNPACK leaves to the plain kernels."""

import contextlib
from collections import Counter

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools.flatbuffer_utils import opcode_to_name

from prelite.tflite import flatbuffer

_Op = schema.BuiltinOperator
_LARGE_BYTES = 1 << 16
_NEVER_TAKEN = (_Op.WHILE, _Op.IF, _Op.CALL_ONCE, _Op.CUSTOM)


def outside_xnnpack(content: bytes) -> dict[str, int]:
    """How often each occurs, in all subgraphs."""
    model = flatbuffer.parse(content)
    builtin, custom = flatbuffer.count_ops(model)
    graph = _as_one_graph(model)
    _share_weights(model)
    interpreter = Interpreter(model_content=flatbuffer.serialize(model))
    with contextlib.suppress(RuntimeError):  # Open sizes count as 1, which a kernel may refuse.
        interpreter.allocate_tensors()
    producers = {tensor: op for op in graph.operators for tensor in op.outputs}
    taken: set[schema.OperatorT] = set()
    for part in interpreter._get_ops_details()[len(graph.operators) :]:
        pending, edge = list(part["outputs"]), set(part["inputs"])
        while pending:
            op = producers.get(tensor := pending.pop())
            if op and op not in taken and (tensor not in edge or _is_stored(model, op)):
                taken.add(op)
                pending += op.inputs
    left = builtin - Counter(opcode_to_name(model, op.opcodeIndex) for op in taken) + custom
    return dict(sorted(left.items()))


def _share_weights(model: schema.ModelT) -> None:
    """Their values decide nothing, so one buffer serves all of a size, and the file stays small."""
    first_of_size: dict[int, int] = {}
    for tensor in model.subgraphs[0].tensors:
        data = model.buffers[tensor.buffer].data
        if data is not None and len(data) > _LARGE_BYTES and not tensor.sparsity:
            tensor.buffer = first_of_size.setdefault(len(data), tensor.buffer)
    used = {tensor.buffer for tensor in model.subgraphs[0].tensors}
    model.buffers = [
        each if at in used else schema.BufferT() for at, each in enumerate(model.buffers)
    ]


def _is_stored(model: schema.ModelT, op: schema.OperatorT) -> bool:
    """XNNPACK unpacks constant weights once, and lists the unpacked ones as its inputs."""
    return flatbuffer.builtin_code(model, op) == _Op.DEQUANTIZE and (
        model.buffers[model.subgraphs[0].tensors[op.inputs[0]].buffer].data is not None
    )


def _as_one_graph(model: schema.ModelT) -> schema.SubGraphT:
    """The interpreter lists only the first subgraph's ops, so all are put side by side in it."""
    whole = schema.SubGraphT([], [], [], [])
    for graph in model.subgraphs:

        def moved(indices: list[int] | None, start: int = len(whole.tensors)) -> list[int]:
            return [each + start * (each >= 0) for each in map(int, indices or ())]

        whole.tensors += graph.tensors or ()
        whole.inputs += moved(graph.inputs)
        whole.outputs += moved(graph.outputs)
        for op in graph.operators or ():
            op.inputs, op.outputs = moved(op.inputs), moved(op.outputs)
            op.intermediates = moved(op.intermediates)
            if flatbuffer.builtin_code(model, op) in _NEVER_TAKEN:
                whole.outputs += [each for each in op.inputs if each >= 0]
                whole.inputs += op.outputs
            else:
                whole.operators.append(op)
    whole.outputs = sorted(set(whole.outputs) - set(whole.inputs))
    for code in (each for each in model.operatorCodes if each.customCode):
        code.customCode, code.version = None, 1  # Unused now, yet the interpreter looks it up.
        code.builtinCode = code.deprecatedBuiltinCode = _Op.ADD
    model.subgraphs, model.signatureDefs, model.metadata = [whole], None, None
    return whole
