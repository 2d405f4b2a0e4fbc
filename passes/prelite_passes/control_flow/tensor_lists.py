"""Turning TensorLists into dense tensors whose first axis counts the items."""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.analysis.counters import counter_starts
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import is_tagged_lstm
from prelite_passes.analysis.list_groups import (
    CONCATS,
    CREATORS,
    READERS,
    WRITERS,
    ListGroup,
    list_groups,
)
from prelite_passes.control_flow import list_rules
from prelite_passes.ir import DType, Module, Node, Rewriter, Type, Uses, walk
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.opcodes import REGION_CONTROL_FLOW, WHILES
from prelite_passes.ir.traversal import operands
from prelite_passes.ir.types import INT32, VARIANT, refine_shape, shapes_compatible
from prelite_passes.ops.facts import Dim, Fact, Symbol, as_dims, shape_of
from prelite_passes.pipeline import Context, Pass
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.driver import apply_rules
from prelite_passes.rewrite.outline import outline_regions
from prelite_passes.rewrite.retype import restate_results, restate_shapes
from prelite_passes.rewrite.rule import rules_in
from prelite_passes.rewrite.unshare import unshare_functions
from prelite_passes.selection.fold_branches import fold_decided_branches

LIST = "TensorList"
"""The key under which `Remarks.declined` says why a list stayed."""
_SUPPORTED = (*CREATORS, *WRITERS, *READERS, "TensorListLength")


@dataclass(frozen=True)
class LowerTensorLists(Pass):
    """Turn TensorLists into dense tensors, so that loops convert with open shapes.

    The shape of the items is taken from what is written, and from the op that stacks them. Branches
    that the shapes decide are folded first. A list stays, with a remark, if it leaves the module,
    holds strings, or meets an op other than reserve, from-tensor, get, set, push, scatter, gather,
    stack, concat and length. Items may differ in shape only if a loop appends them and the list is
    then concatenated.
    """

    name = "lower-tensor-lists"

    def run(self, module: Module, context: Context) -> None:
        nodes = (node for function in module.all_functions() for node in walk(function))
        if not any(node.op in CREATORS for node in nodes):
            return
        if _has_lists_in_regions(module):
            outline_regions(module)
        unshare_functions(module)
        analysis = analyze(module, context)
        if fold_decided_branches(analysis, context):  # The side not taken may have another rank.
            analysis = analyze(module, context)
        for group in list_groups(analysis):
            created = [(function, node) for function, node in group.nodes if node.op in CREATORS]
            if not created or is_tagged_lstm(created[0][0]):
                continue
            dtype, dims = group.item_dtype(), group.item_dims(analysis)
            if len(created) == len(group.nodes) and not group.escapes and dtype is None:
                dtype, dims = INT32, ()  # Nothing reads or writes it, so any tensor will do.
            is_rows = _is_only_joined(group, analysis)
            reason = _obstacle(group, analysis, dtype, dims, is_rows=is_rows)
            if reason or dtype is None or dims is None:
                function, node = created[0]
                context.remarks.remark(f"this TensorList stays: {reason}", function.where(node))
                context.remarks.declined.setdefault(LIST, reason or "")
                continue
            _shape_items(group, analysis, (Symbol(), *dims[1:]) if is_rows else dims)
            _retype(
                group,
                analysis,
                dtype,
                (Symbol(), *dims[1:]) if is_rows else _dense(group, analysis, dims),
            )
            for _, node in group.nodes if is_rows else ():
                node.attrs[list_rules.AS_ROWS] = True
            context.remarks.count("tensor lists lowered")
        apply_rules(module, context, rules_in(list_rules), analysis=analysis)
        for function in analysis.functions:
            restate_results(function)


def _has_lists_in_regions(module: Module) -> bool:
    nodes = (node for function in module.all_functions() for node in walk(function))
    return any(
        value.type.dtype == VARIANT
        for node in nodes
        if node.op in REGION_CONTROL_FLOW
        for value in operands(node)
    )


