"""One UNIDIRECTIONAL_SEQUENCE_LSTM op: what it holds, and the cure for its differences."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, NDArray

from prelite.tflite.flatbuffer import builtin_code
from prelite.tflite.subgraph import Subgraph
from prelite_passes.errors import PreliteError
from prelite_passes.recurrent.manifest import FusedLayer

# Positions among the op's operands. Weights come as one tensor per gate, in Keras's order.
_KERNEL, _RECURRENT_KERNEL, _BIAS = slice(1, 5), slice(5, 9), slice(12, 16)
HIDDEN, CELL = 18, 19

_INITIAL_STATE = "prelite/initial_state"


@dataclass(frozen=True)
class FusedLstm:
    subgraph: Subgraph
    op: schema.OperatorT

    @property
    def name(self) -> str:
        name: bytes = self.subgraph.graph.tensors[self.op.outputs[0]].name or b""
        return name.decode(errors="replace")

    def describe(self) -> FusedLayer:
        """The layer as far as the file tells it, with zeros for a constant initial state."""
        kernel, recurrent_kernel, bias = map(self._weights, (_KERNEL, _RECURRENT_KERNEL, _BIAS))
        if recurrent_kernel.ndim == 1:  # The diagonals of an IndyLSTM, gate after gate.
            recurrent_kernel = recurrent_kernel.reshape(4, -1).T
        hidden, cell = (
            None if self._is_computed(slot) else np.zeros(self._state(slot).shape)
            for slot in (HIDDEN, CELL)
        )
        return FusedLayer.describe(self.name, kernel, recurrent_kernel, bias, hidden, cell)

    def remove_cell_clip(self) -> None:
        self.op.builtinOptions.cellClip = 0.0

    def reset_on_each_call(self, slot: int, constant: ArrayLike | None) -> None:
        """Start every invoke from the state that the graph computes, or else from `constant`.

        Without one, that is the constant of an earlier cure, or zero.
        """
        state = self.op.inputs[slot]
        if self._is_computed(slot):
            if not self._is_private_copy(state):
                self._state(slot).isVariable = False
                self._start_from(slot, state)
            return
        if (source := self._initial_state(state)) is None:
            source = self.subgraph.add_like(state, _INITIAL_STATE, variable=False)
            self.subgraph.write_constant(source, 0)
            self._start_from(slot, source)
            self._restore_for_others(state, slot, constant)
        if constant is not None:
            self.subgraph.write_constant(source, constant)

    def _restore_for_others(self, state: int, slot: int, constant: ArrayLike | None) -> None:
        """The converter empties a constant state even if other ops read an equal constant."""
        if state != self.op.inputs[slot] and self.subgraph.writer(state) is None:
            entry = self.subgraph.graph.tensors[state]
            entry.isVariable, entry.buffer = False, 0
            self.subgraph.write_constant(state, 0 if constant is None else constant)

    def own_state(self, slot: int) -> None:
        """The converter gives equal constant states one tensor, which each op then overwrites."""
        state = self.op.inputs[slot]
        shared = self.subgraph.count_reads(state) > 1 or self.subgraph.writer(state)
        if shared or not self._state(slot).isVariable:
            self.op.inputs[slot] = self.subgraph.add_like(state, "prelite/state", variable=True)

    def _start_from(self, slot: int, source: int) -> None:
        self.own_state(slot)
        self.subgraph.copy_before(self.op, source, self.op.inputs[slot])

    def _state(self, slot: int) -> schema.TensorT:
        return self.subgraph.graph.tensors[self.op.inputs[slot]]

    def _is_computed(self, slot: int) -> bool:
        state = self.op.inputs[slot]
        if self.subgraph.writer(state):  # A float16 constant has one too: its DEQUANTIZE.
            return self._initial_state(state) is None and self.subgraph.read_constant(state) is None
        return state in (self.subgraph.graph.inputs or ())

    def _is_private_copy(self, state: int) -> bool:
        writer = self.subgraph.writer(state)
        return (
            writer is not None
            and builtin_code(self.subgraph.model, writer) == schema.BuiltinOperator.SLICE
            and self.subgraph.graph.tensors[state].isVariable
            and self.subgraph.count_reads(state) == 1
        )

    def _initial_state(self, state: int) -> int | None:
        """The constant that an earlier cure copies into `state`."""
        if (writer := self.subgraph.writer(state)) and writer.inputs:
            source: int = writer.inputs[0]
            name = self.subgraph.graph.tensors[source].name or b""
            if name.startswith(_INITIAL_STATE.encode()):
                return source
        return None

    def _weights(self, gates: slice) -> NDArray[np.float32]:
        parts = []
        for tensor in self.op.inputs[gates]:
            part = None if tensor < 0 else self.subgraph.read_constant(tensor)
            if part is None and tensor >= 0 and self.subgraph.graph.tensors[tensor].isVariable:
                # It equals an initial state, so the converter emptied it. The cure refills it.
                part = np.zeros(self.subgraph.graph.tensors[tensor].shape, np.float32)
            if part is None:
                raise PreliteError("a fused LSTM lacks constant weights", f"tensor {self.name}")
            parts.append(part)
        return np.concatenate(parts).T


def find_fused_lstms(model: schema.ModelT) -> list[FusedLstm]:
    return [
        FusedLstm(subgraph, op)
        for subgraph in (Subgraph(model, graph) for graph in model.subgraphs)
        for op in subgraph.ops(schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM)
    ]
