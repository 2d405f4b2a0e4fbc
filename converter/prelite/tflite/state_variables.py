"""Moving a stream's states from its ports into variables of the file."""

import copy
from collections.abc import Collection, Mapping

from ai_edge_litert import schema_py_generated as schema

from prelite.tflite.flatbuffer import require_runtime
from prelite.tflite.signatures import signature_def
from prelite.tflite.subgraph import Subgraph
from prelite_passes.errors import PreliteError

RESET = "reset"
_Op = schema.BuiltinOperator


def hold_states(
    model: schema.ModelT, states: Mapping[str, Collection[str]], *, with_reset: bool
) -> None:
    """`states` has the ports' names for each signature."""
    require_runtime(model, "2.6.0")
    held: dict[str, schema.TensorT] = {}
    graphs = []
    for signature, names in states.items():
        entry = signature_def(model, signature)
        graphs.append(subgraph := Subgraph(model, model.subgraphs[entry.subgraphIndex]))
        for name in names:
            held[name] = _hold(subgraph, entry, name)
    for subgraph in graphs:
        if calls := subgraph.ops(_Op.CALL_ONCE):  # A subgraph has only one.
            start = model.subgraphs[calls[0].builtinOptions.initSubgraphIndex]
            _write_zeros(Subgraph(model, start), held)
        else:
            options = schema.CallOnceOptionsT(_add_zeroing(model, held, "start"))
            call = schema.OperatorT(subgraph.opcode(_Op.CALL_ONCE, 1), [], [])
            call.builtinOptionsType, call.builtinOptions = (
                schema.BuiltinOptions.CallOnceOptions,
                options,
            )
            subgraph.graph.operators.insert(0, call)
    if with_reset:
        if any(entry.signatureKey == RESET.encode() for entry in model.signatureDefs):
            message = f"the model already has a signature named '{RESET}'"
            raise PreliteError(message, hint="leave it out with --signature, or use --state ports")
        index = _add_zeroing(model, held, RESET)
        done = Subgraph(model, model.subgraphs[index])
        done.graph.outputs = [done.add(schema.TensorT([1], hasRank=True), "done")]
        done.write_constant(done.graph.outputs[0], 1)
        done.copy_output(0)  # The runtimes take no signature without an output.
        port = schema.TensorMapT(b"done", done.graph.outputs[0])
        model.signatureDefs.append(schema.SignatureDefT([], [port], RESET.encode(), index))


def _hold(subgraph: Subgraph, entry: schema.SignatureDefT, name: str) -> schema.TensorT:
    graph = subgraph.graph
    given, returned = (
        next(port.tensorIndex for port in side if port.name == name.encode())
        for side in (entry.inputs, entry.outputs)
    )
    tensor = graph.tensors[given]
    if tensor.shapeSignature is not None and -1 in tensor.shapeSignature:
        raise PreliteError(
            f"a variable needs a fixed shape, and that of the state '{name}' is open",
            hint="give --batch-size 1",
        )
    entry.inputs, entry.outputs = (
        [port for port in side if port.name != name.encode()]
        for side in (entry.inputs, entry.outputs)
    )
    graph.inputs = [each for each in graph.inputs if each != given]
    if all(port.tensorIndex != returned for port in entry.outputs):
        graph.outputs = [each for each in graph.outputs if each != returned]
    handle, opening = _handle(subgraph, name)
    read = schema.OperatorT(subgraph.opcode(_Op.READ_VARIABLE, 1), [handle], [given])
    write = schema.OperatorT(subgraph.opcode(_Op.ASSIGN_VARIABLE, 1), [handle, returned], [])
    at = len(subgraph.ops(_Op.CALL_ONCE))
    graph.operators = [*graph.operators[:at], opening, read, *graph.operators[at:], write]
    return tensor


def _handle(subgraph: Subgraph, name: str) -> tuple[int, schema.OperatorT]:
    handle = subgraph.add(schema.TensorT([], schema.TensorType.RESOURCE, hasRank=True), name)
    op = schema.OperatorT(subgraph.opcode(_Op.VAR_HANDLE, 1), [], [handle])
    op.builtinOptionsType = schema.BuiltinOptions.VarHandleOptions
    op.builtinOptions = schema.VarHandleOptionsT(b"", f"stream/{name}".encode())
    return handle, op


def _add_zeroing(model: schema.ModelT, held: Mapping[str, schema.TensorT], name: str) -> int:
    model.subgraphs.append(graph := schema.SubGraphT([], [], [], [], name.encode()))
    _write_zeros(Subgraph(model, graph), held)
    return len(model.subgraphs) - 1


def _write_zeros(subgraph: Subgraph, held: Mapping[str, schema.TensorT]) -> None:
    for name, tensor in held.items():
        zeros = subgraph.add(copy.copy(tensor), f"{name}/zeros")
        subgraph.graph.tensors[zeros].buffer = 0
        subgraph.write_constant(zeros, 0)
        handle, opening = _handle(subgraph, name)
        write = schema.OperatorT(subgraph.opcode(_Op.ASSIGN_VARIABLE, 1), [handle, zeros], [])
        subgraph.graph.operators += [opening, write]