def _obstacle(
    group: ListGroup,
    analysis: Analysis,
    dtype: DType | None,
    dims: Sequence[Dim] | None,
    *,
    is_rows: bool,
) -> str | None:
    ops = {node.op for _, node in group.nodes}
    if others := ops.difference(_SUPPORTED):
        return f"{min(others)} uses it"
    if group.escapes:
        return "it is an input or an output, or passes through a function that must keep its types"
    if dtype is None or not (dtype.is_floating or (dtype.numpy and dtype.numpy.kind != "O")):
        return f"its items are of type {dtype or 'unknown'}"
    if dims is None:
        return "the rank of its items is unknown or varies"
    # Stacking fails in TensorFlow unless all items have one shape; nothing else promises that.
    if (
        ops & set(WRITERS)
        and "TensorListStack" not in ops
        and not (is_rows or _is_uniform(group, analysis))
    ):
        return "its items may differ in shape"
    return None


def _is_uniform(group: ListGroup, analysis: Analysis) -> bool:
    written = {
        items.dims for _, v in group.values if (items := analysis[v].items) and items.written
    }
    return len(written) == 1


def _is_only_joined(group: ListGroup, analysis: Analysis) -> bool:
    """Whether items are only appended, and read end to end. They may then differ in length."""
    others = [
        (f, n)
        for f, n in group.nodes
        if n.op not in (*CREATORS[:2], *CONCATS, "TensorListPushBack")
    ]
    joins = [(f, n) for f, n in group.nodes if n.op in CONCATS]
    if not joins or any(Uses(f).is_used(n.outputs[1]) for f, n in joins) or len(others) > 1:
        return False
    for body, write in others:
        pushes = any(n.op == "TensorListPushBack" for _, n in group.nodes)
        loops = [n for n in group.carriers if n.op in WHILES]
        if (
            write.op != "TensorListSetItem"
            or pushes
            or len(loops) != 1
            or loops[0].attrs["body"].name != body.name
        ):
            return False
        starts = counter_starts(loops[0], body, analysis)
        return write.inputs[1] in [body.arguments[at] for at in starts]
    return True


def _dense(group: ListGroup, analysis: Analysis, dims: Sequence[Dim]) -> tuple[Dim, ...]:
    lengths = {items.length for _, value in group.values if (items := analysis[value].items)}
    length = lengths.pop()
    return Symbol() if lengths else length, *dims


def _shape_items(group: ListGroup, analysis: Analysis, dims: Sequence[Dim]) -> None:
    """Reshape each written item of which less is known than the model declares for the list."""
    for function, node in (pair for pair in group.nodes if pair[1].op in WRITERS):
        is_scatter = node.op == "TensorListScatterIntoExistingList"
        position = -2 if is_scatter else -1
        declared = shape_of((Symbol(), *dims) if is_scatter else tuple(dims)) or ()
        known = analysis[node.inputs[position]].shape
        if shapes_compatible(known, declared) and refine_shape(known, declared) != known:
            with Rewriter(analysis.module, function) as rewriter:
                b = Builder.before(node, rewriter, analysis)
                item = b.wrap(node.inputs[position])
                sizes = [
                    item.size(at) if size is None else size for at, size in enumerate(declared)
                ]
                node.inputs[position] = b.op("Reshape", item, b.expr(sizes, INT32)).value


def _retype(group: ListGroup, analysis: Analysis, dtype: DType, dims: Sequence[Dim]) -> None:
    shape = shape_of(tuple(dims))
    for _, value in group.values:
        value.type = Type(dtype)
        analysis.assume(value, Fact(as_dims(shape)))
        if value.node.op == ARGUMENT:
            value.node.attrs = value.node.attrs.without("_handle_dtypes", "_handle_shapes")
    for node in group.carriers:
        _restate(node, analysis)


def _restate(node: Node, analysis: Analysis) -> None:
    """Update the types and shapes of a node that hands a list on."""
    for value in node.outputs:
        if value.type.shape is None:
            value.type = value.type.with_shape(analysis[value].shape)
    node.attrs = node.attrs.without("T", "Tin", "Tout")
    restate_shapes(node)
