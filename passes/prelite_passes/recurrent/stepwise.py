"""Writing a layer as ordinary ops: in a loop, or unrolled."""

import numpy as np

from prelite_passes.control_flow.scan import Scan
from prelite_passes.ir import Builder, Module, Type, Value
from prelite_passes.ir.types import BOOL, FLOAT32
from prelite_passes.recurrent import cells
from prelite_passes.recurrent.recurrence import LAYER_NAME, Output, Recurrence

MAX_UNROLLED_STEPS = 1000


def write_loop(
    module: Module, layer: Recurrence, builder: Builder, times: cells.Product = cells.plain_product
) -> dict[Output, Value]:
    stepper = _Stepper(layer, builder, times)
    scan = Scan(module, layer.cell.kind, stepper.step, stepper.sequences, layer.cell.units)
    if layer.needs_sequence:
        sequence, states = scan.outputs_and_states(builder, stepper.states)
    else:
        sequence, states = None, scan.final_states(builder, stepper.states)
    states[0].node.attrs[LAYER_NAME] = layer.name
    return stepper.outputs(sequence, states)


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


class _Stepper:
    """With a mask, one more state follows the cell's own: the latest output."""

    def __init__(self, layer: Recurrence, builder: Builder, times: cells.Product) -> None:
        self._times = times
        self._layer = layer
        cell, mask = layer.cell, layer.mask
        projected = layer.steps_in_order(builder)
        if np.array_equal(cell.kernel, np.eye(cell.features)):  # The model has hoisted it already.
            projected = builder.op("BiasAdd", projected, cell.bias)
        else:
            projected = cells.project(builder, projected, cell.kernel, cell.bias)
        projected.type = Type(FLOAT32, (layer.steps, layer.batch, len(cell.bias)))
        self.sequences = [projected]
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
