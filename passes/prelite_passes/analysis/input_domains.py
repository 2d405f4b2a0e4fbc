"""Which values make sense for an input, going by what the graph does with it."""

from dataclasses import dataclass

from prelite_passes.analysis.flow import Readers
from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Node, Value
from prelite_passes.ir.calls import callee_name
from prelite_passes.ops.domains import KEEP_VALUES, index_operand


@dataclass(frozen=True)
class Domain:
    index_limit: int | None
    """The values index a table of this many rows."""
    mask_value: float | None
    """The graph compares the values with this one, as it does to find padding."""


def domain_of(value: Value, analysis: Analysis, readers: Readers) -> Domain:
    uses = list(filter(None, readers.of(analysis.module.graph, value, KEEP_VALUES)))
    limits = [
        rows for node, at in uses if at == index_operand(node) and (rows := _rows(node, analysis))
    ]
    masks = [
        other.array
        for node, at in uses
        if node.op in ("NotEqual", "Equal") and (other := analysis[node.inputs[1 - at]]).sizes == ()
    ]
    numbers = [float(mask) for mask in masks if mask is not None and mask.dtype.kind in "fiu"]
    return Domain(min(limits, default=None), next(iter(numbers), None))


def _rows(node: Node, analysis: Analysis) -> int | None:
    callee = analysis.module.functions.get(callee_name(node) or "")
    is_lookup = callee is not None and callee.attrs.get("_implements") == "embedding_matmul"
    size = axis = None
    if node.op == "OneHot":
        size = analysis[node.inputs[1]].scalar()
    elif node.op == "GatherV2":
        axis = analysis[node.inputs[2]].scalar()
    elif node.op in ("ResourceGather", "Gather") or is_lookup:
        axis = node.attrs.get("batch_dims", 0)
    if isinstance(axis, int):
        table = analysis[node.inputs[0]]
        dims = (table.target or table).dims or ()
        size = dims[axis] if -len(dims) <= axis < len(dims) else None
    return size if isinstance(size, int) else None
