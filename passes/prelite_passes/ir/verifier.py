"""The invariants that hold before and after every pass."""

from prelite_passes.errors import PreliteError
from prelite_passes.ir.module import Function, Module
from prelite_passes.ir.traversal import nested_blocks


def verify(module: Module) -> None:
    for function in module.all_functions():
        _verify_function(function)
    if lost := module.anchors.difference(module.graph.body.nodes):
        raise PreliteError(f"node '{min(node.name for node in lost)}' is gone from the graph")


def _verify_function(function: Function) -> None:
    blocks = list(nested_blocks(function.blocks))
    nodes = [node for block in blocks for node in block.nodes]
    defined = {*nodes, *(value.node for block in blocks for value in block.arguments)}
    for node in nodes:
        for value in node.inputs:
            if value.node not in defined:
                raise PreliteError(
                    f"its input '{value.node.name}' names no node", function.where(node)
                )
        if node.controls and not defined.issuperset(node.controls):
            raise PreliteError("a control input names no node", function.where(node))
    for block in blocks:
        if not defined.issuperset([*(v.node for v in block.results), *block.control_results]):
            raise PreliteError("a result names no node", function.where())
    has_one_exit = len(function.blocks) == 1 and not function.is_declaration
    if has_one_exit and len(function.body.results) != len(function.results):
        raise PreliteError(
            f"it returns {len(function.body.results)} values but declares {len(function.results)}",
            function.where(),
        )
