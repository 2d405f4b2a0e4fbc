"""This module recognizes and normalizes loops that read one step in each iteration."""

from dataclasses import dataclass

from prelite_passes.analysis.counters import counter_starts, picked_step
from prelite_passes.analysis.inference import Analysis
from prelite_passes.control_flow.loop_edits import Loop
from prelite_passes.ir import Attributes, Module, Node, Rewriter, Uses, Value
from prelite_passes.ir.opcodes import WHILES
from prelite_passes.ir.types import VARIANT
from prelite_passes.ops.effects import Effect
from prelite_passes.ops.facts import Dim
from prelite_passes.ops.formulas import Exact, Formula
from prelite_passes.recurrent.counting import trip_count
from prelite_passes.recurrent.recurrence import NotRecurrentError
from prelite_passes.rewrite.builder import Builder
from prelite_passes.streaming.dependence import NotStreamableError
from prelite_passes.streaming.sizes import Sizes

NOT_ONE_ITERATION_PER_STEP = "does not run one iteration for each step"
INDEXES_BY_STEP = "indexes a table by the step number"


@dataclass(frozen=True)
class StepLoop:
    """This describes a step loop, and refers to each value by its position as an operand."""

    loop: Loop
    counter: int
    first_step: int
    """The loop starts at this step. It is 1 for a `tf.scan` whose initial state is step 0."""
    reads: dict[Node, int]
    """This maps each node that takes the current step to the sequence that it reads."""
    axes: dict[int, int]
    """This maps each sequence to the axis along which it is read."""
    outputs: list[int]
    """These are the lists to which each iteration writes one step."""
    latest: list[int]
    """These are the lists of one item, which each iteration overwrites."""
    states: list[int]
    """These are the tensors that change from one iteration to the next."""


def read_loop(node: Node, facts: Analysis) -> StepLoop:
    """Describe a While as a `StepLoop`, or raise `NotStreamableError` if it is not one."""
    loop = Loop(facts.module, node)
    body, arguments = loop.body, loop.body.arguments
    if not {body.name, loop.condition.name} <= facts.owned:
        raise NotStreamableError
    if facts.effects.of(node) == Effect.WRITES:
        raise NotStreamableError("has side effects")
    starts = counter_starts(node, body, facts)
    counters = {arguments[position]: start for position, start in starts.items()}
    reads, axes, indices = {}, dict[int, int](), []
    for inner in body.body.nodes:
        axis, index = picked_step(inner, facts)
        if index is not None and index in counters:
            source = inner.inputs[0]
            if source not in arguments or not loop.is_invariant(arguments.index(source)):
                raise NotStreamableError(INDEXES_BY_STEP)
            reads[inner] = position = arguments.index(source)
            if not isinstance(axis, int) or axis < 0 or axes.setdefault(position, axis) != axis:
                raise NotStreamableError
            indices.append(index)
    if len({counters[index] for index in indices}) != 1 or counters[indices[0]] not in (0, 1):
        raise NotStreamableError("does not read its steps in order, from the first")
    first = counters[indices[0]]
    try:
        count, lengths = trip_count(node, loop.condition, starts, facts)
    except NotRecurrentError as error:
        raise NotStreamableError(f"is a loop, and {error}") from None
    steps = {_length(node.inputs[position], axis, facts) for position, axis in axes.items()}
    if lengths or not isinstance(count, int | Formula) or steps != {count + first}:
        raise NotStreamableError(NOT_ONE_ITERATION_PER_STEP)
    counter = arguments.index(indices[0])
    found = StepLoop(loop, counter, first, reads, axes, [], [], [])
    _classify_carried_values(found, counters, count + first, facts)
    return found


def _length(sequence: Value, axis: int, facts: Analysis) -> Dim | None:
    if sequence.type.dtype == VARIANT:
        if sequence.node.op != "TensorListFromTensor":
            raise NotStreamableError("reads a list that was not made from a tensor's rows")
        sequence = sequence.node.inputs[0]
    return (facts[sequence].dims or [None] * (axis + 1))[axis]


def _classify_carried_values(
    found: StepLoop, counters: dict[Value, int], length: Exact, facts: Analysis
) -> None:
    """Add each value that the loop changes to the `states`, `outputs` or `latest` of `found`."""
    loop, uses = found.loop, Uses(found.loop.body)
    for position, before in enumerate(loop.body.arguments):
        if loop.is_invariant(position):
            continue
        if before.type.dtype != VARIANT:
            found.states.append(position)
            continue
        write, creator = loop.body.body.results[position].node, loop.node.inputs[position].node
        if found.first_step and creator.op == "TensorListSetItem":
            creator = creator.inputs[0].node
        is_written = write.op == "TensorListSetItem" and uses.readers(before) == [write]
        if not is_written or uses.readers(write.output) or creator.op != "TensorListReserve":
            raise NotStreamableError("carries a list that is not a write-only output")
        size = facts[creator.inputs[1]].scalar()
        if counters.get(write.inputs[1]) == found.first_step and size in (length, 0):
            found.outputs.append(position)
        elif facts[write.inputs[1]].scalar() == 0 and size == 1 and not found.first_step:
            found.latest.append(position)
        else:
            raise NotStreamableError("does not write one step in each iteration")


