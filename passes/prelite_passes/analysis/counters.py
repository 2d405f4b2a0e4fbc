"""Which of a loop's values count its iterations."""

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Function, Node, Value
from prelite_passes.ops.facts import Dim


def counter_starts(loop: Node, body: Function, analysis: Analysis) -> dict[int, int]:
    """By position, the first value of each loop value that goes up by one."""
    starts = {}
    for position, (before, after) in enumerate(zip(body.arguments, body.body.results, strict=True)):
        if after.node.op in ("Add", "AddV2") and before in after.node.inputs:
            stride = after.node.inputs[after.node.inputs[0] is before]
            start = integer_of(loop.inputs[position], analysis)
            if integer_of(stride, analysis) == 1 and isinstance(start, int):
                starts[position] = start
    return starts


def integer_of(value: Value, analysis: Analysis) -> Dim | None:
    dtype = str(value.type.dtype)
    return (
        analysis[value].scalar() if dtype.startswith("int") and analysis[value].dims == () else None
    )
