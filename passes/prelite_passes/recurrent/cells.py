"""One step of each kind of cell, given the step's input already multiplied by the kernel."""

from collections.abc import Callable, Sequence

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.recurrent.recurrence import Cell
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr

SPLIT_PARTS = 4

Product = Callable[[Builder, Expr, Array], Expr]
"""A way to multiply a state by a matrix."""


def plain_product(b: Builder, state: Expr, weights: Array) -> Expr:
    return b.op("MatMul", state, weights) if weights.ndim == 2 else state @ weights


def split_product(b: Builder, state: Expr, weights: Array) -> Expr:
    """Multiply a state of one row as several short products and their sum, which a CPU overlaps."""
    parts = b.reshape(state, [SPLIT_PARTS, 1, -1])
    return b.sum(parts @ weights.reshape(SPLIT_PARTS, -1, weights.shape[1]), 0)


def step(
    b: Builder, cell: Cell, projected: Expr, states: Sequence[Expr], times: Product = plain_product
) -> list[Expr]:
    """Return the cell's next states. The first is also the step's output."""
    if cell.kind not in ("lstm", "simple"):
        return [_gru_step(b, cell, projected, states[0], times)]
    total = projected + times(b, states[0], cell.recurrent_kernel)
    if cell.kind == "simple":
        return [b.op(cell.activation, total)]
    return lstm_step(b, total, states[1], cell.activation)


def lstm_step(b: Builder, total: Expr, cell_state: Expr, activation: str = "Tanh") -> list[Expr]:
    """Return an LSTM's next hidden state and cell state.

    `total` is the sum of the input's and the hidden state's parts in the gates.
    """
    input_gate, forget_gate, candidate, output_gate = b.split(total, 4, total.rank - 1)
    retained = b.sigmoid(forget_gate) * cell_state
    cell_state = retained + b.sigmoid(input_gate) * b.op(activation, candidate)
    return [b.sigmoid(output_gate) * b.op(activation, cell_state), cell_state]


def _gru_step(b: Builder, cell: Cell, projected: Expr, hidden: Expr, times: Product) -> Expr:
    units, weights = cell.units, cell.recurrent_kernel

    def part(x: Expr, index: int, count: int = 1) -> Expr:
        """Return `count` gates as a slice, since XNNPACK takes no split into unequal parts."""
        return b.slice(x, -1, index * units, count * units)

    if cell.reset_bias is None:
        gates = b.sigmoid(part(projected, 0, 2) + times(b, hidden, weights[..., : 2 * units]))
        after_reset = times(b, part(gates, 1) * hidden, weights[..., 2 * units :])
    else:
        bias = np.concatenate([np.zeros_like(cell.reset_bias)] * 2 + [cell.reset_bias], -1)
        recurrent = b.op("BiasAdd" if bias.ndim == 1 else "AddV2", times(b, hidden, weights), bias)
        # The candidate's columns go through the sigmoid unused, which is cheaper than a slice.
        gates = b.sigmoid(projected + recurrent)
        after_reset = part(gates, 1) * part(recurrent, 2)
    update_gate = part(gates, 0)
    candidate = b.op(cell.activation, part(projected, 2) + after_reset)
    return candidate + update_gate * (hidden - candidate)
