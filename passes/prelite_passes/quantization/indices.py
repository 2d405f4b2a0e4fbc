"""Finding the indices that a model takes as floats. Rounding would turn one into another."""

from prelite_passes.ir import Function, Node, Uses, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import INT32, INT64
from prelite_passes.ops.domains import KEEP_VALUES
from prelite_passes.ops.tfl import named
from prelite_passes.quantization.ranges import KEEP_FLOAT

_WITH_A_CONSTANT = named("add sub maximum minimum")
"""The ops whose result is still an index if they shift or clamp one by a constant."""
_COMPARISONS = named("equal not_equal greater greater_equal less less_equal")


def keep_indices_float(function: Function) -> list[Value]:
    """Keep in float each node from an argument to its cast to int32 or int64.

    A comparison on the way, as for a mask, stays float too. Return the arguments that are indices.
    """
    nodes, uses = list(opcodes.operators(function)), Uses(function)
    carried = set(filter(tensors.is_float, function.arguments))
    for node in nodes:
        if _passes_indices(node) and not carried.isdisjoint(node.inputs):
            carried.update(filter(tensors.is_float, node.outputs))
    indices: set[Value] = set()
    for node in reversed(nodes):
        is_cast = node.op == "tfl.cast" and node.output.type.dtype in (INT32, INT64)
        is_on_the_way = is_cast or not indices.isdisjoint(node.outputs)
        if is_on_the_way and (operands := carried.intersection(node.inputs)):
            indices |= operands
            node.attrs[KEEP_FLOAT] = True
    for value in indices:
        comparisons = (node for node in uses.readers(value) if node.op in _COMPARISONS)
        for node in value.node, *comparisons:
            node.attrs[KEEP_FLOAT] = True
    return [value for value in function.arguments if value in indices]


def _passes_indices(node: Node) -> bool:
    if node.op in _WITH_A_CONSTANT:
        return any(map(tensors.is_constant, node.inputs))
    is_conversion = node.op in (opcodes.QUANTIZE, opcodes.DEQUANTIZE)
    return (node.op in KEEP_VALUES and not is_conversion) or node.op in ("tfl.round", "tfl.gather")
