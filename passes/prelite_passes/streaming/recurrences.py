"""These are the streaming rules for recurrent layers, other loops and running sums."""

from dataclasses import replace

from prelite_passes.ir import Node, Uses
from prelite_passes.ir.types import BOOL, FLOAT32
from prelite_passes.recurrent.held_layers import layer_of
from prelite_passes.rewrite.builder import Builder
from prelite_passes.streaming.dependence import (
    BACKWARDS,
    Dependence,
    NotStreamable,
    NotStreamableError,
    PerStep,
)
from prelite_passes.streaming.editor import NodeEditor, sliced
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.step_loops import (
    INDEXES_BY_STEP,
    NOT_ONE_ITERATION_PER_STEP,
    StepLoop,
    read_loop,
    resize_list,
)


def layer(site: Site) -> list[Dependence | None]:
    """Stream an LSTM, GRU or simple RNN. `Streamer` turns its states into inputs and outputs."""
    if site.position == 0 and site.first.axis == 1:
        return _layer_within_step(site)
    if site.sequences.get(0) != PerStep(0):
        raise NotStreamableError
    site.align()
    timing, node = site.first.timing, site.node
    if timing.lag:
        site.edits.append(lambda editor: _pause_during_warm_up(node, timing.lag, editor))
    return [replace(site.first, timing=timing.with_boundary_op(node)), *[site.last_step()] * 3]


def _layer_within_step(site: Site) -> list[Dependence | None]:
    """Stream a layer whose batch axis is the time axis, such as one over a frame's frequencies."""
    node, layer = site.node, layer_of(site.node)
    states = range(1, len(layer.states) + 1)
    if layer.mask or not all(site.sizes.is_zero(node.inputs[at]) for at in states):
        raise NotStreamableError("runs within a single step, and has a mask or an initial state")
    site.sequences = {0: site.first}
    site.align()

    def zero_initial_states(editor: NodeEditor) -> None:
        zeros = editor.builder.zeros([editor.input(0).size(1), layer.cell.units], FLOAT32)
        node.inputs[1:] = [zeros.value] * len(states)

    site.edits.append(zero_initial_states)
    return [site.first, *[replace(site.first, axis=0)] * 3]


def _pause_during_warm_up(node: Node, lag: int, editor: NodeEditor) -> None:
    """Mask the warm-up steps, so that they do not change the layer's state."""
    b, steps, mask_position = editor.builder, editor.input(0), len(layer_of(node).states) + 1
    keep = editor.along(editor.valid_steps(steps, 0, lag), 0, 3)
    if node.inputs[mask_position:]:
        editor.set_input(mask_position, editor.input(mask_position) & keep)
    else:
        node.inputs.append((keep & b.full([1, steps.size(1), 1], True, BOOL)).value)


def running_sum(site: Site) -> PerStep:
    """Stream a Cumsum over time, by keeping the total so far in a state."""
    node, axis = site.node, site.first.axis
    if node.attrs.get("reverse"):
        raise NotStreamableError(BACKWARDS)
    site.require_separate_time_axis()
    site.align()
    site.zero_warm_up()
    shape = site.sizes.open_shape(node.output, axis, 1)

    def carry_total(editor: NodeEditor) -> None:
        b, steps = editor.builder, editor.input(0)
        total = editor.new_state(steps.dtype, shape, "total")
        sums = b.op("Cumsum", b.concat([total, steps], axis), axis)
        editor.update_state(total, sliced(sums, axis, -1, 0))
        bounds = (0, -1) if node.attrs.get("exclusive") else (1, 0)
        editor.replace_node(sliced(sums, axis, *bounds))

    site.edits.append(carry_total)
    return site.with_timing(site.first.timing.with_boundary_op(node))


def loop(site: Site) -> list[Dependence | None]:
    """Stream a While that reads one step per iteration. Its carried values become states."""
    node, found = site.node, read_loop(site.node, site.sizes.facts)
    site.require_separate_time_axis()
    if found.first_step:
        raise NotStreamableError(NOT_ONE_ITERATION_PER_STEP)
    _require_current_step_only(site, found)
    site.align()
    states = [position for position in found.states if position != found.counter]
    shapes = {position: site.sizes.open_shape(node.inputs[position]) for position in states}
    if any(site.sizes.facts[node.outputs[at]].shape != shape for at, shape in shapes.items()):
        raise NotStreamableError("carries a value whose shape may change")
    to_initialize = [
        position
        for position in states
        if site.first.timing.lag or not site.sizes.is_zero(node.inputs[position])
    ]

    def carry_states(editor: NodeEditor) -> None:
        _run_for_chunk_length(site, found, editor)
        _initialize_states(site, found, to_initialize, editor)
        for position, shape in shapes.items():
            state = editor.new_state(editor.input(position).dtype, shape, "state")
            editor.set_input(position, state)
            editor.update_state(state, editor.builder.wrap(node.outputs[position]))

    site.edits.append(carry_states)
    timing = site.first.timing.with_boundary_op(node) if states else site.first.timing
    dependences: dict[int, Dependence] = {
        **dict.fromkeys((*states, *found.latest), site.last_step()),
        **dict.fromkeys(found.outputs, PerStep(0, timing=timing)),
        **site.sequences,
        found.counter: NotStreamable(node, "counts the steps of the whole sequence"),
    }
    return [dependences.get(position) for position in range(len(node.outputs))]


def _require_current_step_only(site: Site, found: StepLoop) -> None:
    """Refuse a loop that reads other steps than the current one, or a table by step number."""
    body = found.loop.body
    uses = Uses(body)
    for position, sequence in site.sequences.items():
        others = set(uses.readers(body.arguments[position])) - found.reads.keys()
        reads_no_step = (site.sizes.ignores_axis(each, sequence.axis, uses) for each in others)
        if found.axes.get(position) != sequence.axis or not all(reads_no_step):
            raise NotStreamableError("reads more than the current step")
    if found.axes.keys() - site.sequences.keys():
        raise NotStreamableError(INDEXES_BY_STEP)


def _run_for_chunk_length(site: Site, found: StepLoop, editor: NodeEditor) -> None:
    """Make the loop run once for each step of the chunk."""
    loop, b = found.loop, editor.builder
    for position in site.sequences:  # The loop's own types still state the model's length.
        loop.replace_operand(position, loop.node.inputs[position])
    length = b.expr(editor.input(site.position).size(site.first.axis)).value
    test: Node = loop.condition.body.results[0].node
    loop.node.inputs[loop.condition.arguments.index(test.inputs[1])] = length
    for position in found.outputs:
        resize_list(loop, position, length, b)


def _initialize_states(site: Site, found: StepLoop, states: list[int], editor: NodeEditor) -> None:
    """Make the loop use the model's initial values of `states` up to the model's first step."""
    if not states:
        return
    loop, sequence = found.loop, site.first
    steps = editor.input(site.position)
    started = loop.carry(editor.valid_steps(steps, sequence.axis, sequence.timing.lag + 1).value)
    arguments, results = loop.body.arguments, loop.body.body.results
    readers, current = list(loop.body.body.nodes), {}
    with Builder.at_end(loop.body, editor.builder.analysis) as b:
        has_started = b.gather(arguments[started], arguments[found.counter])
        for position in states:
            carried, initial = arguments[position], loop.carry(loop.node.inputs[position])
            current[carried] = b.where(has_started, carried, arguments[initial]).value
    for values in results, *(reader.inputs for reader in readers):
        values[:] = [current.get(value, value) for value in values]
