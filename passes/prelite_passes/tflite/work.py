"""Estimating how much each op of a TFLite file computes, and what a delegate leaves to the CPU."""

import math
from collections import defaultdict

from prelite_passes.ir import Module, Node
from prelite_passes.ir.tfl import lstm, opcodes, tensors
from prelite_passes.targets.table import RuntimeTable, Support

PRODUCTS_PER_COPY = 16
"""About how many multiplications of a matrix product take as long as copying one element."""

_OUTPUT_CHANNEL_AXES = {
    "tfl.conv_2d": 0,
    "tfl.conv_3d": 4,
    "tfl.depthwise_conv_2d": 3,
    "tfl.fully_connected": 0,
}
"""For each layer, the axis of its weights that runs over the output channels."""
_TRANSPOSED_CONVOLUTIONS = "tfl.transpose_conv", "tfl.conv_3d_transpose"


def work_of(node: Node) -> int:
    """Count the node's multiplications, or else the elements of its largest tensor.

    An open size counts as 1.
    """
    shapes = [tensors.default_shape(value) for value in node.inputs]
    results = max((math.prod(tensors.default_shape(each)) for each in node.outputs), default=0)
    if (axis := _OUTPUT_CHANNEL_AXES.get(node.op)) is not None and len(shapes[1]) > axis:
        return results * math.prod(shapes[1]) // max(1, shapes[1][axis])
    if node.op in _TRANSPOSED_CONVOLUTIONS:
        return math.prod(shapes[2][:-1]) * math.prod(shapes[1])
    if node.op == "tfl.batch_matmul" and len(shapes[0]) > 1:
        return results * shapes[0][-2 if node.attrs.get("adj_x") else -1]
    if node.op == opcodes.FUSED_LSTM:
        weights = sum(math.prod(shapes[at]) for at in (*lstm.KERNELS, *lstm.RECURRENT_KERNELS))
        return math.prod(shapes[0][:-1]) * weights
    computed = (value for value in node.inputs if not tensors.is_constant(value))
    return max([results, *(math.prod(tensors.default_shape(each)) for each in computed)])


def share_left_to_the_cpu(module: Module, table: RuntimeTable) -> float:
    """Return the share of the file's work that the delegate leaves. A loop's body counts once."""
    total = delegated = 0
    for function in module.functions:
        nodes = [node for node in opcodes.operators(function) if not _widens_weights(node)]
        total += sum(map(work_of, nodes))
        delegated += sum(map(work_of, _delegated_ops(nodes, table)))
    return 1 - delegated / total if total else 0.0


def _widens_weights(node: Node) -> bool:
    return node.op == opcodes.DEQUANTIZE and tensors.is_constant(node.inputs[0])


def _delegated_ops(nodes: list[Node], table: RuntimeTable) -> list[Node]:
    """Return the nodes that the delegate runs.

    LiteRT cuts a subgraph into parts that the delegate and the CPU run in turns. The delegate gets
    only one of its parts, the one with the most ops.
    """
    is_taken = {node: table.verdict(node).support < Support.REFUSED for node in nodes}
    turns, parts = dict[Node, int](), defaultdict[int, list[Node]](list)
    for node in nodes:
        earliest = max((turns.get(value.node, 0) for value in node.inputs), default=0)
        has_the_turn = (earliest % 2 == 0) == (is_taken[node] == is_taken[nodes[0]])
        turns[node] = earliest + (not has_the_turn)
        if is_taken[node]:
            parts[turns[node]].append(node)
    return max(parts.values(), key=len, default=[])
