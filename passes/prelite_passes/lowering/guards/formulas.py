"""Guards for the formulas that the converter replaces with one op."""

from prelite_passes.ir import Node
from prelite_passes.ir.types import FLOAT32
from prelite_passes.lowering.guards.graph_view import (
    BOUNDS,
    GraphView,
    past_copies,
    past_reshapes,
)


def activation_that_broadcasts(graph: GraphView, node: Node) -> None:
    """Guards an activation's formula in which a constant broadcasts the operand.

    The converter knows an activation by its constants' values, and ignores their shapes.
    """
    if node.output.type.dtype != FLOAT32 or not (positions := graph.computed_and_constant(node)):
        return
    x, constant = (node.inputs[at] for at in positions)
    if not graph.widens(constant, x) or (array := graph.array(constant)) is None or not array.size:
        return
    is_uniform = graph.is_filled_with(constant, array.flat[0])
    if is_uniform and node.op in BOUNDS:  # This op alone can be the whole formula.
        b = graph.builder(node)
        graph.replace(node, positions[0], b.broadcast(b.wrap(x), b.wrap(constant))[0])
    if is_uniform or graph.producer(x, past_copies).op in ("Relu", "Maximum"):
        graph.hide(node, positions[0])


def activation_inside_log_softmax(graph: GraphView, node: Node) -> None:
    """Hides `x - max(x)` from an activation that follows it.

    The converter would find LOG_SOFTMAX in spite of the activation.
    """
    position = int(node.op in BOUNDS and graph.is_constant(node.inputs[0]))
    shift = graph.producer(node.inputs[position], past_copies)
    if shift.op == "Sub" and graph.producer(shift.inputs[1], past_reshapes).op == "Max":
        graph.hide(node, position)


def negative_one_hot(graph: GraphView, node: Node) -> None:
    """Hides a one-hot encoding with a negative value from the cast that follows it.

    The converter folds the cast into the encoding, and reads its integers as unsigned.
    """
    source = graph.producer(node.inputs[0], past_copies)
    levels = map(graph.array, source.inputs[2:]) if source.op == "OneHot" else ()
    if any(level is not None and level < 0 for level in levels):
        graph.hide(node, 0)
