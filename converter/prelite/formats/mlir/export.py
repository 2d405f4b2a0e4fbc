"""Converting a GraphDef or SavedModel to MLIR, by way of TensorFlow's importer."""

import math
from dataclasses import replace

import numpy as np

from prelite.formats.graphdef.encoding import to_binary
from prelite.formats.graphdef.op_registry import OPS
from prelite.formats.graphdef.writer import write_graph
from prelite.formats.mlir import entry_points
from prelite.formats.mlir.checks import check_safe_for_tensorflow
from prelite.formats.mlir.text import read_mlir
from prelite.workers.tensorflow import mlir
from prelite_passes.errors import PreliteError
from prelite_passes.functions.instantiate import bind_templates
from prelite_passes.ir import Attributes, Function, FunctionRef, Module, Node, Tensor
from prelite_passes.ir.clone import clone_function
from prelite_passes.ir.module import Library
from prelite_passes.ir.names import Names
from prelite_passes.ir.rename import rename_functions

_ORIGINAL_NAME = "_prelite_name"
_KEPT_FUNCTIONS = "_prelite_functions"
_CONSTANT_NUMBER = "_prelite_constant"
_LARGE = 1024
"""Constants with more elements bypass TensorFlow, which takes the graph as text."""


def to_mlir(module: Module) -> Module:
    """Return the module as a new MLIR module, with every function under its own name."""
    check_safe_for_tensorflow(module, "export this to MLIR")
    outbound, constants = _outbound(module)
    graph_def = write_graph(outbound)
    # The importer would name each node as it was before some optimizer renamed it.
    for nodes in (graph_def.node, *(each.node_def for each in graph_def.library.function)):
        for proto in nodes:
            proto.ClearField("experimental_debug_info")
    try:
        text = mlir.from_graph_def(to_binary(graph_def))
    except PreliteError as error:
        raise PreliteError(f"cannot export to MLIR: {error.message}", hint=error.hint) from None
    exported = read_mlir(text, "<exported>")
    exported.origin.names_as_attributes = True
    graph = next(each for each in exported.functions if _ORIGINAL_NAME not in each.attrs)
    exported.functions.remove(graph)
    graph.name = ""
    graph.body.nodes = [node for node in graph.body.nodes if _KEPT_FUNCTIONS not in node.attrs]
    _restore_functions(exported, graph, outbound)
    for function in (graph, *exported.functions):
        function.location = None
        for node in function.body.nodes:
            node.location = None  # Nobody has seen the text that it points into.
            if _CONSTANT_NUMBER in node.attrs:
                node.attrs["value"] = constants[node.attrs.pop(_CONSTANT_NUMBER)]
    if module.signatures:
        entry_points.add_signatures(exported, graph, module)
    else:
        entry_points.add_main(exported, graph, module)
    return exported


def _outbound(module: Module) -> tuple[Module, list[Tensor]]:
    """The copy that TensorFlow gets, and the constants taken out of it."""
    copy = Module(clone_function(module.graph, ""), gradients=module.gradients)
    if module.signatures:
        live = {node.name for node in module.graph.body.nodes if node not in module.housekeeping}
        live.update(value.node.name for value in module.feeds)
        copy.graph.body.nodes = [node for node in copy.graph.body.nodes if node.name in live]
    for function in module.functions:
        copy.functions.add(clone_function(function, function.name))
    bind_templates(copy, OPS)
    for function in copy.functions:
        # The importer renames functions, and drops those that nothing names.
        function.attrs[_ORIGINAL_NAME] = function.name
    nodes = copy.graph.body.nodes
    keep = Attributes({_KEPT_FUNCTIONS: tuple(FunctionRef(each.name) for each in copy.functions)})
    nodes.append(Node("NoOp", Names(node.name for node in nodes).fresh("keep"), attrs=keep))
    constants: list[Tensor] = []
    for function in copy.all_functions():
        for node in function.body.nodes:
            tensor = node.attrs.get("value") if node.op == "Const" else None
            if isinstance(tensor, Tensor) and (zeros := _stand_in(tensor)):
                node.attrs.update({"value": zeros, _CONSTANT_NUMBER: len(constants)})
                constants.append(tensor)
    return copy, constants


def _stand_in(tensor: Tensor) -> Tensor | None:
    sizes = [size or 0 for size in tensor.shape or ()]
    dtype = tensor.dtype.numpy
    if dtype is None or dtype.kind not in "fiu" or math.prod(sizes) <= _LARGE:
        return None
    return Tensor.of(np.broadcast_to(np.zeros((), dtype), sizes))


def _restore_functions(exported: Module, graph: Function, source: Module) -> None:
    names = {each.name: each.attrs.pop(_ORIGINAL_NAME) for each in exported.functions}
    holder = replace(exported, graph=graph)
    rename_functions(holder, names)
    exported.gradients = holder.gradients
    # The source's order is kept, as it decides the twin to fall back on.
    exported.functions = Library(holder.functions[each.name] for each in source.functions)
