"""Ops that carry a state from each step to the next: known layers, other loops, running sums."""

from dataclasses import replace

import numpy as np

from prelite_passes.ir import Node, Uses, Value
from prelite_passes.recurrent.held_layers import layer_of
from prelite_passes.streaming.memory import Memory
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.step_loops import (
    BY_POSITION,
    NOT_BY_STEP,
    StepLoop,
    read_loop,
    reserve_again,
)
from prelite_passes.streaming.timing import (
    LATE,
    Summary,
    Tangled,
    TangledError,
    Timed,
    Timing,
)


def layer(site: Site) -> list[Timing | None]:
    if site.position == 0 and site.first.axis == 1:
        return _within_each_step(site)
    if site.timed.get(0) != Timed(0):
        raise TangledError
    site.align()
    clock, node = site.first.clock, site.node
    if clock.lag:
        site.edits.append(lambda memory: _pause_during_warm_up(node, clock.lag, memory))
    return [replace(site.first, clock=clock.anchored_at(node)), *[_last(site)] * 3]


def _within_each_step(site: Site) -> list[Timing | None]:
    """The stream's steps are the layer's batch, as when it runs over a frame's frequencies."""
    node, layer = site.node, layer_of(site.node)
    states = range(1, len(layer.states) + 1)
    if layer.mask or not all(site.probe.is_zero(node.inputs[at]) for at in states):
        raise TangledError("runs within each step, but has a mask or an initial state")
    site.timed = {0: site.first}
    site.align()

    def start_each_row(memory: Memory) -> None:
        sizes: list[Value | int] = [memory.size(node.inputs[0], 1), layer.cell.units]
        node.inputs[1:] = [memory.builder.fill(sizes, np.zeros((), np.float32))] * len(states)

    site.edits.append(start_each_row)
    return [site.first, *[replace(site.first, axis=0)] * 3]


def _pause_during_warm_up(node: Node, lag: int, memory: Memory) -> None:
    """The steps before the model's first are masked, so that they leave the state as it is."""
    b, steps, place = memory.builder, node.inputs[0], len(layer_of(node).states) + 1
    keep = b.op("Reshape", memory.real_steps(steps, 0, lag), [-1, 1, 1])
    if node.inputs[place:]:
        node.inputs[place] = b.op("LogicalAnd", node.inputs[place], keep)
    else:
        rows = b.fill([1, memory.size(steps, 1), 1], np.ones((), bool))
        node.inputs.append(b.op("LogicalAnd", keep, rows))


def _last(site: Site) -> Timing:
    clock = site.first.clock
    return Tangled(site.node, LATE) if clock.delay else Summary(history=clock.history)


def running_sum(site: Site) -> Timed:
    node, axis = site.node, site.first.axis
    if node.attrs.get("reverse"):
        raise TangledError("runs backwards in time")
    site.need_own_axis()
    site.align()
    site.silence_warm_up()

    def carry_total(memory: Memory) -> None:
        b = memory.builder
        total = memory.new_state(node.output, site.probe.opened(node.output, axis, 1), "total")
        sums = b.op("Cumsum", b.op("ConcatV2", total, node.inputs[0], axis), axis)
        memory.keep(total, memory.sliced(sums, axis, -1, 0))
        bounds = (0, -1) if node.attrs.get("exclusive") else (1, 0)
        memory.rewriter.replace(node, [memory.sliced(sums, axis, *bounds)])

    site.edits.append(carry_total)
    return site.with_clock(site.first.clock.anchored_at(node))


def loop(site: Site) -> list[Timing | None]:
    node, found = site.node, read_loop(site.node, site.probe.facts)
    site.need_own_axis()
    if found.first:
        raise TangledError(NOT_BY_STEP)
    _need_current_step(site, found)
    site.align()
    states = [position for position in found.states if position != found.counter]
    shapes = {position: site.probe.opened(node.outputs[position]) for position in states}
    afresh = [
        position
        for position in states
        if site.first.clock.lag or not site.probe.is_zero(node.inputs[position])
    ]

    def carry_states(memory: Memory) -> None:
        _open(site, found, memory)
        _start_afresh(site, found, afresh, memory)
        for position, shape in shapes.items():
            node.inputs[position] = memory.new_state(node.inputs[position], shape, "state")
            memory.keep(node.inputs[position], node.outputs[position])

    site.edits.append(carry_states)
    clock = site.first.clock.anchored_at(node) if states else site.first.clock
    timings: dict[int, Timing] = {
        **dict.fromkeys((*states, *found.latest), _last(site)),
        **dict.fromkeys(found.outputs, Timed(0, clock=clock)),
        **site.timed,
        found.counter: Tangled(node, "counts the steps of the whole sequence"),
    }
    return [timings.get(position) for position in range(len(node.outputs))]


def _need_current_step(site: Site, found: StepLoop) -> None:
    body = found.loop.body
    uses = Uses(body)
    for position, timed in site.timed.items():
        others = set(uses.readers(body.arguments[position])) - found.reads.keys()
        measures = (site.probe.spares_axis(each, timed.axis, uses) for each in others)
        if found.axes.get(position) != timed.axis or not all(measures):
            raise TangledError("reads more than the current step")
    if found.axes.keys() - site.timed.keys():
        raise TangledError(BY_POSITION)


def _open(site: Site, found: StepLoop, memory: Memory) -> None:
    """Run for as many steps as the piece has."""
    loop, b = found.loop, memory.builder
    for position, timed in site.timed.items():
        shape = site.probe.opened(memory.originals[position], timed.axis)
        loop.replace_operand(position, b.op("Identity", loop.node.inputs[position], shape=shape))
    length = memory.size(loop.node.inputs[site.position], site.first.axis)
    test: Node = loop.condition.body.results[0].node
    loop.node.inputs[loop.condition.arguments.index(test.inputs[1])] = length
    for position in found.outputs:
        reserve_again(loop, position, length, b)


def _start_afresh(site: Site, found: StepLoop, states: list[int], memory: Memory) -> None:
    """Up to the model's first step, these states are what the model starts them with."""
    if not states:
        return
    loop, timed = found.loop, site.first
    steps = loop.node.inputs[site.position]
    started = loop.carry(memory.real_steps(steps, timed.axis, timed.clock.lag + 1))
    arguments, results = loop.body.arguments, loop.body.body.results
    readers, current = list(loop.body.body.nodes), {}
    with loop.in_body() as b:
        goes_on = b.op("GatherV2", arguments[started], arguments[found.counter], 0, shape=())
        for position in states:
            own, initial = arguments[position], loop.carry(loop.node.inputs[position])
            operands = goes_on, own, arguments[initial]
            current[own] = b.node("SelectV2", operands, [own.type]).output
    for values in results, *(reader.inputs for reader in readers):
        values[:] = [current.get(value, value) for value in values]
