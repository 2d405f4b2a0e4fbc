"""Which of a loop's values count its iterations, and what they pick."""

from typing import Any

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Function, Node, Value
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.ops.facts import Dim


def counter_starts(loop: Node, body: Function, analysis: Analysis) -> dict[int, int]:
    """Return the initial value of each loop value that goes up by one, by its position."""
    starts = {}
    for position, (before, after) in enumerate(zip(body.arguments, body.body.results, strict=True)):
        if counter_stride(before, after, analysis) == 1:
            start = integer_of(loop.inputs[position], analysis)
            if isinstance(start, int):
                starts[position] = start
    return starts


def counter_stride(before: Value, after: Value, analysis: Analysis) -> int | None:
    """The whole number that an iteration adds to a loop value, if it is always the same."""
    op, operands = after.node.op, after.node.inputs
    if not (op in ("Add", "AddV2", "Sub") and before in operands[: 1 if op == "Sub" else 2]):
        return None
    amount = integer_of(operands[operands[0] is before], analysis)
    return (-amount if op == "Sub" else amount) if isinstance(amount, int) else None


def integer_of(value: Value, analysis: Analysis) -> Dim | None:
    dtype = str(value.type.dtype)
    return (
        analysis[value].scalar() if dtype.startswith("int") and analysis[value].dims == () else None
    )


def picked_step(node: Node, analysis: Analysis) -> tuple[Any, Value | None]:
    """The axis and the index, if the node takes one entry of its first operand."""
    if node.op == "TensorListGetItem":
        return 0, node.inputs[1]
    if node.op == "GatherV2":
        index = None if node.attrs.get("batch_dims") else node.inputs[1]
        return analysis[node.inputs[2]].scalar(), index
    if node.op != "StridedSlice":
        return None, None
    begin, strides = node.inputs[1].node, analysis[node.inputs[3]].listed()
    if begin.op != "Pack" or strides != [1] * len(begin.inputs):
        return None, None
    key = slice_key(node, begin.inputs, begin.inputs, strides)
    picks = [(axis, item) for axis, item in enumerate(key) if item != slice(None, None, 1)]
    if picks and picks[-1][1] is ...:
        picks.pop()
    return picks[0] if len(picks) == 1 and isinstance(picks[0][1], Value) else (None, None)
