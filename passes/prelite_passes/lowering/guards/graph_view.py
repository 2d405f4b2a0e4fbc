"""A function as the converter's optimizer will see it, and the edits that a guard can make."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Array, Node, Rewriter, Value
from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.ops.facts import Dim
from prelite_passes.ops.families import REDUCTIONS, UNARY
from prelite_passes.ops.operators import OPERATORS
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr

SUMS = frozenset({"Add", "AddV2", "BiasAdd", "Sub"})
QUOTIENTS = frozenset({"Div", "RealDiv"})
ARITHMETIC = SUMS | QUOTIENTS | {"Mul"}
BOUNDS = frozenset({"Maximum", "Minimum"})
ACTIVATIONS = BOUNDS | {"Relu", "Relu6", "ClipByValue"}
PRODUCTS = frozenset({*OPERATORS["@"], "Einsum"})
RESHAPES = frozenset({"Reshape", "Squeeze", "ExpandDims"})

_COPIES = frozenset(
    {"CheckNumerics", "EnsureShape", "Identity", "PreventGradient", "Snapshot", "StopGradient"}
)
_COPIES_IF_SAME_SHAPE = REDUCTIONS | {
    *("BroadcastTo", "ConcatV2", "Pad", "PadV2", "Reshape", "Slice", "SplitV", "StridedSlice"),
}
_HIGHEST_RANK_OF_BARRIER = 5

Step = Callable[["GraphView", Node], Value | None]
"""Gives the operand at which a search goes on past a node, or None if it stops there."""


class GraphView:
    def __init__(self, analysis: Analysis, rewriter: Rewriter, *, integers: bool) -> None:
        self.analysis = analysis
        self.integers = integers
        self._rewriter = rewriter
        self._origins: defaultdict[Step, dict[Value, Value]] = defaultdict(dict)
        self._edits: dict[tuple[Node, int], Value] = {}

    def dims(self, value: Value) -> tuple[Dim, ...]:
        """Returns the value's dimensions. An unknown rank counts as a scalar."""
        return self.analysis[value].dims or ()

    def is_constant(self, value: Value) -> bool:
        return self.analysis[value].constant is not None

    def array(self, value: Value) -> Array | None:
        return self.analysis[value].array

    def is_filled_with(self, value: Value, number: float) -> bool:
        return (array := self.array(value)) is not None and bool(np.all(array == number))

    def computed_and_constant(self, node: Node) -> tuple[int, int] | None:
        """Returns the positions of a binary op's computed and constant operand, in that order.

        The result is None unless exactly one of them is a constant.
        """
        first, second = map(self.is_constant, node.inputs)
        return None if first == second else (int(first), int(second))

    def widens(self, constant: Value, other: Value) -> bool:
        """Whether broadcasting with the constant may change the other operand's shape."""
        if (dims := self.analysis[other].dims) is None:
            return False
        sizes = self.dims(constant)
        pairs = zip(sizes[::-1], dims[::-1], strict=False)
        return len(sizes) > len(dims) or any(size not in (1, dim) for size, dim in pairs)

    def origin(self, value: Value, step: Step) -> Value:
        """Follows `step` backwards from the value, and returns the value at which it stops."""
        known = self._origins[step]
        passed: dict[Value, None] = {}
        while value not in known and value not in passed:
            passed[value] = None
            if value in self.analysis.module.feeds or (earlier := step(self, value.node)) is None:
                break
            value = earlier
        known.update(dict.fromkeys(passed, found := known.get(value, value)))
        return found

    def producer(self, value: Value, step: Step) -> Node:
        return self.origin(value, step).node

    def builder(self, node: Node) -> Builder:
        return Builder.before(node, self._rewriter, self.analysis)

    def replace(self, node: Node, position: int, operand: Expr) -> None:
        self._edits[node, position] = operand.value

    def hide(self, node: Node, position: int) -> None:
        """Put a barrier before an operand, so that no pattern can match across it."""
        value = self._edits.get((node, position), node.inputs[position])
        rank = len(self.dims(value))
        fits = value.type.dtype in (FLOAT32, INT32, INT64) and 0 < rank <= _HIGHEST_RANK_OF_BARRIER
        if fits and not self.is_constant(value):
            b = self.builder(node)
            self.replace(node, position, barrier(b, b.wrap(value)))

    def apply_edits(self) -> int:
        """Applies the recorded edits, and returns their number.

        They wait until now, so that each guard judges the graph as it was.
        """
        for (node, position), value in self._edits.items():
            node.inputs[position] = value
        return len(self._edits)


