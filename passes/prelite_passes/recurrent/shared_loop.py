"""Writing several layers as one loop, since a step costs much the same however small it is.

The layers are the batch of one batched cell. They either run side by side, as the two directions of
a bidirectional layer do, or are a stack, in which each is one iteration behind the one below.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prelite_passes.control_flow.scan import Scan
from prelite_passes.ir import Array
from prelite_passes.recurrent import cells
from prelite_passes.recurrent.recurrence import LAYER_NAME, Cell, Output, Outputs, Recurrence
from prelite_passes.recurrent.stepwise import (
    grouped,
    projection,
    steps_per_iteration,
    take_steps,
    ungrouped,
)
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr

_ITERATIONS_PER_DELAY = 4
"""A stack runs on until its top has caught up, which should be a small part of the whole."""


class SharedLoop:
    """Writes several layers as one loop.

    The layers must have the same fixed steps and batch, the same kind of cell, and no mask.
    """

    def __init__(
        self, b: Builder, layers: Sequence[Recurrence], *, is_stack: bool, compact: bool
    ) -> None:
        self._b, self._layers, first = b, layers, layers[0]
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
        read = [at for at, layer in enumerate(layers) if layer.needs_sequence]
        self._stored = range(read[0], read[-1] + 1) if read else range(0)
        """The least range of layers that includes each whose sequence is read outside the loop."""
        self._waits_at_zero = _may_wait_at_zero(layers)

    def write(self) -> list[Outputs]:
        b, layers, rows = self._b, self._layers, self._count * self._batch
        states = [b.stack(each) for each in zip(*map(self._padded_states, layers), strict=True)]
        if self._delay:
            states.append(b.expr(np.zeros((self._delay, rows, self._units), np.float32)))
        output_shape = (len(self._stored), rows, self._units)
        scan = Scan(b, self._cell.kind, self._iterate, self._sequences(), output_shape)
        if self._stored:
            sequences, states = scan.outputs_and_states(states)
        else:
            sequences, states = None, scan.final_states(states)
        states[0].value.node.attrs[LAYER_NAME] = layers[0].name
        return [self._outputs(at, sequences, states) for at in range(len(layers))]

    def _padded_states(self, layer: Recurrence) -> list[Expr]:
        extra = self._units - layer.cell.units
        return [self._b.pad(state, 1, 0, extra) for state in layer.initial_states(self._b)]

    def _sequences(self) -> list[Expr]:
        """The inputs' part in the gates and, for a stack, which layers are active."""
        b = self._b
        fed = list(zip(self._layers, self._cells, strict=True))[: 1 if self._delay else None]
        parts = [projection(b, replace(layer, cell=cell)) for layer, cell in fed]
        gates = b.stack([grouped(b, each, self._count) for each in parts], axis=1)
        if not self._delay:
            return [gates]
        own = np.arange(self._iterations + self._delay)[:, None] - np.arange(len(self._layers))
        is_active = ((own >= 0) & (own < self._iterations)).astype(np.float32)
        return [b.pad(gates, 0, 0, self._delay), b.expr(is_active[..., None, None])]

    def _iterate(self, rows: Sequence[Expr], carried: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        """Make one iteration of the loop.

        In a stack, the last carried value is the lower layers' latest output.
        """

        def step(row: Sequence[Expr], states: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
            after = cells.step(b, self._cell, row[0], states)
            return after[0], after

        b, gates, before = self._b, rows[0], carried[: len(self._layers[0].states)]
        if self._delay:
            upper = self._cells[1:]
            kernels = np.stack([_with_rows(each.kernel, self._units) for each in upper])
            biases = np.stack([each.bias[None] for each in upper])
            gates = b.concat([gates, carried[-1] @ kernels + biases], 0)
        outputs, after = take_steps(b, step, self._count, 1, [gates], before)
        if self._delay:
            after = [self._where_active(rows[1], *pair) for pair in zip(after, before, strict=True)]
            after.append(b.slice(outputs, 0, 0, self._delay))
        if self._stored:
            outputs = b.slice(outputs, 0, self._stored.start, len(self._stored))
        return outputs, after

    def _where_active(self, is_active: Expr, new: Expr, old: Expr) -> Expr:
        """Return the new state for the active layers, and the old one for those that wait.

        A layer that waits computes bounded values, so a product discards them exactly.
        """
        taken = new * is_active
        return taken if self._waits_at_zero else taken + old * (1.0 - is_active)

    def _outputs(self, at: int, sequences: Expr | None, states: list[Expr]) -> Outputs:
        b, layer = self._b, self._layers[at]
        shape = [self._batch, layer.cell.units]
        finals = [
            b.reshape(b.op("Slice", each, [at, 0, 0], [1, *shape]), shape)
            for each in states[: len(layer.states)]
        ]
        outputs = {Output.LAST: finals[0], Output.HIDDEN: finals[0], Output.CELL: finals[-1]}
        if sequences is not None and layer.needs_sequence:
            start = [at if self._delay else 0, at - self._stored.start, 0, 0]
            own = b.op("Slice", sequences, start, [self._iterations, 1, -1, layer.cell.units])
            outputs[Output.SEQUENCE] = ungrouped(b, own, layer)
        return outputs


def _may_wait_at_zero(layers: Sequence[Recurrence]) -> bool:
    """Whether all layers start from zeros, and only the top one's final states are read."""
    states = (each for layer in layers for each in layer.constant_states)
    starts = (None if each is None else each.array for each in states)
    roles = {role for layer in layers[:-1] for role in layer.readers.values()}
    return roles <= {Output.SEQUENCE} and all(a is not None and not a.any() for a in starts)


def _widened(cell: Cell, units: int) -> Cell:
    """Add units whose weights are zero, so that they stay zero and nothing reads them."""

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
