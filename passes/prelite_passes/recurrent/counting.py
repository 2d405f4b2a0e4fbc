"""How many iterations a loop takes."""

from functools import reduce

from prelite_passes.analysis.counters import integer_of
from prelite_passes.analysis.flow import invocations
from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Function, Node, Value
from prelite_passes.ops.facts import Dim
from prelite_passes.ops.formulas import Formula, minimum
from prelite_passes.recurrent.recurrence import NotRecurrentError


def trip_count(
    loop: Node, condition: Function, starts: dict[int, int], analysis: Analysis
) -> tuple[Dim, Value | None]:
    """Return the loop's number of iterations, and the sequence lengths that may end it early.

    The condition must consist only of counters that stay below fixed bounds. The lengths are None
    unless the loop stops once the longest of them has passed.
    """
    body = (invocations(analysis.module, loop) or [])[0].function
    entries = zip(condition.arguments, body.arguments, body.body.results, loop.inputs, strict=True)
    outer = {own: value for own, before, after, value in entries if before is after}
    lengths = None
    counters = {condition.arguments[position]: start for position, start in starts.items()}
    counts: set[Dim] = set()
    pending = list(condition.body.results)
    for value in pending:
        node = value.node
        if node.op == "LogicalAnd":
            pending += node.inputs
            continue
        if analysis[value].sizes == () and analysis[value].array:
            continue
        operands = {"Less": node.inputs, "Greater": node.inputs[::-1]}.get(node.op)
        if not operands or operands[0] not in counters:
            raise NotRecurrentError("its condition may stop it early")
        start, bound = counters[operands[0]], integer_of(operands[1], analysis)
        if bound is None and not start:
            bound, longest = _clamped(outer.get(operands[1], operands[1]), analysis)
            lengths = lengths or longest
        if bound is None or (start and not isinstance(bound, int | Formula)):
            raise NotRecurrentError("it is not known to take as many steps as its input has")
        counts.add(bound - start if isinstance(bound, int | Formula) else bound)
    numbers = [count for count in counts if isinstance(count, int | Formula)]
    if not counts or (len(counts) > 1 and len(numbers) < len(counts)):
        raise NotRecurrentError("it is not known to take as many steps as its input has")
    return reduce(minimum, numbers) if numbers else counts.pop(), lengths


def _clamped(bound: Value, analysis: Analysis) -> tuple[Dim | None, Value | None]:
    """Return the steps and the sequence lengths in a bound that `dynamic_rnn` has written.

    That bound is min(steps, max(1, longest)), where `longest` may be `steps`. What is not found is
    None.
    """
    if bound.node.op != "Minimum" or bound.node.inputs[1].node.op != "Maximum":
        return None, None
    steps, (one, longest) = (
        integer_of(bound.node.inputs[0], analysis),
        bound.node.inputs[1].node.inputs,
    )
    if integer_of(one, analysis) != 1:
        return None, None
    if longest.node.op == "Max" and analysis[longest].dims == ():
        return steps, longest.node.inputs[0]
    return steps if integer_of(longest, analysis) == steps else None, None
