"""These are the streaming rules for ops that compute each step from that step alone.

Such an op needs no state, so its rule only finds the time axis of the result. A rule returns None
if the op may mix steps.
"""

from dataclasses import replace

from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ops.families import (
    BROADCASTING,
    MORE_BROADCASTING,
    MORE_UNARY,
    REDUCTIONS,
    UNARY,
)
from prelite_passes.ops.formula_rules import einsum_labels
from prelite_passes.streaming.dependence import PerStep
from prelite_passes.streaming.site import Site

ZERO_PRESERVING = frozenset({*IDENTITIES, "EnsureShape", "ExpandDims", "Squeeze", "Transpose"})
"""These ops map zeros to zeros, so padding that the stream omits may stay omitted behind them."""
REDUCING = REDUCTIONS | {"ArgMax", "ArgMin"}
_ELEMENTWISE = UNARY | MORE_UNARY | {*IDENTITIES, "EnsureShape"}
_BROADCASTING = BROADCASTING | MORE_BROADCASTING | {"BiasAdd"}
POINTWISE = _ELEMENTWISE | _BROADCASTING
"""These ops compute each element from the operands' elements at the same place."""
_ALONG_LAST_AXIS = ("Softmax", "LogSoftmax", "FFT", "IFFT", "RFFT", "IRFFT", "LRN", "TopKV2")


def output_dependence(site: Site) -> PerStep | None:
    """Return how the op's results depend on time, or None if the op may mix steps."""
    node, sequences, first = site.node, site.sequences, site.first
    op, inputs, axis, rank = node.op, node.inputs, first.axis, site.rank
    if op in _BROADCASTING:
        return _broadcast(site)
    if op == "Einsum":
        return _einsum(site)
    if op == "BatchMatMulV2" and all(
        t.axis < site.sizes.rank(inputs[n]) - 2 for n, t in sequences.items()
    ):
        return _broadcast(site)
    if op in ("ConcatV2", "Pack"):
        if len(sequences) != len(inputs) - (op == "ConcatV2") or len(set(_axes(site))) > 1:
            return None
        if op == "Pack":
            return replace(first, axis=axis + (node.attrs.get("axis", 0) % (rank + 1) <= axis))
        return None if axis in site.sizes.axes(inputs[-1], rank) else first
    if len(sequences) > 1:
        return None
    if op in ("GatherV2", "ResourceGather") and site.position == 1:
        on_rows = op == "ResourceGather" or site.sizes.listed(inputs[2]) == [0]
        return first if on_rows and not node.attrs.get("batch_dims") else None
    if op == "Split":
        return None if axis in site.sizes.axes(inputs[0], rank) else first
    return _first_operand_rule(site) or _along_other_axes(site) if site.position == 0 else None


def _axes(site: Site) -> list[int]:
    return [each.axis for each in site.sequences.values()]


def _first_operand_rule(site: Site) -> PerStep | None:
    """Follow the time axis through an op whose first operand is its only sequence."""
    node, sequence, sizes, rank = site.node, site.first, site.sizes, site.rank
    op, inputs, axis = node.op, node.inputs, sequence.axis

    def without(dropped: list[int]) -> PerStep | None:
        return (
            None
            if axis in dropped
            else replace(sequence, axis=axis - sum(d < axis for d in dropped))
        )

    if op in _ELEMENTWISE:
        return sequence
    if op.startswith("FusedBatchNorm"):
        is_plain = node.attrs.get("data_format", "NHWC") == "NHWC" and axis < rank - 1
        return sequence if is_plain and not node.attrs.get("is_training", True) else None
    if op in _ALONG_LAST_AXIS:
        return sequence if axis < rank - 1 else None
    if op in ("MatMul", "BatchMatMulV2"):
        is_plain = not (node.attrs.get("transpose_a") or node.attrs.get("adj_x"))
        return sequence if is_plain and axis < rank - 1 and sizes.rank(inputs[1]) == 2 else None
    if op in REDUCING:
        dropped = sizes.axes(inputs[1], rank)
        return sequence if node.attrs.get("keep_dims") and axis not in dropped else without(dropped)
    if op == "Squeeze" and node.attrs.get("squeeze_dims"):
        return without([each % rank for each in node.attrs["squeeze_dims"]])
    if op == "Unpack":
        return without([node.attrs.get("axis", 0) % rank])
    if op == "ExpandDims":
        return replace(sequence, axis=axis + (sizes.axes(inputs[1], rank + 1)[0] <= axis))
    if op == "Transpose":
        return replace(sequence, axis=sizes.axes(inputs[1], rank).index(axis))
    return None


def _along_other_axes(site: Site) -> PerStep | None:
    """Follow the time axis through an op that streams only if it acts on other axes."""
    node, sequence, sizes, rank = site.node, site.first, site.sizes, site.rank
    op, inputs, axis = node.op, node.inputs, sequence.axis
    if op in ("SplitV", "ReverseV2", "Cumsum", "Cumprod", "Roll"):
        return None if axis in sizes.axes(inputs[-1], rank) else sequence
    if op == "Tile":
        return sequence if sizes.listed(inputs[1])[axis] == 1 else None
    if op == "Bitcast":
        return sequence if axis < sizes.rank(node.output) else None
    if op == "OneHot":
        return replace(sequence, axis=axis + (node.attrs.get("axis", -1) % (rank + 1) <= axis))
    if op == "GatherV2" and not node.attrs.get("batch_dims"):
        (taken,), added = sizes.axes(inputs[2], rank), sizes.rank(inputs[1]) - 1
        return None if taken == axis else replace(sequence, axis=axis + added * (taken < axis))
    return None


def _broadcast(site: Site) -> PerStep | None:
    """Follow the time axis if all sequences share it and the other operands broadcast over it."""
    shapes = [site.sizes.facts[value].shape for value in site.node.inputs]
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    (from_end, *others) = {each.axis - len(known[at]) for at, each in site.sequences.items()}
    rest = [shape for at, shape in enumerate(known) if at not in site.sequences]
    if others or any(len(shape) >= -from_end and shape[from_end] != 1 for shape in rest):
        return None
    return replace(site.first, axis=max(map(len, known)) + from_end)


def _einsum(site: Site) -> PerStep | None:
    """Follow the time axis if its label is on the sequences' time axes alone, and on the result."""
    left, right = site.node.attrs["equation"].replace(" ", "").split("->")
    ranks = [site.sizes.rank(value) for value in site.node.inputs]
    *operands, result = (
        einsum_labels(term, rank)
        for term, rank in zip(
            [*left.split(","), right],
            [*ranks, site.sizes.rank(site.node.output)],
            strict=True,
        )
    )
    label = operands[site.position][site.first.axis]
    for position, labels in enumerate(operands):
        places = [axis for axis, each in enumerate(labels) if each == label]
        if places != ([site.sequences[position].axis] if position in site.sequences else []):
            return None
    return replace(site.first, axis=result.index(label)) if label in result else None
