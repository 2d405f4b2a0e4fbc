"""This module undoes the unrolling of Keras 3's TimeDistributed.

Keras writes a copy of the layer for each step, and stacks the results. Those copies become one,
whose batch axis holds all the steps.
"""

import numpy as np

from prelite_passes.ir import Block, Module, Node, Rewriter, Type, Value
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.ops.families import BROADCASTING, UNARY
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.emitter import Operand
from prelite_passes.rewrite.expr import Expr
from prelite_passes.streaming.dependence import NotStreamableError
from prelite_passes.streaming.sizes import Sizes, fixed

_WEIGHT_OPS = {
    *(*UNARY, *BROADCASTING, "Const", "ReadVariableOp", "Identity"),
    *("Reshape", "ExpandDims", "Squeeze", "Pack"),
}
"""Each copy may use these ops to read and prepare the weights."""
_SHAPE_OPERAND = {
    "Reshape": 1,
    "ResizeBilinear": 1,
    "ResizeNearestNeighbor": 1,
    "Conv2DBackpropInput": 0,
}
"""This gives the position of the operand that holds the result's shape."""


def merge_time_distributed(module: Module, sizes: Sizes) -> bool:
    """Merge the copies of each unrolled layer, and return whether there were any.

    The time analysis later proves that the merged copy does not mix the rows of its batch.
    """
    found = False
    with Rewriter(module, module.graph) as rewriter:
        for node in module.graph.body.nodes:
            if node.op == "Pack" and not node.attrs.get("axis") and len(node.inputs) > 1:
                b = Builder.before(node, rewriter, sizes.general_facts)
                try:
                    rewriter.replace(node, [_merged(node, sizes, b).value])
                except NotStreamableError:
                    continue
                found = True
    return found


def _merged(pack: Node, sizes: Sizes, b: Builder) -> Expr:
    """Build one copy that computes all operands of the Pack. Raise if they are not copies."""
    first, *others = pack.inputs
    cut, *nodes = found = _first_step_nodes(first, others[0], 1, sizes)
    if any(
        _first_step_nodes(first, v, step, sizes) != found for step, v in enumerate(others[1:], 2)
    ):
        raise NotStreamableError
    steps, batch, *rest = sizes.shape(cut.inputs[0])
    shapes = [sizes.shape(node.outputs[0]) for node in nodes]
    if steps != len(pack.inputs) or any(shape[:1] != (batch,) for shape in shapes):
        raise NotStreamableError
    for shape in rest, *(each[1:] for each in shapes):
        fixed(shape, "has a size")
    copies = {cut.output: b.reshape(cut.inputs[0], [-1, *rest])}
    for node, (_, *inner) in zip(nodes, shapes, strict=True):
        operands: list[Operand] = [copies.get(value, value) for value in node.inputs]
        if node.op == "Conv2DBackpropInput":
            operands[0] = [b.expr(operands[2]).size(0), *inner]
        elif node.op in _SHAPE_OPERAND:
            operands[1] = [-1, *inner] if node.op == "Reshape" else inner[:2]
        types = [Type(each.type.dtype) for each in node.outputs]
        results = b.unchecked(node.op, operands, types, **node.attrs.without("_output_shapes"))
        copies.update(zip(node.outputs, results, strict=True))
    return b.reshape(copies[first], [steps, -1, *sizes.shape(pack.output)[2:]])


def _first_step_nodes(first: Value, other: Value, step: int, sizes: Sizes) -> list[Node]:
    """Return the slice that takes step 0, followed by the nodes from it to `first`.

    Raise `NotStreamableError` unless `other` is the same computation on step `step`.
    """
    cuts, shared, duplicated = set(), set(), set()
    seen, pairs = set(), [(first, other)]
    while pairs:
        in_first, in_other = pair = pairs.pop()
        node, source = in_first.node, _sliced_sequence(in_first.node, 0, sizes)
        if in_first is in_other:
            shared.add(node)
        elif source and source is _sliced_sequence(in_other.node, step, sizes):
            cuts.add(node)
        elif in_first.index != in_other.index or not _are_equivalent(node, in_other.node, sizes):
            raise NotStreamableError
        elif pair not in seen:
            seen.add(pair)
            duplicated.add(node)
            pairs += zip(_data_operands(node), _data_operands(in_other.node), strict=True)
    if len(cuts) != 1:
        raise NotStreamableError
    dependent = dict.fromkeys(cuts)
    for node in in_execution_order(Block(nodes=sorted(duplicated, key=lambda each: each.name))):
        if any(value.node in dependent for value in _data_operands(node)):
            dependent[node] = None
        elif node.op not in _WEIGHT_OPS:
            raise NotStreamableError
    if shared & dependent.keys():  # The other copies would read step 0 too.
        raise NotStreamableError
    return list(dependent)


def _sliced_sequence(node: Node, step: int, sizes: Sizes) -> Value | None:
    """Return the sequence from which the node takes this step, or None if it does not."""
    if node.op != "StridedSlice" or node.attrs.get("shrink_axis_mask") != 1:
        return None
    bounds = [sizes.facts[value].listed() for value in node.inputs[1:]]
    is_step = all(bounds) and slice_key(node, *filter(None, bounds)) == (step,)
    return node.inputs[0] if is_step and sizes.rank(node.inputs[0]) > 2 else None


def _data_operands(node: Node) -> list[Value]:
    """Return the node's operands, without the one that holds its result's shape."""
    return [value for at, value in enumerate(node.inputs) if at != _SHAPE_OPERAND.get(node.op)]


def _are_equivalent(one: Node, other: Node, sizes: Sizes) -> bool:
    if one.op == other.op == "Const":
        return np.array_equal(one.attrs["value"].array, other.attrs["value"].array)
    if _structure(one) != _structure(other):
        return False
    return one.op not in _SHAPE_OPERAND or sizes.shape(one.output) == sizes.shape(other.output)


def _structure(node: Node) -> object:
    return node.op, dict(node.attrs), len(node.inputs)
