"""One step of each kind of cell, given the step's input already multiplied by the kernel."""

from collections.abc import Callable, Sequence

import numpy as np

from prelite_passes.ir import Array, Builder, Type, Value
from prelite_passes.ir.builder import Operand
from prelite_passes.ir.types import FLOAT32
from prelite_passes.recurrent.recurrence import Cell

SPLIT_PARTS = 4

Product = Callable[[Builder, Value, Array], Value]
"""A way to multiply a state by a matrix."""


def project(builder: Builder, steps: Value, kernel: Operand, bias: Operand) -> Value:
    """The input's part in the gates, for all steps at once."""
    return builder.op("BiasAdd", builder.op("BatchMatMulV2", steps, kernel), bias)


def plain_product(builder: Builder, state: Value, weights: Array) -> Value:
    return builder.op("MatMul" if weights.ndim == 2 else "BatchMatMulV2", state, weights)


def split_product(builder: Builder, state: Value, weights: Array) -> Value:
    """For one row: several short products and their sum, which a CPU can overlap."""
    parts = builder.op("Reshape", state, [SPLIT_PARTS, 1, -1])
    products = builder.op(
        "BatchMatMulV2", parts, weights.reshape(SPLIT_PARTS, -1, weights.shape[1])
    )
    return builder.op("Sum", products, [0])


def step(
    builder: Builder, cell: Cell, projected: Value, states: Sequence[Value], times: Product
) -> list[Value]:
    """The next states. The first is also the step's output."""
    if cell.kind == "lstm":
        total = builder.op("AddV2", projected, times(builder, states[0], cell.recurrent_kernel))
        return lstm_step(builder, total, states[1], cell.activation, cell.recurrent_kernel.ndim)
    (hidden,) = states
    if cell.kind == "simple":
        total = builder.op("AddV2", projected, times(builder, hidden, cell.recurrent_kernel))
        return [builder.op(cell.activation, total)]
    return [_gru_step(builder, cell, projected, hidden, times)]


def lstm_step(
    builder: Builder, total: Value, cell: Value, activation: str = "Tanh", rank: int = 2
) -> list[Value]:
    """`total` is the sum of the input's and the hidden state's parts in the gates."""
    op = builder.op
    i, f, candidate, o = builder.node("Split", [rank - 1, total], [Type(FLOAT32)] * 4).outputs
    kept = op("Mul", op("Sigmoid", f), cell)
    cell = op("AddV2", kept, op("Mul", op("Sigmoid", i), op(activation, candidate)))
    return [op("Mul", op("Sigmoid", o), op(activation, cell)), cell]


def _gru_step(
    builder: Builder, cell: Cell, projected: Value, hidden: Value, times: Product
) -> Value:
    op, units, weights = builder.op, cell.units, cell.recurrent_kernel

    def part(value: Value, index: int, count: int = 1) -> Value:
        """XNNPACK takes a slice, but no split into unequal parts."""
        others = weights.ndim - 1
        return op("Slice", value, [0] * others + [index * units], [-1] * others + [count * units])

    if cell.reset_bias is None:
        total = op(
            "AddV2", part(projected, 0, 2), times(builder, hidden, weights[..., : 2 * units])
        )
        gates = op("Sigmoid", total)
        recalled = times(builder, op("Mul", part(gates, 1), hidden), weights[..., 2 * units :])
    else:
        bias = np.concatenate([np.zeros_like(cell.reset_bias)] * 2 + [cell.reset_bias], -1)
        recurrent = op(
            "BiasAdd" if bias.ndim == 1 else "AddV2", times(builder, hidden, weights), bias
        )
        # The candidate's columns go through it unused, which costs less than cutting them off.
        gates = op("Sigmoid", op("AddV2", projected, recurrent))
        recalled = op("Mul", part(gates, 1), part(recurrent, 2))
    update, candidate = (
        part(gates, 0),
        op(cell.activation, op("AddV2", part(projected, 2), recalled)),
    )
    return op("AddV2", candidate, op("Mul", update, op("Sub", hidden, candidate)))
