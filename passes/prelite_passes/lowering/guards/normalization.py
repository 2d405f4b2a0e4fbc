"""The guard for L2 normalization.

L2_NORMALIZATION computes `x / sqrt(max(sum(x * x), 1e-12))` along the last axis. The converter
writes it for any small epsilon, for none, and for several other axes.
"""

import numpy as np

from prelite_passes.ir import Node, Value
from prelite_passes.lowering.guards.graph_view import (
    SUMS,
    GraphView,
    barrier,
    past_copies,
    past_reshapes,
)

_EPSILON_OF_BUILTIN = float(np.float32(1e-12))
_EPSILON_OF_KERAS = float(np.float32(1e-24))
_HIGHEST_RANK_OF_BUILTIN = 4
_ROOTS = ("Sqrt", "Rsqrt", "Pow")
_SQUARES = ("Square", "Mul", "Pow")


def l2_normalization(graph: GraphView, node: Node) -> None:
    """Hides the norm from the division, unless the builtin op can compute the same."""
    for position, norm in enumerate(node.inputs):
        total = graph.producer(norm, _past_roots_and_epsilons)
        if total.op != "Sum" or graph.producer(norm, past_reshapes) is total:
            continue
        if graph.producer(total.inputs[0], past_copies).op not in _SQUARES:
            continue
        if _sums_last_axis(graph, total, norm) and _keep_builtin(graph, node, position, total):
            continue
        # A scalar cannot have a barrier, so there the squares get it.
        graph.hide(*((node, position) if graph.dims(norm) else (total, 0)))


def _past_roots_and_epsilons(graph: GraphView, node: Node) -> Value | None:
    if node.op in _ROOTS:
        return node.inputs[0]
    if node.op in (*SUMS, "Maximum") and (positions := graph.computed_and_constant(node)):
        return node.inputs[positions[0]]
    return None if node.op == "Sum" else past_reshapes(graph, node)


def _sums_last_axis(graph: GraphView, total: Node, norm: Value) -> bool:
    dims, axes = graph.dims(total.inputs[0]), graph.array(total.inputs[1])
    if axes is None or not 0 < len(dims) <= _HIGHEST_RANK_OF_BUILTIN:
        return False
    summed = {int(axis) % len(dims) for axis in axes.flat}
    kept = tuple(1 if axis in summed else dim for axis, dim in enumerate(dims))
    padded = (*[1] * (len(dims) - len(graph.dims(norm))), *graph.dims(norm))
    return kept == padded == (*dims[:-1], 1)


def _keep_builtin(graph: GraphView, node: Node, position: int, total: Node) -> bool:
    """Returns whether the builtin op can compute the norm, scaling its input if that is needed.

    The scaling makes the builtin's epsilon act as the formula's smaller one.
    """
    root = graph.producer(node.inputs[position], past_reshapes)
    if root.op not in _ROOTS:
        return False
    bound = graph.producer(root.inputs[0], past_reshapes)
    if (epsilon := _epsilon(graph, bound, total)) is None or epsilon > _EPSILON_OF_BUILTIN:
        return False
    if graph.integers:  # Rounding to integers is far coarser than such an epsilon.
        return True
    if bound.op != "Maximum" or epsilon < _EPSILON_OF_KERAS:
        return False
    if epsilon == _EPSILON_OF_BUILTIN:
        return True
    x, square = node.inputs[1 - position], graph.producer(total.inputs[0], past_copies)
    is_usual = (node.op, root.op, square.op) == ("Mul", "Rsqrt", "Square") and square.inputs[0] is x
    if is_usual:
        _scale_input(graph, node, position, (_EPSILON_OF_BUILTIN / epsilon) ** 0.5)
    return is_usual


def _epsilon(graph: GraphView, bound: Node, total: Node) -> float | None:
    """Returns the constant between the sum and its root, 0 if there is none, or None if unusual."""
    if bound is total:
        return 0.0
    if bound.op not in (*SUMS, "Maximum") or not (positions := graph.computed_and_constant(bound)):
        return None
    squares, epsilon = bound.inputs[positions[0]], graph.array(bound.inputs[positions[1]])
    if epsilon is None or epsilon.size != 1 or graph.producer(squares, past_reshapes) is not total:
        return None
    return float(epsilon.flat[0]) if epsilon.flat[0] >= 0 else None


def _scale_input(graph: GraphView, node: Node, position: int, factor: float) -> None:
    """Rebuilds the norm on `factor * x`.

    Normalizing `factor * x` with the builtin's epsilon is normalizing `x` with a smaller one.
    """
    b = graph.builder(node)
    # The barrier keeps the factor out of the weights before it, which may become float16.
    x = barrier(b, b.wrap(node.inputs[1 - position])) * factor
    squares = b.maximum(b.sum(b.square(x), -1, keep=True), _EPSILON_OF_BUILTIN)
    graph.replace(node, 0, x)
    graph.replace(node, 1, b.op("Rsqrt", squares))
