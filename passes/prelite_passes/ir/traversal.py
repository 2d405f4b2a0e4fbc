"""Walks over nodes. No walk recurses along edges, since chains can be 100,000 nodes long."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from prelite_passes.ir.graph import Block, Node, Value
from prelite_passes.ir.module import Function


def nested_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield these blocks, and then those in the regions of their nodes, outermost first."""
    pending = list(blocks)
    for block in pending:
        yield block
        pending += [b for node in block.nodes if node.regions for r in node.regions for b in r]


def walk(function: Function) -> list[Node]:
    """Return every node of a function, including those in regions."""
    return [node for block in nested_blocks(function.blocks) for node in block.nodes]


def operands(node: Node) -> list[Value]:
    """The node's inputs, and every value that its regions use."""
    if not node.regions:
        return node.inputs
    values = list(node.inputs)
    for block in nested_blocks(block for region in node.regions for block in region):
        values += block.results
        values += [value for inner in block.nodes for value in inner.inputs]
    return values


def dependencies(node: Node) -> list[Node]:
    return [*(value.node for value in operands(node)), *node.controls]


def ancestors(
    roots: Iterable[Node], edges: Callable[[Node], Iterable[Node]] = dependencies
) -> set[Node]:
    """The roots and all that they depend on."""
    found = set(roots)
    pending = list(found)
    while pending:
        for node in edges(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def in_execution_order(block: Block) -> list[Node]:
    """The nodes, each after those that it depends on, and otherwise as listed.

    A cycle is cut at the edge that closes it.
    """
    if block.ordered:
        return list(block.nodes)
    unvisited = set(block.nodes)
    order: list[Node] = []
    for root in block.nodes:
        if root not in unvisited:
            continue
        unvisited.remove(root)
        stack = [(root, iter(dependencies(root)))]
        while stack:
            for node in stack[-1][1]:
                if node in unvisited:
                    unvisited.remove(node)
                    stack.append((node, iter(dependencies(node))))
                    break
            else:
                order.append(stack.pop()[0])
    return order


class Uses:
    """A snapshot of who reads each value of a function, and who waits for each node."""

    def __init__(self, function: Function) -> None:
        self._readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self._returned: set[Value] = set()
        self._awaited: set[Node] = set()
        for block in nested_blocks(function.blocks):
            self._returned.update(block.results)
            self._awaited.update(block.control_results)
            for node in block.nodes:
                self._awaited.update(node.controls)
                for value in node.inputs:
                    self._readers[value].append(node)

    def readers(self, value: Value) -> list[Node]:
        """Return the nodes that read `value`, each once for every operand in which it does."""
        return self._readers.get(value, [])

    def is_returned(self, value: Value) -> bool:
        return value in self._returned

    def is_used(self, value: Value) -> bool:
        return value in self._readers or value in self._returned

    def is_awaited(self, node: Node) -> bool:
        return node in self._awaited


def sinks(block: Block) -> list[Node]:
    """The nodes that nothing in the block reads or waits for."""
    consumed = {dependency for node in block.nodes for dependency in dependencies(node)}
    return [node for node in block.nodes if node not in consumed]
