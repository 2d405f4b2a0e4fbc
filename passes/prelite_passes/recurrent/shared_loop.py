"""Writing several layers as one loop, since a step costs much the same however small it is.

The layers are the batch of one batched cell. They either run side by side, as the two directions of
a bidirectional layer do, or are a stack, in which each is one iteration behind the one below.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prelite_passes.control_flow.scan import Scan
from prelite_passes.ir import Array, Builder, Module, Value
from prelite_passes.recurrent import cells
from prelite_passes.recurrent.recurrence import LAYER_NAME, Cell, Output, Recurrence
from prelite_passes.recurrent.stepwise import (
    grouped,
    projection,
    steps_per_iteration,
    take_steps,
    ungrouped,
)

_ITERATIONS_PER_DELAY = 4
"""A stack runs on until its top has caught up, which should be a small part of the whole."""


class SharedLoop:
    """The layers have the same fixed steps and batch, the same kind of cell, and no mask."""

    def __init__(self, layers: Sequence[Recurrence], *, is_stack: bool, compact: bool) -> None:
        self._layers, first = layers, layers[0]
        self._units = max(layer.cell.units for layer in layers)
        self._cells = [_widened(layer.cell, self._units) for layer in layers]
        self._delay = (len(layers) - 1) * is_stack
        """The iterations by which the last layer is behind the first."""
        biases = [each.reset_bias[None] for each in self._cells if each.reset_bias is not None]
        self._cell = replace(
            first.cell,
            recurrent_kernel=np.stack([each.recurrent_kernel for each in self._cells]),
            reset_bias=np.stack(biases) if biases else None,
        )
        least = _ITERATIONS_PER_DELAY * self._delay
        self._count = (
            1 if compact else steps_per_iteration(first, self._cell.recurrent_kernel, least)
        )
        self._iterations = (first.steps or 0) // self._count
        self._batch = first.batch or 0
        self._kept = [at for at, layer in enumerate(layers) if layer.needs_sequence]
        """The layers whose sequences something outside reads."""
        self._waits_at_zero = _may_wait_at_zero(layers)

    def write(self, module: Module, b: Builder) -> list[dict[Output, Value]]:
        layers, rows = self._layers, self._count * self._batch
        states = [
            b.op(
                "Pack", *(self._padded(b, *each) for each in zip(layers, own, strict=True)), axis=0
            )
            for own in zip(*(layer.states for layer in layers), strict=True)
        ]
        shapes = [(len(layers), self._batch, self._units)] * len(states)
        if self._delay:
            shapes.append((self._delay, rows, self._units))
            states.append(b.value(np.zeros(shapes[-1], np.float32)))
        output = (len(self._kept) and self._kept[-1] + 1 - self._kept[0], rows, self._units)
        scan = Scan(module, self._cell.kind, self._iterate, self._sequences(b), shapes, output)
        if self._kept:
            sequences, states = scan.outputs_and_states(b, states)
        else:
            sequences, states = None, scan.final_states(b, states)
        states[0].node.attrs[LAYER_NAME] = layers[0].name
        return [self._outputs(b, at, sequences, states) for at in range(len(layers))]

    def _padded(self, b: Builder, layer: Recurrence, state: Value) -> Value:
        extra = self._units - layer.cell.units
        return b.op("Pad", state, np.array([[0, 0], [0, extra]], np.int32)) if extra else state

    def _sequences(self, b: Builder) -> list[Value]:
        """The inputs' part in the gates and, for a stack, which layers are at work."""
        fed = list(zip(self._layers, self._cells, strict=True))[: 1 if self._delay else None]
        parts = [
            grouped(b, projection(b, replace(layer, cell=cell)), self._count) for layer, cell in fed
        ]
        _, *row = parts[0].type.shape or ()
        total = self._iterations + self._delay
        shape = (total, len(parts), *row)
        gates = b.op("Pack", *parts, axis=1, shape=(self._iterations, *shape[1:]))
        if not self._delay:
            return [gates]
        amounts = np.array([[0, self._delay], *[[0, 0]] * 3], np.int32)
        own = np.arange(total)[:, None] - np.arange(len(self._layers))
        is_working = ((own >= 0) & (own < self._iterations)).astype(np.float32)
        return [b.op("Pad", gates, amounts, shape=shape), b.value(is_working[..., None, None])]

    def _iterate(
        self, b: Builder, rows: list[Value], carried: list[Value]
    ) -> tuple[Value, list[Value]]:
        def step(b: Builder, row: list[Value], now: list[Value]) -> tuple[Value, list[Value]]:
            after = cells.step(b, self._cell, row[0], now, cells.plain_product)
            return after[0], after

        gates, before = rows[0], carried[: len(self._layers[0].states)]
        if self._delay:
            upper = self._cells[1:]
            kernels = np.stack([_with_rows(each.kernel, self._units) for each in upper])
            biases = np.stack([each.bias[None] for each in upper])
            handed = b.op("AddV2", b.op("BatchMatMulV2", carried[-1], kernels), biases)
            shape = (len(self._layers), *(gates.type.shape or ())[1:])
            gates = b.op("ConcatV2", gates, handed, 0, shape=shape)
        outputs, after = take_steps(step, self._count, 1, b, [gates], before)
        if self._delay:
            after = [self._chosen(b, rows[1], *pair) for pair in zip(after, before, strict=True)]
            after.append(b.op("Slice", outputs, [0, 0, 0], [self._delay, -1, -1]))
        if self._kept:
            first, last = self._kept[0], self._kept[-1]
            outputs = b.op("Slice", outputs, [first, 0, 0], [last + 1 - first, -1, -1])
        return outputs, after

    def _chosen(self, b: Builder, is_working: Value, new: Value, old: Value) -> Value:
        """A layer that waits computes bounded values, so a product discards them exactly."""
        taken = b.op("Mul", new, is_working)
        if self._waits_at_zero:
            return taken
        return b.op("AddV2", taken, b.op("Mul", old, b.op("Sub", 1.0, is_working)))

    def _outputs(
        self, b: Builder, at: int, sequences: Value | None, states: list[Value]
    ) -> dict[Output, Value]:
        layer = self._layers[at]
        shape = (self._batch, layer.cell.units)
        finals = [
            b.op("Reshape", b.op("Slice", each, [at, 0, 0], [1, *shape]), shape, shape=shape)
            for each in states[: len(layer.states)]
        ]
        outputs = {Output.LAST: finals[0], Output.HIDDEN: finals[0], Output.CELL: finals[-1]}
        if sequences and at in self._kept:
            start = [at if self._delay else 0, at - self._kept[0], 0, 0]
            own = b.op("Slice", sequences, start, [self._iterations, 1, -1, layer.cell.units])
            outputs[Output.SEQUENCE] = ungrouped(b, own, layer)
        return outputs


def _may_wait_at_zero(layers: Sequence[Recurrence]) -> bool:
    """Whether all start from zeros, and nothing reads the final states of those below the top."""
    states = (each for layer in layers for each in layer.constant_states)
    starts = (None if each is None else each.array for each in states)
    roles = {role for layer in layers[:-1] for role in layer.readers.values()}
    return roles <= {Output.SEQUENCE} and all(a is not None and not a.any() for a in starts)


def _widened(cell: Cell, units: int) -> Cell:
    """With more units, whose weights are zero, so that they stay zero and nothing reads them."""

    def columns(array: Array) -> Array:
        gates = array.reshape(*array.shape[:-1], -1, cell.units)
        amounts = [*[(0, 0)] * array.ndim, (0, units - cell.units)]
        return np.pad(gates, amounts).reshape(*array.shape[:-1], -1)

    return replace(
        cell,
        kernel=columns(cell.kernel),
        recurrent_kernel=_with_rows(columns(cell.recurrent_kernel), units),
        bias=columns(cell.bias),
        reset_bias=None if cell.reset_bias is None else columns(cell.reset_bias),
    )


def _with_rows(matrix: Array, count: int) -> Array:
    return np.pad(matrix, [(0, count - len(matrix)), (0, 0)])
