"""Copying nodes, functions and modules."""

from collections.abc import Iterable
from dataclasses import replace

from prelite_passes.ir.graph import Block, Node, Value
from prelite_passes.ir.module import Function, Library, Module


class Cloner:
    """Copies nodes. A copy still reads any original that is neither copied nor in `values`."""

    def __init__(self, values: dict[Value, Value] | None = None) -> None:
        self.values = values or {}
        self.nodes: dict[Node, Node] = {}
        self._unlinked: list[Node] = []
        self._unlinked_blocks: list[Block] = []

    def clone_nodes(self, nodes: Iterable[Node]) -> list[Node]:
        copies = [self._node(node) for node in nodes]
        self._link()
        return copies

    def clone_blocks(self, blocks: Iterable[Block]) -> list[Block]:
        copies = [self._block(block) for block in blocks]
        self._link()
        return copies

    def _node(self, node: Node) -> Node:
        copy = Node(
            node.op, node.name, (), (), node.attrs.copy(), node.device, node.origin, node.location
        )
        copy.inputs, copy.controls = node.inputs, node.controls
        for value in node.outputs:
            self.values[value] = new = Value(copy, value.index, value.type, value.port)
            copy.outputs.append(new)
        if node.regions:
            copy.regions = [[self._block(block) for block in region] for region in node.regions]
        self.nodes[node] = copy
        self._unlinked.append(copy)
        return copy

    def _block(self, block: Block) -> Block:
        copy = replace(
            block,
            arguments=[self._node(value.node).output for value in block.arguments],
            nodes=[self._node(node) for node in block.nodes],
        )
        self._unlinked_blocks.append(copy)
        return copy

    def _link(self) -> None:
        # Linking is a second step, because an operand may be listed after its reader.
        values, nodes = self.values, self.nodes
        for node in self._unlinked:
            node.inputs = [values.get(value, value) for value in node.inputs]
            if node.controls:
                node.controls = tuple(nodes.get(control, control) for control in node.controls)
        for block in self._unlinked_blocks:
            block.results = [values.get(value, value) for value in block.results]
            block.control_results = [nodes.get(node, node) for node in block.control_results]
        self._unlinked, self._unlinked_blocks = [], []


def clone_function(function: Function, name: str, cloner: Cloner | None = None) -> Function:
    """Return a private copy, which is not yet in any library."""
    return replace(
        function,
        name=name,
        blocks=(cloner or Cloner()).clone_blocks(function.blocks),
        results=[replace(result, attrs=result.attrs.copy()) for result in function.results],
        attrs=function.attrs.copy(),
        public=False,
    )


def clone_module(module: Module) -> tuple[Module, Cloner]:
    """Copy a module that has only functions. The cloner maps each node and value to its copy."""
    cloner = Cloner()
    functions = Library(
        replace(clone_function(each, each.name, cloner), public=each.public)
        for each in module.functions
    )
    return Module(clone_function(module.graph, ""), functions, origin=module.origin), cloner
