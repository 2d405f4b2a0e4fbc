"""Choosing the ops of an int8 function that are faster in floats."""

import math
from collections.abc import Iterator

from prelite_passes.ir import Function, Node, Uses, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.tfl import COPYING, named
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.targets.table import RuntimeTable, Support

_LEAST_ELEMENTS = 1024
"""On fewer elements than this, even a plain kernel takes only microseconds."""
_ASSUMED_SIZE = 64
"""The size that is assumed for an open axis other than the batch."""

_MOVING = COPYING - named("dynamic_update_slice gather gather_nd")
"""The copying ops that read all of their operand.

Gathers and updates touch only a small part of a large tensor, which would have to be converted
whole.
"""
_FASTER_IN_INTEGERS = _MOVING | named("logistic quantize tanh")
"""In integers, these ops move a quarter of the bytes, or look their result up in a table."""
_CHEAP = _FASTER_IN_INTEGERS | named("add batch_matmul leaky_relu mean mul sub sum")
"""These ops are fast both in integers and in floats, so their neighbours decide the form."""


def ops_for_floats(function: Function, table: RuntimeTable) -> set[Node]:
    """Return the ops to compute in floats.

    These are the ops that the table calls slow, and the cheap ops for which floats save
    conversions.
    """
    nodes = [node for node in function.body.nodes if _has_float_form(node)]
    slow = {node for node in nodes if table.verdict(node).support == Support.SLOW}
    if not slow:
        return set()
    uses, cheap = Uses(function), {node for node in nodes if node.op in _CHEAP} - slow
    chosen = set[Node]()
    for region in _regions(slow, slow | cheap, uses):
        if any(_elements(v) >= _LEAST_ELEMENTS for node in region for v in _activations(node)):
            chosen |= region
    # Each sweep returns ops to integers from one end of a region.
    for node in (*nodes, *reversed(nodes)):
        if node in chosen and node in cheap:
            in_floats = _converted_elements(node, chosen, uses)
            chosen.remove(node)
            saved = _converted_elements(node, chosen, uses) - in_floats
            if saved > 0 or (saved == 0 and node.op not in _FASTER_IN_INTEGERS):
                chosen.add(node)
    return chosen


def _has_float_form(node: Node) -> bool:
    """Whether the node computes from int8 to int8, and the same op on floats could replace it."""
    if not node.inputs or not node.outputs:
        return False
    values = *node.inputs, *node.outputs
    scaled = [v for v in values if v.type.quantization or tensors.is_float(v) or v.node is node]
    encodings = set(map(Encoding.of_value, scaled))
    if not all(each and each.dtype == "int8" for each in encodings):
        return False
    if any(map(tensors.is_variable, values)) or not any(v.type.quantization for v in node.inputs):
        return False
    if node.op == "tfl.batch_matmul":  # With weights, it is a dense layer.
        return not any(map(tensors.is_constant, node.inputs))
    return node.op not in COPYING or len(encodings) == 1  # A copying op ignores the scales.


def _activations(node: Node) -> list[Value]:
    values = dict.fromkeys((*node.inputs, *node.outputs))
    return [each for each in values if each.type.quantization and not tensors.is_constant(each)]


def _elements(value: Value) -> int:
    shape = (None, None) if value.type.shape is None else value.type.shape
    sizes = ((_ASSUMED_SIZE if at else 1) if n is None else n for at, n in enumerate(shape))
    return math.prod(sizes)


def _regions(starts: set[Node], members: set[Node], uses: Uses) -> Iterator[set[Node]]:
    """Yield each set of `members` that activations connect and that contains one of `starts`."""
    seen = set[Value]()
    for start in starts:
        region, pending = {start}, [start]
        while pending:
            for value in set(_activations(pending.pop())) - seen:
                seen.add(value)
                near = members.intersection((value.node, *uses.readers(value))) - region
                region |= near
                pending += near
        yield region


def _converted_elements(node: Node, in_floats: set[Node], uses: Uses) -> int:
    """Count the elements of the node's tensors that are needed both as floats and as integers."""
    total = 0
    for value in _activations(node):
        forms = {each in in_floats or each.op == opcodes.DEQUANTIZE for each in uses.readers(value)}
        forms.add(value.node in in_floats or quantized_floats(value) is not None)
        if uses.is_returned(value):
            forms.add(False)
        total += _elements(value) * (len(forms) - 1)
    return total


def quantized_floats(value: Value) -> Value | None:
    """Return the float operand of the QUANTIZE that computes this value, or None."""
    is_quantized = value.node.op == opcodes.QUANTIZE and tensors.is_float(value.node.inputs[0])
    return value.node.inputs[0] if is_quantized else None
