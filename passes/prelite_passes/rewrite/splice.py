"""Putting a copy of a block in the place of a node, with the order of effects kept."""

from collections.abc import Sequence

from prelite_passes.analysis.effects import Effects
from prelite_passes.ir import Block, Node, Rewriter, Value
from prelite_passes.ir.clone import Cloner
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.opcodes import SWITCHES
from prelite_passes.ir.rewriter import gate
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ops.effects import Effect


class Splicer:
    def __init__(self, rewriter: Rewriter, effects: Effects) -> None:
        self._rewriter = rewriter
        self._effects = effects
        self._orders: dict[Block, list[Node]] = {}

    def splice(
        self, node: Node, body: Block, operands: Sequence[Value], *, ordered: bool, fenced: bool
    ) -> list[Node]:
        """Replace `node` by `body`, and return the copied nodes.

        `ordered` tells the kind of block that `node` is in. In an unordered one, `fenced` keeps
        what a call guarantees: it starts after all of its operands, and ends after all its effects.
        """
        made = self._rewriter.before(node)
        if body not in self._orders:
            self._orders[body] = in_execution_order(body)
        cloner = Cloner(dict(zip(body.arguments, operands, strict=True)))
        copies = cloner.clone_nodes(self._orders[body])
        for copy in copies:
            self._adapt(copy, node)
        results = [cloner.values.get(value, value) for value in body.results]
        if body.ordered and not ordered:
            chain_effects(copies, self._effects)
        if ordered or not fenced:
            made.nodes += copies
            self._rewriter.replace(node, results)
            return copies
        ready = [made.identity(v) if v.node.op in SWITCHES else v for v in node.inputs]
        start = list(dict.fromkeys([*node.controls, *(v.node for v in ready)]))
        start = self._joined(node, [each for each in start if each.op != ARGUMENT])
        gate(copies, start)
        made.nodes += copies
        required = {cloner.nodes.get(each) for each in body.control_results}
        effects = [c for c in copies if c in required or self._effects.of(c) != Effect.NONE]
        end = self._joined(node, effects or start)
        copied = set(copies)
        for position, value in enumerate(results):
            if effects or (end and value.node not in copied):
                results[position] = made.identity(value)
                results[position].node.wait_for(end)
        self._rewriter.substitute(node, results, end)
        return copies

    def _joined(self, node: Node, nodes: list[Node]) -> list[Node]:
        """Join many nodes in one NoOp, so that m waiters need m + n control edges and not m * n."""
        if len(nodes) < 2:
            return nodes
        join = self._rewriter.before(node).node("NoOp", (), ())
        join.wait_for(nodes)
        return [join]

    def _adapt(self, copy: Node, call: Node) -> None:
        if copy.name or call.name:
            name = "/".join(filter(None, (call.name, copy.name or copy.op)))
            copy.name = self._rewriter.names.fresh(name)
        copy.device = copy.device or call.device
        if copy.controls:
            copy.controls = [control for control in copy.controls if control.op != ARGUMENT]
        if "_class" in copy.attrs:
            del copy.attrs["_class"]
        if copy.op.endswith("Enter") and "frame_name" in copy.attrs:
            copy.attrs["frame_name"] = f"{call.name}/{copy.attrs['frame_name']}"


def chain_effects(nodes: Sequence[Node], effects: Effects) -> list[Node]:
    """Turn program order into control dependencies. Returns the last node that writes, if any."""
    write: list[Node] = []
    reads: list[Node] = []
    for node in nodes:
        effect = effects.of(node)
        if effect == Effect.WRITES:
            node.wait_for([*write, *reads])
            write, reads = [node], []
        elif effect == Effect.READS:
            node.wait_for(write)
            reads.append(node)
    return write
