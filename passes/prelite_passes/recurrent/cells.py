"""One step of each kind of cell, given the step's input already multiplied by the kernel."""

from collections.abc import Sequence

import numpy as np

from prelite_passes.ir import Builder, Type, Value
from prelite_passes.ir.builder import Operand
from prelite_passes.ir.types import FLOAT32
from prelite_passes.recurrent.recurrence import Cell


def project(builder: Builder, steps: Value, kernel: Operand, bias: Operand) -> Value:
    """The input's part in the gates, for all steps at once."""
    return builder.op("BiasAdd", builder.op("BatchMatMulV2", steps, kernel), bias)


def step(builder: Builder, cell: Cell, projected: Value, states: Sequence[Value]) -> list[Value]:
    """The next states. The first is also the step's output."""
    if cell.kind == "lstm":
        return lstm_step(builder, projected, states, cell.recurrent_kernel, cell.activation)
    (hidden,) = states
    if cell.kind == "simple":
        total = builder.op("AddV2", projected, builder.op("MatMul", hidden, cell.recurrent_kernel))
        return [builder.op(cell.activation, total)]
    return [_gru_step(builder, cell, projected, hidden)]


def lstm_step(
    builder: Builder,
    projected: Value,
    states: Sequence[Value],
    recurrent_kernel: Operand,
    activation: str = "Tanh",
) -> list[Value]:
    op = builder.op
    hidden, cell = states
    total = op("AddV2", projected, op("MatMul", hidden, recurrent_kernel))
    i, f, candidate, o = builder.node("Split", [1, total], [Type(FLOAT32)] * 4).outputs
    kept = op("Mul", op("Sigmoid", f), cell)
    cell = op("AddV2", kept, op("Mul", op("Sigmoid", i), op(activation, candidate)))
    return [op("Mul", op("Sigmoid", o), op(activation, cell)), cell]


def _gru_step(builder: Builder, cell: Cell, projected: Value, hidden: Value) -> Value:
    op, units = builder.op, cell.units

    def gates_and_candidate(value: Value) -> list[Value]:
        return builder.node("SplitV", [value, [2 * units, units], 1], [Type(FLOAT32)] * 2).outputs

    input_gates, input_candidate = gates_and_candidate(projected)
    if cell.reset_bias is not None:
        bias = np.concatenate([np.zeros(2 * units, np.float32), cell.reset_bias])
        recurrent = op("BiasAdd", op("MatMul", hidden, cell.recurrent_kernel), bias)
        hidden_gates, hidden_candidate = gates_and_candidate(recurrent)
    else:
        hidden_gates = op("MatMul", hidden, cell.recurrent_kernel[:, : 2 * units])
    gates = op("Sigmoid", op("AddV2", input_gates, hidden_gates))
    update, reset = builder.node("Split", [1, gates], [Type(FLOAT32)] * 2).outputs
    if cell.reset_bias is not None:
        recalled = op("Mul", reset, hidden_candidate)
    else:
        recalled = op("MatMul", op("Mul", reset, hidden), cell.recurrent_kernel[:, 2 * units :])
    candidate = op(cell.activation, op("AddV2", input_candidate, recalled))
    return op("AddV2", candidate, op("Mul", update, op("Sub", hidden, candidate)))
