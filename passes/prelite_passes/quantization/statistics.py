"""Finding the ops that need 16 bits even in an int8 file: those of normalizations and quotients.

A variance spans the square of its input's range, and its root is a divisor. In 8 bits, a row that
is ten times smaller than the largest would get a variance of two steps.
"""

from collections.abc import Collection

from prelite_passes.ir import Function, Node, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.tfl import named

STEEP = named("div log rsqrt sqrt")
"""The "steep" ops: near zero, they magnify the rounding of their last operand without bound."""

_REDUCTIONS = named("mean sum")
_SCALING = named("add mul sub")
_SUMMED = named("abs exp mean mul reshape sub sum")
"""The ops whose results a reduction sums.

An ADD before them is a residual connection, or a layer's offset.
"""
_ARITHMETIC = _SUMMED | _SCALING | STEEP | named("maximum minimum relu select select_v2")


def statistics_of(function: Function) -> set[Node]:
    """The steep ops whose operands come from a sum or a mean, with the ops that compute those."""
    reduced: set[Node] = set()
    for node in opcodes.operators(function):
        is_behind = node.op in _ARITHMETIC and any(each.node in reduced for each in node.inputs)
        # A result that is as large as the data again is not a statistic.
        is_small = all(map(tensors.is_constant, (v for v in node.inputs if _is_data(v, reduced))))
        if _gives_floats(node) and (node.op in _REDUCTIONS or (is_behind and is_small)):
            reduced.add(node)
    steep = [n for n in function.body.nodes if n.op in STEEP and n.inputs[-1].node in reduced]
    found = set(ancestors(steep, lambda node: _writers(node, reduced)))
    sums = [node for node in found if node.op in _REDUCTIONS]
    summing = {n for n in function.body.nodes if n.op in _SUMMED and _gives_floats(n)}
    return found.union(ancestors(sums, lambda node: _writers(node, summing)))


def with_scaling(function: Function, wide: Collection[Node]) -> set[Node]:
    """Return the `wide` ops, and those that go on to scale and shift their results or operands.

    In `x * r + (offset - mean * r)`, only the sum has the tight range that suits 8 bits.
    """
    found = set(wide)
    at_hand = {value for node in wide for value in (*node.inputs, *node.outputs)}
    factors = {node.output for node in wide if node.op in STEEP}
    for node in function.body.nodes:
        if node.op in _SCALING and not factors.isdisjoint(node.inputs):
            is_own = all(each in at_hand or tensors.is_constant(each) for each in node.inputs)
            if is_own or (node.op == "tfl.mul" and any(v.node.op in STEEP for v in node.inputs)):
                found.add(node)
                at_hand.add(node.output)
                factors.add(node.output)
    return found


def _gives_floats(node: Node) -> bool:
    return len(node.outputs) == 1 and tensors.is_float(node.output)


def _is_data(value: Value, reduced: Collection[Node]) -> bool:
    return tensors.is_float(value) and value.node not in reduced


def _writers(node: Node, among: Collection[Node]) -> list[Node]:
    return [value.node for value in node.inputs if value.node in among]