def barrier(b: Builder, x: Expr) -> Expr:
    """Returns a copy of `x` that the converter neither drops nor looks through."""
    return b.op("MirrorPad", x, np.zeros((x.rank, 2), np.int32), mode="SYMMETRIC")


def past_copies(graph: GraphView, node: Node) -> Value | None:
    """Passes the ops that the converter drops because they change nothing."""
    if node.op in _COPIES or (node.op == "AddN" and len(node.inputs) == 1):
        return node.inputs[0]
    if node.op in ARITHMETIC or node.op == "Pow":
        if (positions := graph.computed_and_constant(node)) is None:
            return None
        x, constant = (node.inputs[at] for at in positions)
        may_drop = positions[0] == 0 or node.op in ("Add", "AddV2", "Mul")
        return x if may_drop and graph.is_filled_with(constant, node.op not in SUMS) else None
    if node.op == "Cast":
        return node.inputs[0] if node.inputs[0].type.dtype == node.output.type.dtype else None
    if node.op == "Transpose":
        order = graph.array(node.inputs[1])
        return node.inputs[0] if order is not None and list(order) == sorted(order) else None
    if node.op == "Tile":
        return node.inputs[0] if graph.is_filled_with(node.inputs[1], 1) else None
    if node.op in _COPIES_IF_SAME_SHAPE:
        before, after = graph.analysis[node.inputs[0]], graph.analysis[node.outputs[0]]
        return node.inputs[0] if before.shape == after.shape else None
    return None


def past_reshapes(graph: GraphView, node: Node) -> Value | None:
    return node.inputs[0] if is_reshape(graph, node) else past_copies(graph, node)


def past_moves(graph: GraphView, node: Node) -> Value | None:
    """Passes the ops that only move elements, which the converter swaps with activations."""
    is_move = node.op in ("Transpose", "DepthToSpace", "BroadcastTo")
    return node.inputs[0] if is_move else past_reshapes(graph, node)


def past_elementwise(graph: GraphView, node: Node) -> Value | None:
    """Passes the elementwise ops, which the converter may move before a reshape or a transpose."""
    if node.op in UNARY or node.op in ("ClipByValue", "Pow"):
        return node.inputs[0]
    if node.op in ARITHMETIC or node.op in BOUNDS:
        return node.inputs[graph.is_constant(node.inputs[0])]
    return past_copies(graph, node)


def past_elementwise_and_reshapes(graph: GraphView, node: Node) -> Value | None:
    return node.inputs[0] if is_reshape(graph, node) else past_elementwise(graph, node)


def is_reshape(graph: GraphView, node: Node) -> bool:
    """Whether the converter may write the node as a reshape."""
    if node.op not in ("StridedSlice", "Pack", "Unpack", "Transpose"):
        return node.op in RESHAPES
    shapes = (graph.analysis[each].shape or () for each in (node.inputs[0], node.outputs[0]))
    before, after = ([size for size in shape if size != 1] for shape in shapes)
    if node.op == "Transpose":
        order, dims = graph.array(node.inputs[1]), graph.dims(node.inputs[0])
        if order is None or len(order) != len(dims):
            return False
        moved = [axis for axis in order if dims[axis] != 1]
        return moved == sorted(moved)
    return before == after
