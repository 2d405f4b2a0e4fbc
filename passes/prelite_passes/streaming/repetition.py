"""Making one copy of a layer out of the one for each step that Keras 3's TimeDistributed writes."""

import numpy as np

from prelite_passes.ir import Builder, Module, Node, Rewriter, Type, Value
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.ops.families import BROADCASTING, UNARY
from prelite_passes.streaming.probe import Probe
from prelite_passes.streaming.timing import TangledError

_MOST_NODES = 200
"""Of one step, in a chain."""
_OF_WEIGHTS = (
    UNARY | BROADCASTING | {"ReadVariableOp", "Identity", "Reshape", "ExpandDims", "Squeeze"}
)


def merge_repetitions(module: Module, probe: Probe) -> bool:
    """Whether there were any. The timeline then proves that the copy keeps its rows apart."""
    found = False
    with Rewriter(module, module.graph) as rewriter:
        for node in module.graph.body.nodes:
            if node.op == "Pack" and not node.attrs.get("axis") and len(node.inputs) > 1:
                try:
                    rewriter.replace(node, [_merged(node, probe, rewriter.before(node))])
                except TangledError:
                    continue
                found = True
    return found


def _merged(pack: Node, probe: Probe, b: Builder) -> Value:
    (source, first), *others = (_chain(v, step, probe) for step, v in enumerate(pack.inputs))
    for own_source, chain in others:
        if own_source is not source or len(chain) != len(first):
            raise TangledError
        if not all(_alike(*pair, probe) for pair in zip(first, chain, strict=True)):
            raise TangledError
    steps, batch, *rest = probe.shape(source)
    shapes = [probe.shape(node.outputs[0]) for node in first]
    if steps != len(pack.inputs) or any(shape[:1] != (batch,) for shape in shapes):
        raise TangledError
    value = b.op("Reshape", source, [-1, *rest])
    for node, shape in zip(first, shapes, strict=True):
        operands = [b.value([-1, *shape[1:]])] if node.op == "Reshape" else node.inputs[1:]
        types = [Type(each.type.dtype) for each in node.outputs]
        attrs = dict(node.attrs.without("_output_shapes"))
        value = b.node(node.op, [value, *operands], types, **attrs).outputs[0]
    return b.op("Reshape", value, [steps, -1, *probe.shape(pack.output)[2:]])


def _chain(last: Value, step: int, probe: Probe) -> tuple[Value, list[Node]]:
    """The sequence that this step comes from, and the ops on the way, by their first operands."""
    chain: list[Node] = []
    while (node := last.node).inputs and not last.index and len(chain) < _MOST_NODES:
        if node.op == "StridedSlice" and node.attrs.get("shrink_axis_mask") == 1:
            if slice_key(node, *map(probe.listed, node.inputs[1:])) != (step,):
                break
            if len(probe.shape(node.inputs[0])) > 2:
                return node.inputs[0], chain[::-1]
        chain.append(node)
        last = node.inputs[0]
    raise TangledError


def _alike(one: Node, other: Node, probe: Probe) -> bool:
    if _outline(one) != _outline(other):
        return False
    if one.op == "Reshape":
        return probe.shape(one.output) == probe.shape(other.output)
    return all(map(_same, one.inputs[1:], other.inputs[1:]))


def _same(one: Value, other: Value) -> bool:
    """Each step reads the weights by itself."""
    a, b = one.node, other.node
    if a.op == b.op == "Const" and a is not b:
        return np.array_equal(a.attrs["value"].array, b.attrs["value"].array)
    return one is other or (
        a.op in _OF_WEIGHTS and _outline(a) == _outline(b) and all(map(_same, a.inputs, b.inputs))
    )


def _outline(node: Node) -> object:
    return node.op, dict(node.attrs), len(node.inputs)
