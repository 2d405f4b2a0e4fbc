"""Keeping a costly op from computing unread elements, such as the third gate of a GRU."""

import math

from prelite_passes.ir import Module, Node, Uses
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import is_static
from prelite_passes.ops.tfl import named
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.pipeline import Context
from prelite_passes.targets import Target

_COSTLY = named("logistic tanh")


@rewrites_graph(
    because="on Micro, one more op costs less than computing elements that nothing reads"
)
def slice_before_activations(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    """Where only slices read a float activation, and leave some of it out, slice its operand."""
    if not target.table.has_arena:
        return 0
    count = 0
    for function in module.functions:
        uses, names = Uses(function), Names(node.name for node in function.body.nodes)
        partly_read = {node for node in function.body.nodes if _is_partly_read(node, uses)}
        nodes = []
        for node in function.body.nodes:
            if node.op == "tfl.slice" and (activation := node.inputs[0].node) in partly_read:
                operands, name = [*activation.inputs, *node.inputs[1:]], names.fresh(node.name)
                part = tensors.new_operator(node.op, name, operands, node.output.type)
                nodes.append(part.node)
                node.op, node.inputs = activation.op, [part]
            if node not in partly_read:
                nodes.append(node)
        function.body.nodes = nodes
        count += len(partly_read)
    return count


def _is_partly_read(node: Node, uses: Uses) -> bool:
    if node.op not in _COSTLY or not tensors.is_float(node.output) or uses.is_returned(node.output):
        return False
    readers = uses.readers(node.output)
    if not readers or any(each.op != "tfl.slice" for each in readers):
        return False
    values = [node.output, *(each.output for each in readers)]
    whole, *parts = (math.prod(tensors.default_shape(value)) for value in values)
    return all(is_static(value.type.shape) for value in values) and sum(parts) < whole
