"""This module writes masks and positions with ranges, which is the form that the rules know."""

from collections.abc import Callable

import numpy as np

from prelite_passes.ir import Module, Node, Rewriter, Value, walk
from prelite_passes.ir.calls import branches
from prelite_passes.ir.opcodes import IFS
from prelite_passes.ir.types import INT32
from prelite_passes.lowering.bands import keep_band
from prelite_passes.ops.facts import Dim
from prelite_passes.ops.families import RESHAPES_AND_COPIES
from prelite_passes.ops.formulas import Formula
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr
from prelite_passes.selection.fold_branches import fold
from prelite_passes.streaming.attention.causality import DIAGONAL, MaskAnalysis
from prelite_passes.streaming.attention.subgraph import View, collect
from prelite_passes.streaming.dependence import NotStreamableError
from prelite_passes.streaming.sizes import Sizes, depends_on_length

_RESHAPES_AND_CASTS = RESHAPES_AND_COPIES | {"Cast"}


def restore_ranges(module: Module, sizes: Sizes) -> bool:
    """Rewrite the ops that hide a range of positions, and return whether there were any."""
    found = False
    with Rewriter(module, module.graph) as rewriter:
        for node in (each for each in module.graph.body.nodes if each.op in _FORMS):
            b = Builder.before(node, rewriter, sizes.general_facts)
            if (result := _FORMS[node.op](b, node, sizes)) is not None:
                rewriter.replace(node, [result.value])
                found = True
    return found


def _band(b: Builder, node: Node, sizes: Sizes) -> Expr | None:
    x, dims = b.wrap(node.inputs[0]), sizes.facts[node.inputs[0]].dims
    if not dims or x.known_shape is None or not x.dtype.numpy:
        return None
    below, above = map(_band_width, node.inputs[1:], dims[-2:], [sizes] * 2)
    return None if below is None or above is None else keep_band(b, x, below, above)


def _band_width(bound: Value, size: Dim, sizes: Sizes) -> int | None:
    """TensorFlow rejects a band that is wider than the matrix, so models clip the width to that."""
    while bound.node.op == "Cast":
        bound = bound.node.inputs[0]
    limits = [sizes.facts[bound].scalar()]
    if bound.node.op == "Minimum" and isinstance(size, Formula):
        limits = [sizes.facts[value].scalar() for value in bound.node.inputs]
        limits = [each for each in limits if each not in (size, size - 1)]
    return limits[0] if len(limits) == 1 and isinstance(limits[0], int) else None


def _counted_ones(b: Builder, node: Node, sizes: Sizes) -> Expr | None:
    """Libraries number the positions with a running sum of ones."""
    x, axis = b.wrap(node.inputs[0]), sizes.facts[node.inputs[1]].scalar()
    source = x.value
    while source.node.op in _RESHAPES_AND_CASTS or source.node.op == "Fill":
        source = source.node.inputs[source.node.op == "Fill"]
    ones = sizes.facts[source].array
    if ones is None or not (ones == 1).all() or node.attrs.get("reverse"):
        return None
    if not isinstance(axis, int) or x.known_shape is None:
        return None
    counts = b.range(x.size(axis)) + int(not node.attrs.get("exclusive"))
    counts = b.reshape(counts, [-1 if at == axis % x.rank else 1 for at in range(x.rank)])
    return b.broadcast_to(b.cast(counts, x.dtype), x.sizes)


def _float_range(b: Builder, node: Node, sizes: Sizes) -> Expr | None:
    """A size that has been cast to a float is no longer a formula."""
    start, limit, step = map(b.wrap, node.inputs)
    length = next(iter(limit.operands_of("Cast")), None)
    if length is None or not isinstance(sizes.facts[length.value].scalar(), Formula):
        return None
    first, stride = (sizes.facts[each.value].scalar() for each in (start, step))
    if not all(isinstance(each, float) and each.is_integer() for each in (first, stride)):
        return None
    whole = b.op("Range", int(first), b.cast(length, INT32), int(stride))  # type: ignore[arg-type]
    return b.cast(whole, limit.dtype)


