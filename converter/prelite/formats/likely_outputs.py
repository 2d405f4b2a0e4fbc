"""Guessing which nodes of a training graph are the model's outputs. It only serves a hint."""

from collections.abc import Collection, Sequence

from prelite_passes.ir import DType, Module, Node
from prelite_passes.ir.opcodes import PLACEHOLDERS, VARIABLES
from prelite_passes.ir.traversal import Uses, ancestors, in_execution_order

_LOSSES = ("entropy", "logistic_loss")
_SWEEPS = 3
"""Each further sweep carries what is known once more around the graph's loops."""


def likely_outputs(module: Module) -> list[str]:
    """The nodes that use the most weights and, of those, the fewest placeholders.

    A loss or an accuracy needs the labels too, and so has one placeholder more.
    """
    training: set[Node] = set()
    for node in (order := in_execution_order(module.graph.body)):
        writes = node.op.startswith(("Assign", "Apply", "ResourceApply"))
        is_gradient = any(part.startswith("gradients") for part in node.name.split("/"))
        if writes or is_gradient or any(value.node in training for value in node.inputs):
            training.add(node)
    nodes = [node for node in order if node not in training]
    weights, inputs = _sources(nodes, VARIABLES), _sources(nodes, PLACEHOLDERS)
    uses = Uses(module.graph)
    ranks = {
        node: (weights[node].bit_count(), -inputs[node].bit_count())
        for node in nodes
        if inputs[node] and _is_result(node, uses)
    }
    best = max(ranks.values(), default=None)
    group = [node for node, rank in ranks.items() if rank == best]
    inner = ancestors(value.node for node in group for value in node.inputs)
    return [node.name for node in group if node not in inner]


def _sources(nodes: Sequence[Node], ops: Collection[str]) -> dict[Node, int]:
    """Map each node to a mask with one bit for each node of `ops` that it is computed from."""
    masks = {node: 1 << at for at, node in enumerate(each for each in nodes if each.op in ops)}
    for node in list(nodes) * _SWEEPS:
        for value in node.inputs:
            masks[node] = masks.get(node, 0) | masks.get(value.node, 0)
    return {node: masks.get(node, 0) for node in nodes}


def _is_result(node: Node, uses: Uses) -> bool:
    """Whether the node gives floats, and is not what a loss starts with."""
    if not node.outputs or not isinstance(dtype := node.outputs[0].type.dtype, DType):
        return False
    readers = uses.readers(node.outputs[0])
    is_flattened = node.op == "Reshape" and any("CrossEntropy" in each.op for each in readers)
    is_in_loss = node.op == "Log" or any(word in node.name.lower() for word in _LOSSES)
    return dtype.is_floating and not is_flattened and not is_in_loss
