"""Where computing float64 in float32 may change more than a result's last bits."""

from collections.abc import Iterable, Iterator

from prelite_passes.analysis.flow import invocations, live_nodes
from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import DType, Node, Value
from prelite_passes.ir.opcodes import IDENTITIES, WHILES
from prelite_passes.ir.types import VARIANT
from prelite_passes.ops.evaluation import MOVEMENTS
from prelite_passes.ops.facts import Fact

FLOAT64 = DType.named("float64")
ROUNDINGS = ("Floor", "Ceil", "Round", "Rint")
COMPARISONS = ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")
AT_ZERO_DIVISOR = "_prelite_at_zero_divisor"
"""Marks a node whose result is used only where a divisor is 0. An exact form gives the rest."""

_DISCONTINUOUS = {*ROUNDINGS, *COMPARISONS, "FloorDiv", "FloorMod", "Mod", "TruncateMod", "Range"}
_WIDE_FLOATS = FLOAT64, DType.named("complex128")
_WIDE_INTEGERS = tuple(map(DType.named, ("int32", "uint32", "int64", "uint64")))
_SMALL = 2**16
_COPIES = {*IDENTITIES, *MOVEMENTS, "EnsureShape", "Shape", "ShapeN", "Size", "Rank"}


def inexact_integer_steps(analysis: Analysis) -> list[Node]:
    """The nodes that round or compare a float64 value that was computed from integers.

    A last bit can change such a node's result by a whole step.
    """
    return [
        node
        for node in _readers(analysis, _integer_casts(analysis))
        if (node.op in _DISCONTINUOUS or _casts_to(node, "int", "uint"))
        and AT_ZERO_DIVISOR not in node.attrs
    ]


def is_narrowed(analysis: Analysis, value: Value) -> bool:
    """Whether the model computes with more digits of this input than float32 holds.

    That holds for a float input unless the model's first step is a cast to a shorter float. It
    holds for an integer input that is subtracted in float64, where its leading digits may cancel.
    """
    if value.type.dtype in _WIDE_INTEGERS:
        casts = [
            each for each in _integer_casts(analysis) if _is_copy_of(each.node.inputs[0], value)
        ]
        return any(
            node.op in ("Sub", "SquaredDifference")
            and may_cancel(analysis[each] for each in node.inputs)
            for node in _readers(analysis, casts)
        )
    return value.type.dtype in _WIDE_FLOATS and not all(
        node.op in _COPIES
        or invocations(analysis.module, node)
        or _casts_to(node, "float", "bfloat", "complex")
        for node in _readers(analysis, [value])
    )


def may_cancel(operands: Iterable[Fact]) -> bool:
    """Whether a sum of these operands may cancel the leading digits of a large integer.

    It cannot if one of them is a small constant.
    """
    return not any(each.array is not None and (abs(each.array) < _SMALL).all() for each in operands)


def _is_copy_of(value: Value, source: Value) -> bool:
    while value is not source and value.node.op in {*IDENTITIES, *MOVEMENTS}:
        value = value.node.inputs[0]
    return value is source


def _integer_casts(analysis: Analysis) -> list[Value]:
    """The float64 values that are casts of computed integers, which float32 may not hold."""
    return [
        node.output
        for node in _nodes(analysis)
        if node.op == "Cast"
        and node.output.type.dtype == FLOAT64
        and node.inputs[0].type.dtype in _WIDE_INTEGERS
        and analysis[node.output].constant is None
    ]


def _casts_to(node: Node, *kinds: str) -> bool:
    return node.op == "Cast" and str(node.output.type.dtype).startswith(kinds)


def _nodes(analysis: Analysis) -> list[Node]:
    return [node for each in analysis.functions for node in live_nodes(analysis.module, each)]


def _readers(analysis: Analysis, sources: Iterable[Value]) -> list[Node]:
    """The nodes that read these values, or any 64-bit float that is computed from them."""
    if not (pending := list(sources)):
        return []
    nodes, reached = _nodes(analysis), set(pending)
    onward: dict[Value, list[Value]] = {}
    for node in nodes:
        for start, end in _flows(analysis, node):
            if end.type.dtype in (*_WIDE_FLOATS, VARIANT):
                onward.setdefault(start, []).append(end)
    while pending:
        found = set(onward.get(pending.pop(), ())) - reached
        reached |= found
        pending += found
    return [node for node in nodes if not reached.isdisjoint(node.inputs)]


def _flows(analysis: Analysis, node: Node) -> Iterator[tuple[Value, Value]]:
    """Pairs each value with those that the node computes from it, or passes it on to."""
    if not (inner := invocations(analysis.module, node)):
        yield from ((start, end) for start in node.inputs for end in node.outputs)
    for each in inner or ():
        yield from zip(each.operands, each.function.arguments, strict=True)
        if each.gives_outputs:
            yield from zip(each.function.body.results, node.outputs, strict=True)
        if node.op in WHILES:
            yield from zip(node.outputs, each.function.arguments, strict=True)
            yield from zip(node.inputs, node.outputs, strict=True)
