"""Making one copy of a layer out of the one for each step that Keras 3's TimeDistributed writes."""

import numpy as np

from prelite_passes.ir import Block, Builder, Module, Node, Rewriter, Type, Value
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.ops.families import BROADCASTING, UNARY
from prelite_passes.streaming.dependence import NotStreamableError
from prelite_passes.streaming.probe import Probe

_WEIGHT_OPS = {
    *(*UNARY, *BROADCASTING, "Const", "ReadVariableOp", "Identity"),
    *("Reshape", "ExpandDims", "Squeeze", "Pack"),
}
"""Each step reads and prepares the weights by itself."""
_SHAPE_OPERAND = {
    "Reshape": 1,
    "ResizeBilinear": 1,
    "ResizeNearestNeighbor": 1,
    "Conv2DBackpropInput": 0,
}
"""Where these ops are given their result's shape."""


def merge_time_distributed(module: Module, probe: Probe) -> bool:
    """Whether there were any. The timeline then proves that the copy keeps its rows apart."""
    found = False
    with Rewriter(module, module.graph) as rewriter:
        for node in module.graph.body.nodes:
            if node.op == "Pack" and not node.attrs.get("axis") and len(node.inputs) > 1:
                try:
                    rewriter.replace(node, [_merged(node, probe, rewriter.before(node))])
                except NotStreamableError:
                    continue
                found = True
    return found


def _merged(pack: Node, probe: Probe, b: Builder) -> Value:
    first, *others = pack.inputs
    cut, *nodes = found = _first_step_nodes(first, others[0], 1, probe)
    if any(
        _first_step_nodes(first, v, step, probe) != found for step, v in enumerate(others[1:], 2)
    ):
        raise NotStreamableError
    steps, batch, *rest = probe.shape(cut.inputs[0])
    shapes = [probe.shape(node.outputs[0]) for node in nodes]
    if steps != len(pack.inputs) or any(shape[:1] != (batch,) for shape in shapes):
        raise NotStreamableError
    copies = {cut.output: b.op("Reshape", cut.inputs[0], [-1, *rest])}
    for node, (_, *sizes) in zip(nodes, shapes, strict=True):
        operands = [copies.get(value, value) for value in node.inputs]
        if node.op == "Conv2DBackpropInput":
            operands[0] = b.vector([b.size(operands[2], 0, None), *sizes])
        elif node.op in _SHAPE_OPERAND:
            operands[1] = b.value([-1, *sizes] if node.op == "Reshape" else sizes[:2])
        types = [Type(each.type.dtype) for each in node.outputs]
        copy = b.node(node.op, operands, types, **node.attrs.without("_output_shapes"))
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    return b.op("Reshape", copies[first], [steps, -1, *probe.shape(pack.output)[2:]])


def _first_step_nodes(first: Value, other: Value, step: int, probe: Probe) -> list[Node]:
    """The slice that takes step 0, then the ops from it to `first`, if `other` is their like."""
    cuts, shared, duplicated = set(), set(), set()
    seen, pairs = set(), [(first, other)]
    while pairs:
        in_first, in_other = pair = pairs.pop()
        node, source = in_first.node, _sliced_sequence(in_first.node, 0, probe)
        if in_first is in_other:
            shared.add(node)
        elif source and source is _sliced_sequence(in_other.node, step, probe):
            cuts.add(node)
        elif in_first.index != in_other.index or not _are_equivalent(node, in_other.node, probe):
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
    if shared & dependent.keys():  # Every step reads the first.
        raise NotStreamableError
    return list(dependent)


def _sliced_sequence(node: Node, step: int, probe: Probe) -> Value | None:
    """That of which the node takes this step."""
    if node.op != "StridedSlice" or node.attrs.get("shrink_axis_mask") != 1:
        return None
    bounds = [probe.facts[value].listed() for value in node.inputs[1:]]
    is_step = all(bounds) and slice_key(node, *filter(None, bounds)) == (step,)
    return node.inputs[0] if is_step and len(probe.shape(node.inputs[0])) > 2 else None


def _data_operands(node: Node) -> list[Value]:
    return [value for at, value in enumerate(node.inputs) if at != _SHAPE_OPERAND.get(node.op)]


def _are_equivalent(one: Node, other: Node, probe: Probe) -> bool:
    if one.op == other.op == "Const":
        return np.array_equal(one.attrs["value"].array, other.attrs["value"].array)
    if _structure(one) != _structure(other):
        return False
    return one.op not in _SHAPE_OPERAND or probe.shape(one.output) == probe.shape(other.output)


def _structure(node: Node) -> object:
    return node.op, dict(node.attrs), len(node.inputs)
