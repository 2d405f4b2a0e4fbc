"""Finding recurrent layers in cuDNN ops, which have no CPU kernel.

Their parameters are one vector: for each layer and direction the gates' input matrices and then
their recurrent ones, each [units, inputs]; and after all of those, in the same order, two biases a
gate.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Array, Function, Node, Tensor, Uses, Value
from prelite_passes.ir.types import FLOAT32
from prelite_passes.recurrent.gate_order import CUDA, gate_order
from prelite_passes.recurrent.naming import layer_name
from prelite_passes.recurrent.recurrence import (
    Cell,
    Mask,
    NotRecurrentError,
    Output,
    Outputs,
    Recurrence,
    length_mask,
)
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr

Write = Callable[[Builder, Recurrence], Outputs]


@dataclass(frozen=True)
class _Layout:
    layers: int
    directions: int
    features: int
    units: int

    def inputs(self, index: int) -> int:
        return self.features if index < self.directions else self.directions * self.units


def _cells(mode: str, layout: _Layout, parameters: Array, order: list[int]) -> Iterator[Cell]:
    units = layout.units
    count, gates = layout.layers * layout.directions, len(order)
    sizes = [gates * units * n for i in range(count) for n in (layout.inputs(i), units)]
    if parameters.size != sum(sizes) + count * 2 * gates * units:
        raise NotRecurrentError(f"its {parameters.size} parameters do not fit its shapes")
    *matrices, biases = np.split(parameters.ravel(), np.cumsum(sizes))
    for index, (first, second) in enumerate(biases.reshape(count, 2, gates, units)[:, :, order]):
        kernel, recurrent_kernel = (
            matrix.reshape(gates, units, -1)[order].reshape(gates * units, -1).T
            for matrix in matrices[2 * index : 2 * index + 2]
        )
        if mode == "gru":
            bias = np.concatenate([*(first[:2] + second[:2]), first[2]])
            yield Cell("gru", kernel, recurrent_kernel, bias, second[2])
        else:
            yield Cell(
                "lstm" if mode == "lstm" else "simple",
                *(kernel, recurrent_kernel, (first + second).ravel()),
                activation="Relu" if mode == "rnn_relu" else "Tanh",
            )


class CudnnOp:
    """A cuDNN op, read as one cell for each layer and direction.

    The constructor raises `NotRecurrentError` for an op whose meaning cannot be determined.
    """

    def __init__(self, function: Function, node: Node, analysis: Analysis, uses: Uses) -> None:
        attrs = node.attrs
        self._node, self._analysis = node, analysis
        self._name = layer_name(function, node)
        self._mode = attrs.get("rnn_mode", "lstm")
        self._time_major = attrs.get("time_major", True)
        self._used = [
            uses.is_used(value) or node in analysis.module.anchors for value in node.outputs
        ]
        if any(map(uses.is_used, node.outputs[3:])):
            raise NotRecurrentError("it is being trained: its reserve space is used")
        if attrs.get("num_proj") or (attrs.get("dropout") and attrs.get("is_training", True)):
            raise NotRecurrentError("it has a projection, or dropout that is switched on")
        if attrs.get("input_mode", "linear_input") != "linear_input" or self._mode not in CUDA:
            raise NotRecurrentError("only the input mode linear_input is understood")
        shape, state = (analysis[value].shape or () for value in node.inputs[:2])
        parameters = analysis[node.inputs[3]].array
        if parameters is None or node.inputs[0].type.dtype != FLOAT32:
            raise NotRecurrentError("its parameters are not constant float32")
        self._states = node.inputs[1 : 3 if self._mode == "lstm" else 2]
        if any(each.type.dtype != FLOAT32 for each in self._states):
            raise NotRecurrentError("its state is not float32")
        self._state_axis = 0 if self._time_major else 1
        count = state[self._state_axis] if len(state) == len(shape) == 3 else None
        if not (count and shape[2] and state[2]):
            raise NotRecurrentError("the sizes of its input and state are not known")
        self._steps, self._batch = shape[:2] if self._time_major else shape[1::-1]
        directions = 2 if attrs.get("direction") == "bidirectional" else 1
        self._layout = _Layout(count // directions, directions, shape[2], state[2])
        order = gate_order(node, self._mode, analysis, is_packed=count > 1)
        self._cells = list(_cells(self._mode, self._layout, parameters, list(order)))

    @property
    def is_packed(self) -> bool:
        return len(self._cells) > 1

    def write(self, b: Builder, write: Write) -> list[Expr]:
        """Call `write` for each layer and direction, and return a value for each of the outputs."""
        steps, lengths = self._swapped(b, b.wrap(self._node.inputs[0])), self._lengths()
        mask = Mask(length_mask(b, steps.size(0), lengths)) if lengths else None
        directions = self._layout.directions
        written: list[Outputs] = []
        for index in range(0, len(self._cells), directions):
            written.append(write(b, self._recurrence(b, index, steps, mask)))
            if directions == 2:
                backwards = _reversed(b, steps, lengths)
                written.append(write(b, self._recurrence(b, index + 1, backwards, mask)))
            if Output.SEQUENCE in written[-1]:
                forwards, *others = (each[Output.SEQUENCE] for each in written[index:])
                steps = b.concat([forwards, *(_reversed(b, each, lengths) for each in others)], 2)
        outputs = [b.expr(0.0)] * len(self._node.outputs)
        if self._used[0]:
            outputs[0] = self._swapped(b, steps)
        for position, role in (1, Output.HIDDEN), (2, Output.CELL):
            if role in written[0]:
                outputs[position] = b.stack([each[role] for each in written], self._state_axis)
        return outputs

    def _swapped(self, b: Builder, steps: Expr) -> Expr:
        """Transpose from the op's own order of axes to time-major, or back."""
        return steps if self._time_major else b.transpose(steps, [1, 0, 2])

    def _recurrence(self, b: Builder, index: int, steps: Expr, mask: Mask | None) -> Recurrence:
        cell, layout = self._cells[index], self._layout
        key = (index,) if self._time_major else (slice(None), index)
        states = [b.wrap(value)[key].value for value in self._states]
        arrays = (self._analysis[value].array for value in self._states)
        constants = [None if array is None else Tensor.of(array[key]) for array in arrays]
        feeds_a_layer = index // layout.directions < layout.layers - 1
        wanted = {
            Output.SEQUENCE: self._used[0] or feeds_a_layer,
            Output.HIDDEN: self._used[1],
            Output.CELL: self._used[2] and cell.kind == "lstm",
        }
        # The op's outputs are put together afterwards, so any distinct keys will do.
        roles = zip(self._node.outputs, wanted.items(), strict=False)
        name = f"{self._name}.{index}" if self.is_packed else self._name
        return Recurrence(
            *(name, cell, steps.value, self._steps, self._batch, states, constants),
            {value: role for value, (role, is_wanted) in roles if is_wanted},
            mask=mask,
        )

    def _lengths(self) -> Value | None:
        """Return the sequences' lengths, or None if each is known to have all steps."""
        if len(self._node.inputs) < 5:
            return None
        lengths, analysis = self._node.inputs[4], self._analysis
        steps = (analysis[self._node.inputs[0]].dims or ())[self._state_axis]
        if lengths.node.op == "Fill" and analysis[lengths.node.inputs[1]].scalar() == steps:
            return None
        array = analysis[lengths].array
        return None if array is not None and (array == steps).all() else lengths


def _reversed(b: Builder, steps: Expr, lengths: Value | None) -> Expr:
    if lengths is None:
        return b.op("ReverseV2", steps, [0])
    return b.op("ReverseSequence", steps, lengths, seq_dim=0, batch_dim=1)
