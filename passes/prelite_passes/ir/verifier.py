"""The invariants that hold before and after every pass."""

from prelite_passes.errors import PreliteError
from prelite_passes.ir.definitions import OpRegistry
from prelite_passes.ir.graph import Node
from prelite_passes.ir.module import Function, Module
from prelite_passes.ir.op_check import find_fault
from prelite_passes.ir.traversal import nested_blocks, walk


def verify(module: Module) -> None:
    for function in module.all_functions():
        _verify_function(function)
    if lost := module.anchors.difference(module.graph.body.nodes):
        raise PreliteError(f"node '{min(node.name for node in lost)}' is gone from the graph")


class NewNodes:
    """Checks each node that a pass creates against its op's definition, once."""

    def __init__(self, module: Module, ops: OpRegistry) -> None:
        self._module = module
        self._ops = ops
        self._seen = {node for _, node in self._unread()}

    def verify(self) -> None:
        unread = self._unread()
        for function, node in unread:
            definition = None if node in self._seen else self._ops.get(node.op)
            if definition and (fault := find_fault(node, definition)):
                raise PreliteError(f"this {node.op} is malformed: {fault}", function.where(node))
        self._seen = {node for _, node in unread}

    def _unread(self) -> list[tuple[Function, Node]]:
        """Return the nodes that were not read from a file."""
        return [
            (function, node)
            for function in self._module.all_functions()
            for node in walk(function)
            if node.origin is None and node.attrs.source is None
        ]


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
