"""How often each node of a function is used, kept up to date while rules replace nodes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Block, Function, Node, Rewriter, Value, walk
from prelite_passes.ir.traversal import nested_blocks, sinks


class UseCounts:
    """Counts only the uses by live nodes, since a rule leaves the nodes that it bypassed in place.

    An operand is one use. So is being a result, an anchor, a node with effects or the target of
    a control edge, and such a use is never taken back.
    """

    def __init__(self, function: Function, rewriter: Rewriter, analysis: Analysis) -> None:
        self._rewriter = rewriter
        self._effects = analysis.effects
        self._anchors = anchors = analysis.module.anchors
        self._of_values: Counter[Value] = Counter()
        self._of_nodes: Counter[Node] = Counter()
        self._pinned: set[Node] = set()
        self._counted_operands: dict[Node, list[Value]] = {}
        """The operands whose uses are counted, for each live node.

        A replaced node has an empty list.
        """
        blocks = list(nested_blocks(function.blocks))
        # Any node of a graph can be fetched if the graph does not say which ones are.
        keeps_all = function is analysis.module.graph and not anchors
        kept = sinks(function.body) if keeps_all else []
        kept += [node for node in walk(function) if node in anchors or self._effects.of(node)]
        kept += [node for block in blocks for node in block.control_results]
        self._add([value for block in blocks for value in block.results], kept)

    def __getitem__(self, node: Node) -> int:
        """The number of uses of all the node's results together. It is 0 for a dead node."""
        return self._of_nodes[node]

    def freed_with(self, node: Node, still_read: Iterable[Value]) -> list[Node]:
        """Return the nodes that would die if `node` were replaced by ops that read `still_read`."""
        kept, left = {value.node for value in still_read}, dict[Node, int]()
        freed, pending = [node], list(self._counted_operands.get(node, ()))
        while pending:
            source = self._rewriter.current(pending.pop()).node
            left[source] = left.get(source, self[source]) - 1
            if not left[source] and source not in kept:
                freed.append(source)
                pending += self._counted_operands.get(source, ())
        return freed

    def note_replacement(self, node: Node, new_nodes: Sequence[Node]) -> None:
        """Update the counts. Call this right after the rewriter has replaced `node`."""
        if not self[node]:
            return
        operands, self._counted_operands[node] = self._counted_operands[node], []
        kept = list(filter(self._effects.of, new_nodes))
        if node in self._anchors:  # It stays, as a copy of the new results.
            self._counted_operands[node] = list(node.inputs)
            self._add(node.inputs, [*kept, *node.controls])
        else:
            if node in self._pinned:  # What waited for it now waits for these.
                kept += sinks(Block(nodes=list(new_nodes))) or [each.node for each in node.inputs]
            for old in node.outputs:
                if count := self._of_values.pop(old, 0):
                    self._add([new := self._rewriter.current(old)], ())
                    self._count(new, count - 1)
            self._add((), kept)
        self._remove(operands)

    def _count(self, value: Value, change: int) -> None:
        self._of_values[value] += change
        self._of_nodes[value.node] += change

    def _add(self, values: Iterable[Value], pinned: Iterable[Node]) -> None:
        """Count these uses, and the uses by each node that they make live."""
        pending: list[Value | Node] = [*values, *pinned]
        while pending:
            if isinstance(used := pending.pop(), Value):
                self._count(value := self._rewriter.current(used), 1)
                node = value.node
            elif (node := used) not in self._pinned:
                self._pinned.add(node)
                self._of_nodes[node] += 1
            if node not in self._counted_operands:
                self._counted_operands[node] = list(node.inputs)
                pending += [*node.inputs, *node.controls]

    def _remove(self, values: Iterable[Value]) -> None:
        """Take back these uses, and the uses by each node that dies with them."""
        pending = list(values)
        while pending:
            self._count(value := self._rewriter.current(pending.pop()), -1)
            if not self[value.node]:
                pending += self._counted_operands.pop(value.node)