def _all_rows(b: Builder, node: Node, sizes: Sizes) -> Expr | None:
    """Looking up every position in a table that is as long as the signal only reshapes it."""
    table, indices = (sizes.facts[value].dims for value in node.inputs[:2])
    if not (table and indices and depends_on_length(table[0])) or node.attrs.get("batch_dims"):
        return None
    source: Value = node.inputs[1]
    while source.node.op in _RESHAPES_AND_CASTS:
        source = source.node.inputs[0]
    is_range = source.node.op == "Range" and sizes.facts[node.inputs[2]].scalar() == 0
    if not is_range or [sizes.facts[v].scalar() for v in source.node.inputs] != [0, table[0], 1]:
        return None
    if [dim for dim in indices if dim != 1] != [table[0]]:
        return None
    new_axes = (None if dim == 1 else slice(None) for dim in indices)
    return b.wrap(node.inputs[0])[(*new_axes, ...)]


def _decided_by_the_diagonal(b: Builder, node: Node, sizes: Sizes) -> Expr | None:
    """Libraries test whether a step sees any key. That is so if it sees itself."""
    x, dims = b.wrap(node.inputs[0]), sizes.facts[node.inputs[0]].dims or ()
    is_square = len(dims) > 1 and dims[-1] == dims[-2] and depends_on_length(dims[-1])
    if not is_square or sizes.facts[node.inputs[1]].scalar() not in (-1, len(dims) - 1):
        return None
    view, answer = View(x.value, len(dims) - 2, len(dims) - 1), node.op == "Any"
    try:
        diagonal = MaskAnalysis(collect(view, sizes, {}), sizes).at(DIAGONAL)[view]
    except NotStreamableError:
        return None
    if diagonal.constant != answer:
        return None
    return b.full([*x.sizes[:-1], *[1] * bool(node.attrs.get("keep_dims"))], answer, x.dtype)


_FORMS: dict[str, Callable[[Builder, Node, Sizes], Expr | None]] = {
    **dict.fromkeys(("All", "Any"), _decided_by_the_diagonal),
    "Cumsum": _counted_ones,
    "GatherV2": _all_rows,
    "MatrixBandPart": _band,
    "Range": _float_range,
}


def drop_assertions(module: Module) -> bool:
    """Remove the checks of shapes and indices, as the converter would. Return whether any were."""
    with Rewriter(module, module.graph) as rewriter:
        checks = [node for node in module.graph.body.nodes if _only_asserts(module, node)]
        for node in checks:
            made = rewriter.before(node)
            rewriter.substitute(
                node, [made.constant(np.array(True)) for _ in node.outputs], node.controls
            )
    return bool(checks)


def _only_asserts(module: Module, node: Node) -> bool:
    """TensorFlow may guard an assertion with a branch, whose results only order it."""
    if node.op not in IFS:
        return node.op == "Assert"
    functions = [module.functions.get(each.name) for each in branches(node)]
    ops = {each.op for function in filter(None, functions) for each in walk(function)}
    is_guard = "Assert" in ops and ops <= {"Assert", "Const", "Identity", "NoOp"}
    return is_guard and all(str(value.type.dtype) == "bool" for value in node.outputs)


def take_branches_for_several_steps(module: Module, sizes: Sizes) -> bool:
    """Decide each `if length > 1`, with which libraries spare a single step its mask.

    The stream stands for a sequence of several steps, also when a call has only one.
    """
    found = False
    for node in (each for each in module.graph.body.nodes if each.op in IFS):
        test = node.inputs[0].node
        if test.op != "Greater" or sizes.facts[test.inputs[1]].scalar() != 1:
            continue
        length = sizes.facts[test.inputs[0]].scalar()
        if isinstance(length, Formula) and depends_on_length(length):
            found |= fold(module, module.graph, node, np.array(True))
    return found
