"""Writing a layer as ordinary ops: in a loop, or unrolled."""

from functools import partial

import numpy as np

from prelite_passes.control_flow.scan import Scan, Step
from prelite_passes.ir import Array, Builder, Module, Type, Value
from prelite_passes.ir.types import BOOL, FLOAT32
from prelite_passes.recurrent import cells
from prelite_passes.recurrent.recurrence import LAYER_NAME, Output, Recurrence

MAX_UNROLLED_STEPS = 1000

_STEP_COUNTS = (4, 3, 2)
_ENTRY_COST = 4
"""LiteRT prepares a body on each entry, at about this many iterations for each step in it."""
_CACHED_BYTES = 288 << 10
"""Of weights in one iteration. Past this, a larger body was slower than a smaller one."""


def write_loop(
    module: Module,
    layer: Recurrence,
    builder: Builder,
    times: cells.Product = cells.plain_product,
    *,
    compact: bool,
) -> dict[Output, Value]:
    stepper, units = _Stepper(layer, builder, times), layer.cell.units
    step, sequences, row = stepper.step, stepper.sequences, (layer.batch, units)
    count = 1 if compact or layer.mask else steps_per_iteration(layer, layer.cell.recurrent_kernel)
    output = row
    if count > 1:
        step = partial(take_steps, stepper.step, count, 0)
        sequences, output = [grouped(builder, sequences[0], count)], (count * (row[0] or 0), units)
    scan = Scan(module, layer.cell.kind, step, sequences, [row] * len(stepper.states), output)
    if layer.needs_sequence:
        sequence, states = scan.outputs_and_states(builder, stepper.states)
        sequence = ungrouped(builder, sequence, layer) if count > 1 else sequence
    else:
        sequence, states = None, scan.final_states(builder, stepper.states)
    states[0].node.attrs[LAYER_NAME] = layer.name
    return stepper.outputs(sequence, states)


def steps_per_iteration(layer: Recurrence, weights: Array, least_iterations: int = 0) -> int:
    """Several steps share the cost of an iteration, but XNNPACK packs the weights for each."""
    steps = layer.steps if layer.batch else None
    fitting = (
        count
        for count in _STEP_COUNTS
        if steps
        and not steps % count
        and steps // count >= max(least_iterations, _ENTRY_COST * count)
    )
    return next((count for count in fitting if count * weights.nbytes <= _CACHED_BYTES), 1)


def grouped(builder: Builder, sequence: Value, count: int) -> Value:
    """With `count` steps in each row, one after another along the batch."""
    steps, batch, width = (size or 0 for size in sequence.type.shape or ())
    shape = (steps // count, count * batch, width)
    return builder.op("Reshape", sequence, shape, shape=shape)


def ungrouped(builder: Builder, sequence: Value, layer: Recurrence) -> Value:
    shape = (layer.steps or 0, layer.batch or 0, layer.cell.units)
    return builder.op("Reshape", sequence, shape, shape=shape)


def take_steps(
    step: Step, count: int, axis: int, builder: Builder, rows: list[Value], states: list[Value]
) -> tuple[Value, list[Value]]:
    """The steps of one `grouped` row, whose batch is along `axis`."""
    if count == 1:
        return step(builder, rows, states)
    outputs = []
    for row in builder.node("Split", [axis, rows[0]], [Type(FLOAT32)] * count).outputs:
        output, states = step(builder, [row], states)
        outputs.append(output)
    return builder.op("ConcatV2", *outputs, axis), states


def projection(builder: Builder, layer: Recurrence) -> Value:
    """The input's part in the gates, as [steps, batch, gates]."""
    cell, steps = layer.cell, layer.steps_in_order(builder)
    if _is_identity(cell.kernel):  # The model has hoisted it already.
        projected = builder.op("BiasAdd", steps, cell.bias)
    else:
        projected = cells.project(builder, steps, cell.kernel, cell.bias)
    projected.type = Type(FLOAT32, (layer.steps, layer.batch, len(cell.bias)))
    return projected


def write_unrolled(layer: Recurrence, builder: Builder) -> dict[Output, Value]:
    assert layer.steps
    stepper = _Stepper(layer, builder, cells.plain_product)
    rows = [
        builder.node("Unpack", [each], [Type(each.type.dtype)] * layer.steps, axis=0).outputs
        for each in stepper.sequences
    ]
    states, outputs = stepper.states, []
    for inputs in zip(*rows, strict=True):
        output, states = stepper.step(builder, list(inputs), states)
        outputs.append(output)
    sequence = builder.op("Pack", *outputs, axis=0) if layer.needs_sequence else None
    return stepper.outputs(sequence, states)


def _is_identity(kernel: Array) -> bool:
    return len(set(kernel.shape)) == 1 and np.array_equal(kernel, np.eye(len(kernel), dtype=bool))


class _Stepper:
    """With a mask, one more state follows the cell's own: the latest output."""

    def __init__(self, layer: Recurrence, builder: Builder, times: cells.Product) -> None:
        self._times = times
        self._layer = layer
        mask = layer.mask
        self.sequences = [projection(builder, layer)]
        self.states = list(layer.states)
        if mask:
            keep = builder.node(
                "Identity", [mask.keep], [Type(BOOL, (layer.steps, layer.batch, 1))]
            )
            self.sequences.append(keep.output)
            if mask.held or layer.needs_last:
                self.states.append(layer.first_output(builder))

    def step(
        self, builder: Builder, rows: list[Value], states: list[Value]
    ) -> tuple[Value, list[Value]]:
        layer = self._layer
        own, latest = states[: len(layer.states)], states[len(layer.states) :]
        after = cells.step(builder, layer.cell, rows[0], own, self._times)
        if layer.mask is None:
            return after[0], after

        def choose(taken: Value, skipped: Value) -> Value:
            return builder.op("SelectV2", rows[1], taken, skipped, to=FLOAT32)

        skipped = latest[0] if layer.mask.held else builder.value(np.zeros((), np.float32))
        output = choose(after[0], skipped)
        return output, [*map(choose, after, own), *[output] * len(latest)]

    def outputs(self, sequence: Value | None, states: list[Value]) -> dict[Output, Value]:
        count = len(self._layer.states)
        outputs = dict(zip((Output.HIDDEN, Output.CELL), states[:count], strict=False))
        outputs[Output.LAST] = states[count] if states[count:] else states[0]
        return outputs if sequence is None else {**outputs, Output.SEQUENCE: sequence}
