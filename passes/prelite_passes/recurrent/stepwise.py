"""Writing a layer as ordinary ops: in a loop, or unrolled."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from prelite_passes.control_flow.scan import Scan, Step
from prelite_passes.ir import Array, Type
from prelite_passes.ir.types import BOOL
from prelite_passes.recurrent import cells
from prelite_passes.recurrent.recurrence import LAYER_NAME, Output, Outputs, Recurrence
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr

MAX_UNROLLED_STEPS = 1000

_STEP_COUNTS = (4, 3, 2)
_ENTRY_COST = 4
"""LiteRT prepares a body on each entry, at about this many iterations for each step in it."""
_CACHED_BYTES = 288 << 10
"""The most bytes of weights in one iteration. Past this, a larger body was measured as slower."""


def write_loop(
    b: Builder, layer: Recurrence, times: cells.Product = cells.plain_product, *, compact: bool
) -> Outputs:
    stepper, units = _Stepper(b, layer, times), layer.cell.units
    count = 1 if compact or layer.mask else steps_per_iteration(layer, layer.cell.recurrent_kernel)
    step, sequences, rows = stepper.step, stepper.sequences, layer.batch and count * layer.batch
    if count > 1:
        step, sequences = partial(take_steps, b, step, count, 0), [grouped(b, sequences[0], count)]
    scan = Scan(b, layer.cell.kind, step, sequences, (rows, units))
    if layer.needs_sequence:
        sequence, states = scan.outputs_and_states(stepper.states)
        sequence = ungrouped(b, sequence, layer) if count > 1 else sequence
    else:
        sequence, states = None, scan.final_states(stepper.states)
    states[0].value.node.attrs[LAYER_NAME] = layer.name
    return stepper.outputs(sequence, states)


def steps_per_iteration(layer: Recurrence, weights: Array, least_iterations: int = 0) -> int:
    """Return how many steps one iteration of the layer's loop should take.

    Several steps share the cost of an iteration, but XNNPACK packs the weights for each.
    """
    steps = layer.steps if layer.batch else None
    fitting = (
        count
        for count in _STEP_COUNTS
        if steps
        and not steps % count
        and steps // count >= max(least_iterations, _ENTRY_COST * count)
    )
    return next((count for count in fitting if count * weights.nbytes <= _CACHED_BYTES), 1)


def grouped(b: Builder, sequence: Expr, count: int) -> Expr:
    """Reshape a sequence so that each row has `count` steps, one after another along the batch."""
    steps, batch, width = sequence.sizes
    return b.reshape(sequence, [steps // count, count * batch, width])


def ungrouped(b: Builder, sequence: Expr, layer: Recurrence) -> Expr:
    return b.reshape(sequence, [layer.steps, layer.batch, layer.cell.units])


def take_steps(
    b: Builder, step: Step, count: int, axis: int, rows: Sequence[Expr], states: Sequence[Expr]
) -> tuple[Expr, list[Expr]]:
    """Take the steps of one `grouped` row, whose batch is along `axis`."""
    outputs = []
    for row in b.split(rows[0], count, axis):
        output, states = step([row], states)
        outputs.append(output)
    return b.concat(outputs, axis), list(states)


def projection(b: Builder, layer: Recurrence) -> Expr:
    """The input's part in the gates, as [steps, batch, gates]."""
    cell, steps = layer.cell, layer.steps_in_order(b)
    # With an identity for a kernel, the model has hoisted the product already.
    return b.op("BiasAdd", steps if _is_identity(cell.kernel) else steps @ cell.kernel, cell.bias)


def write_unrolled(b: Builder, layer: Recurrence) -> Outputs:
    assert layer.steps
    stepper = _Stepper(b, layer, cells.plain_product)
    states, outputs = stepper.states, []
    for rows in zip(*(b.unstack(each, layer.steps) for each in stepper.sequences), strict=True):
        output, states = stepper.step(rows, states)
        outputs.append(output)
    return stepper.outputs(b.stack(outputs) if layer.needs_sequence else None, states)


def _is_identity(kernel: Array) -> bool:
    return len(set(kernel.shape)) == 1 and np.array_equal(kernel, np.eye(len(kernel), dtype=bool))


class _Stepper:
    """Makes the steps of one layer.

    With a mask, one more state follows the cell's own: the latest output.
    """

    def __init__(self, b: Builder, layer: Recurrence, times: cells.Product) -> None:
        self._b, self._layer, self._times = b, layer, times
        self.sequences = [projection(b, layer)]
        self.states = layer.initial_states(b)
        if mask := layer.mask:
            self.sequences.append(b.with_type(mask.keep, Type(BOOL, (layer.steps, layer.batch, 1))))
            if mask.held or layer.needs_last:
                self.states.append(layer.first_output(b))

    def step(self, rows: Sequence[Expr], states: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        b, layer = self._b, self._layer
        own, latest = states[: len(layer.states)], states[len(layer.states) :]
        after = cells.step(b, layer.cell, rows[0], own, self._times)
        if layer.mask is None:
            return after[0], after
        choose = partial(b.where, rows[1])
        output = choose(after[0], latest[0] if layer.mask.held else 0.0)
        return output, [*map(choose, after, own), *[output] * len(latest)]

    def outputs(self, sequence: Expr | None, states: list[Expr]) -> Outputs:
        count = len(self._layer.states)
        outputs = dict(zip((Output.HIDDEN, Output.CELL), states[:count], strict=False))
        outputs[Output.LAST] = states[count] if states[count:] else states[0]
        return outputs if sequence is None else {**outputs, Output.SEQUENCE: sequence}
