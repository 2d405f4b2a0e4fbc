"""Replacing nodes in bulk: edits are collected, then applied in one sweep."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Self

from prelite_passes.errors import PreliteError
from prelite_passes.ir.attributes import Attributes
from prelite_passes.ir.builder import Builder  # noqa: TID251
from prelite_passes.ir.graph import ARGUMENT, Block, Node, Value
from prelite_passes.ir.module import Function, Module
from prelite_passes.ir.names import Names
from prelite_passes.ir.node_list import NodeList
from prelite_passes.ir.opcodes import FRAME_OPS, SWITCHES
from prelite_passes.ir.traversal import nested_blocks, sinks, walk


class Rewriter:
    """Edits one function. The edits are applied when its `with` block ends."""

    def __init__(self, module: Module, function: Function) -> None:
        self._function = function
        self._anchors = module.anchors
        self._inserted: dict[Node, NodeList] = {}
        self._ties: dict[Node, list[Node]] = {}
        self._values: dict[Value, Value] = {}
        self._stand_ins: dict[Node, Sequence[Node]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.apply()

    @cached_property
    def names(self) -> Names:
        function = self._function
        arguments = [value.node for value in function.arguments]
        return Names(node.name for node in (*arguments, *walk(function)))

    @cached_property
    def has_frames(self) -> bool:
        """Whether the function uses TensorFlow 1 control flow."""
        return any(node.op in FRAME_OPS for node in walk(self._function))

    def before(self, node: Node) -> NodeList:
        """Return the list of new nodes that will be inserted just before `node`."""
        if node not in self._inserted:
            # Released passes may call the methods of the untyped builder on it.
            self._inserted[node] = Builder(self.names, node.name, node.device, node.location)
        return self._inserted[node]

    def redirect(self, old: Value, new: Value) -> None:
        """Make every reader of `old`, new nodes too, read `new`."""
        self._values[old] = new

    def replace(self, node: Node, values: Sequence[Value]) -> None:
        """Put what was built before `node` in its place, under its control dependencies."""
        made = self.before(node)
        if gates := self.gates(node):
            new = set(made.nodes)
            values = [v if v.node in new else made.identity(v) for v in values]
            gate(made.nodes, gates)
        stand_ins = sinks(Block(nodes=made.nodes)) or [value.node for value in node.inputs]
        self.substitute(node, values, stand_ins)

    def gates(self, node: Node) -> list[Node]:
        """Return the nodes that the replacement of `node` must wait for."""
        if not self.has_frames:
            return list(node.controls)
        # An operand ties a node to a loop's frame, or to one side of a Switch.
        made = NodeList(self.names, node.name, node.device, node.location)
        values = [made.identity(v) if v.node.op in SWITCHES else v for v in node.inputs]
        self._ties[node] = made.nodes
        return [*node.controls, *(value.node for value in values if value.node.op != ARGUMENT)]

    def substitute(self, node: Node, values: Sequence[Value], stand_ins: Sequence[Node]) -> None:
        """Remove `node`. Its readers get `values`, and what waited for it waits for `stand_ins`."""
        if node in self._anchors:
            self._forward(node, values, stand_ins)
            return
        self._values.update(zip(node.outputs, values, strict=True))
        self._stand_ins[node] = [each for each in stand_ins if each.op != ARGUMENT]

    def _forward(self, node: Node, values: Sequence[Value], stand_ins: Sequence[Node]) -> None:
        """Turn a node that is known by name into an identity, so that its name stays."""
        node.op = {0: "NoOp", 1: "Identity"}.get(len(values), "IdentityN")
        node.inputs = list(values)
        node.attrs, node.origin, node.regions = Attributes(), None, ()
        known = {value.node for value in values}
        node.controls = [n for n in stand_ins if n not in known and n.op != ARGUMENT]

    def apply(self) -> None:
        inserted, removed = self._inserted, self._stand_ins
        if not (inserted or removed or self._values):
            return
        for block in nested_blocks(self._function.blocks):
            nodes: list[Node] = []
            pending = block.nodes[::-1]
            while pending:  # A new node may have been replaced in its turn.
                if (node := pending.pop()) in inserted:
                    pending += [node, *inserted.pop(node).nodes[::-1], *self._ties.get(node, ())]
                elif node not in removed:
                    nodes.append(node)
            block.nodes = nodes
            for node in nodes:
                node.inputs = self._current_values(node.inputs)
                if node.controls:
                    node.controls = () if block.ordered else self._current_nodes(node.controls)
            block.results = self._current_values(block.results)
            block.control_results = self._current_nodes(block.control_results)

    def _current_values(self, values: list[Value]) -> list[Value]:
        replaced = self._values
        return [self.current(value) if value in replaced else value for value in values]

    def current(self, value: Value) -> Value:
        """Return the value that replaces `value` after the edits so far."""
        passed = []
        while value in self._values:
            passed.append(value)
            value = self._values[value]
            if len(passed) > len(self._values):
                raise PreliteError("nodes depend on each other in a cycle", self._function.where())
        self._values.update(dict.fromkeys(passed, value))
        return value

    def _current_nodes(self, nodes: Iterable[Node]) -> list[Node]:
        seen: dict[Node, None] = {}
        pending = list(nodes)[::-1]
        while pending:
            if (node := pending.pop()) not in seen:
                seen[node] = None
                pending += reversed(self._stand_ins.get(node, ()))
        return [node for node in seen if node not in self._stand_ins]


def gate(nodes: Sequence[Node], gates: Sequence[Node]) -> None:
    """Make all of `nodes` wait for `gates`. Only those that depend on no other one get an edge."""
    members = set(nodes)
    for node in nodes:
        inside = [value.node in members for value in node.inputs]
        if not any(inside) and members.isdisjoint(node.controls):
            node.wait_for(gates)