def normalize_loops(module: Module, sizes: Sizes) -> bool:
    """Bring each step loop into one form, and return whether there was any.

    In that form a loop gathers its steps from tensors, by a new counter that has no other use. The
    model's own counters become ordinary states, if they are still needed.
    """
    found = []
    for node in (each for each in module.graph.body.nodes if each.op in WHILES):
        try:
            found.append(read_loop(node, sizes.facts))
        except NotStreamableError:
            continue
    uses = Uses(module.graph)
    with Rewriter(module, module.graph) as rewriter:
        for each in found:
            b = Builder.before(each.loop.node, rewriter, sizes.general_facts)
            if not each.first_step or _start_at_zero(each, b, sizes.facts, uses):
                _normalize(each, b)
        for node in module.graph.body.nodes if found else ():
            is_row = node.op == "TensorListGetItem" and sizes.facts[node.inputs[1]].scalar() == 0
            if is_row and (rows := node.inputs[0].node).op == "TensorListFromTensor":
                b = Builder.before(node, rewriter, sizes.general_facts)
                rewriter.replace(node, [b.wrap(rows.inputs[0])[0].value])
    return bool(found)


def _normalize(found: StepLoop, b: Builder) -> None:
    """Give the loop a new counter and bound, and use them to read, write and stop."""
    loop = found.loop
    for position in found.axes:
        if (operand := loop.node.inputs[position]).type.dtype == VARIANT:
            loop.replace_operand(position, operand.node.inputs[0])
    position, axis = next(iter(found.axes.items()))
    counter = loop.carry(b.expr(0).value)
    bound = loop.carry(b.expr(b.wrap(loop.node.inputs[position]).size(axis)).value)
    arguments, results = loop.body.arguments, loop.body.body.results
    with Builder.at_end(loop.body, b.analysis) as inner:
        results[counter] = (inner.wrap(arguments[counter]) + 1).value
        for node, position in found.reads.items():
            node.inputs[1:] = arguments[counter], inner.expr(found.axes[position]).value
            node.op, node.attrs, node.origin = "GatherV2", Attributes(), None
    for position in found.outputs:
        write = results[position].node
        write.inputs[1] = arguments[counter]
        write.attrs = write.attrs.without("resize_if_index_out_of_bounds")
        resize_list(loop, position, loop.node.inputs[bound], b)
    with Builder.at_end(loop.condition, b.analysis) as inner:
        tested = loop.condition.arguments
        loop.condition.body.results[0] = (inner.wrap(tested[counter]) < tested[bound]).value


def resize_list(loop: Loop, position: int, length: Value, b: Builder) -> None:
    """Give the loop a new, empty output list of this length in place of its operand."""
    old = loop.node.inputs[position].node
    (new,) = b.unchecked(old.op, [old.inputs[0], length], [old.output.type], **old.attrs)
    loop.node.inputs[position] = new.value


def _start_at_zero(found: StepLoop, b: Builder, facts: Analysis, uses: Uses) -> bool:
    """Make a loop that starts at step 1 start at step 0, and return whether that was possible.

    The added iteration copies step 0 into the state, as the model did ahead of the loop.
    """
    loop, node = found.loop, found.loop.node
    results = loop.body.body.results
    sequences = {node.inputs[position]: read.output for read, position in found.reads.items()}
    rows = {}
    for position in found.states:
        start = node.inputs[position].node
        if start.op == "TensorListGetItem" and facts[start.inputs[1]].scalar() == 0:
            rows[position] = sequences.get(start.inputs[0])
        elif uses.is_used(node.outputs[position]) or not _is_only_an_index(found, position):
            return False
    sources = {}
    for position in found.outputs:
        first, write = node.inputs[position].node, results[position].node
        if first.op != "TensorListSetItem" or facts[first.inputs[1]].scalar() != 0:
            return False
        items = first.inputs[2], write.inputs[2]
        sources[position] = next((n for n in rows if (node.inputs[n], results[n]) == items), -1)
    if -1 in sources.values() or None in rows.values():
        return False
    started = loop.carry(b.expr(0.0).value)
    with Builder.at_end(loop.body, b.analysis) as inner:
        has_started = inner.wrap(loop.body.arguments[started]) > 0.5
        results[started] = inner.expr(1.0).value
        for position, row in rows.items():
            results[position] = inner.where(has_started, results[position], row).value
            node.inputs[position] = b.zeros_like(node.inputs[position]).value
    for position, state in sources.items():
        results[position].node.inputs[2] = results[state]
        node.inputs[position] = node.inputs[position].node.inputs[0]
    return True


def _is_only_an_index(found: StepLoop, position: int) -> bool:
    """Return whether the value is used only to select the step that is read and written."""
    body = found.loop.body
    accesses = {*found.reads, *(body.body.results[each].node for each in found.outputs)}
    increment = body.body.results[position]
    uses = Uses(body)
    readers = set(uses.readers(body.arguments[position])) - {increment.node}
    return readers <= accesses and not uses.readers(increment)
