"""The `Context` for passes, which uses the cached op definitions and the TensorFlow worker."""

from collections.abc import Sequence

from prelite.formats import schema
from prelite.formats.endpoints import GraphIndex
from prelite.formats.graphdef.encoding import parse_binary, to_binary
from prelite.formats.graphdef.reader import read_graph
from prelite.formats.graphdef.writer import tensor_name, write_graph
from prelite.formats.io import is_mlir
from prelite.formats.op_registry import OPS
from prelite.workers.process import JobError, WorkerCrashError
from prelite.workers.tensorflow import gradients, kernels, mlir
from prelite_passes.errors import PreliteError
from prelite_passes.functions.trim import reachable_from
from prelite_passes.ir import (
    Array,
    Attributes,
    Block,
    DType,
    Function,
    FunctionRef,
    Module,
    Node,
    NodeList,
    Result,
    Shape,
    ShapeAttr,
    Type,
    Value,
    walk,
)
from prelite_passes.ir.calls import named_functions
from prelite_passes.ir.clone import Cloner
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.module import Library
from prelite_passes.ir.names import Names
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.trust import action
from prelite_passes.pipeline import Context, Remarks

_NODE_NAME = "subject"


class WorkerTensorFlow:
    def infer_shapes(
        self, node: Node, shapes: Sequence[Shape], constants: Sequence[Array | None]
    ) -> list[Shape] | None:
        builder = NodeList(Names([_NODE_NAME]))
        inputs = [
            _placeholder(builder, value.type.with_shape(shape))
            if constant is None
            else builder.constant(constant)
            for value, shape, constant in zip(node.inputs, shapes, constants, strict=True)
        ]
        builder.nodes.append(_standalone_copy(node, inputs))
        try:
            return kernels.infer_shapes(_graph(builder, Module()), _NODE_NAME)
        except JobError:
            return None

    def evaluate(self, node: Node, inputs: Sequence[Array]) -> list[Array] | None:
        if node.op not in schema.op_defs() or named_functions(node.attrs) or action(node, OPS):
            return None
        builder = NodeList(Names([_NODE_NAME]))
        builder.nodes.append(_standalone_copy(node, [builder.constant(array) for array in inputs]))
        results = _run(builder, Module(), [{}])
        return None if results is None else list(results[0])

    def run(
        self, module: Module, function: Function, calls: Sequence[Sequence[Array]]
    ) -> list[list[Array]] | None:
        builder = NodeList(Names([_NODE_NAME]))
        inputs = [_placeholder(builder, Type(DType.of(array))) for array in calls[0]]
        types = [result.type for result in function.results]
        call = builder.node("PartitionedCall", inputs, types, f=FunctionRef(function.name))
        call.name = _NODE_NAME
        library = _library(module, function)
        if any(action(node, OPS) for each in library.functions for node in walk(each)):
            return None
        names = [f"{value.node.name}:0" for value in inputs]
        feeds = [dict(zip(names, arrays, strict=True)) for arrays in calls]
        return _run(builder, library, feeds)

    def gradient(self, module: Module, function: Function) -> list[Function]:
        library = _library(module, function)
        forward = library.functions[function.name]
        library.functions.remove(forward)
        names = Names(node.name for node in forward.body.nodes)
        builder = NodeList(names)
        inputs = [_placeholder(builder, value.type) for value in forward.arguments]
        upstream = [_placeholder(builder, result.type) for result in forward.results]
        cloner = Cloner(dict(zip(forward.arguments, inputs, strict=True)))
        library.graph.body.nodes = [*builder.nodes, *cloner.clone_nodes(forward.body.nodes)]
        outputs = [cloner.values[value] for value in forward.body.results]
        endpoints = ([*map(tensor_name, values)] for values in (inputs, outputs, upstream))
        content, found = gradients.derive(to_binary(write_graph(library)), *endpoints)
        derived = read_graph(parse_binary("GraphDef", content, "<gradient>"))
        index = GraphIndex(derived)
        arguments = [index.value(tensor_name(v), "input") for v in (*inputs, *upstream)]
        results = [index.value(name, "gradient") for name in found]
        needed = ancestors(value.node for value in results)
        for value in arguments:
            value.node.op, value.node.attrs, value.node.origin = ARGUMENT, Attributes(), None
        nodes = [n for n in derived.graph.body.nodes if n in needed and n.op != ARGUMENT]
        declared = [Result(f"gradient{i}", value.type) for i, value in enumerate(results)]
        gradient = Function("gradient", [Block(arguments, nodes, results)], declared)
        helpers = sorted(reachable_from(derived, [gradient]) - {gradient.name})
        return [gradient, *(derived.functions[name] for name in helpers)]

    def stablehlo(self, content: bytes) -> Module:
        from prelite.formats.mlir.vhlo import read_vhlo
        from prelite_passes.rewrite.rule import DeclinedError

        try:
            return read_vhlo(mlir.vhlo_text(content))
        except WorkerCrashError:
            message = "the model's StableHLO is damaged: TensorFlow crashes or hangs on reading it"
            raise PreliteError(message, hint="export the model again") from None
        except PreliteError as error:
            raise DeclinedError(f"its StableHLO cannot be read: {error.message}") from None


def _library(module: Module, function: Function) -> Module:
    """Return `function` and every function that it reaches, ready for the GraphDef writer."""
    names = sorted(reachable_from(module, [function]))
    library = Module(functions=Library(module.functions[name] for name in names))
    library.gradients = {name: module.gradients[name] for name in names if name in module.gradients}
    if is_mlir(module):
        from prelite.formats.mlir.flatten import flattened_functions, legalize

        library = flattened_functions(library)
        for each in library.functions:
            legalize(each, Names(), set())
    return library


def _placeholder(builder: NodeList, type: Type) -> Value:
    return builder.node("Placeholder", (), [type], shape=ShapeAttr(type.shape)).output


def _standalone_copy(node: Node, inputs: Sequence[Value]) -> Node:
    declared = {attr.name for attr in schema.op_defs()[node.op].attr}
    attrs = Attributes({key: node.attrs[key] for key in node.attrs if key in declared})
    return Node(node.op, _NODE_NAME, inputs, [value.type for value in node.outputs], attrs)


def _graph(builder: NodeList, module: Module) -> bytes:
    module.graph.body.nodes = builder.nodes
    return to_binary(write_graph(module))


def _run(
    builder: NodeList, module: Module, calls: Sequence[dict[str, Array]]
) -> list[list[Array]] | None:
    try:
        return kernels.run(_graph(builder, module), _NODE_NAME, calls)
    except JobError:
        return None


def new_context(remarks: Remarks | None = None) -> Context:
    return Context(OPS, WorkerTensorFlow(), remarks or Remarks())
