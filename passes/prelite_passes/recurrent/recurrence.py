"""The description of a recurrent layer that the finders produce and the writers read."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

import numpy as np

from prelite_passes.ir import Array, Shape, Tensor, Type, Value
from prelite_passes.ir.types import BOOL, FLOAT32, INT32
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr

LAYER_NAME = "_prelite_layer"
"""An attribute of a call or a loop that a writer made. It holds the layer's name."""

_MOST_STATE_VALUES = 1 << 24

CellKind = Literal["lstm", "gru", "gru_reset_before", "simple"]
Size = int | None


class NotRecurrentError(Exception):
    """The reason why this is not the layer that it looks like, from the match that came closest."""


def check_state_size(shape: Shape) -> None:
    """Refuse a state that is too large.

    Proving a layer, and recording its initial state, take memory for each of its values.
    """
    if math.prod(size or 1 for size in shape or ()) > _MOST_STATE_VALUES:
        raise NotRecurrentError(f"its state holds more than {_MOST_STATE_VALUES:,} values")


@dataclass(frozen=True)
class Cell:
    """Weights in Keras's layout: gates i, f, c, o for an LSTM, and z, r, h for a GRU.

    The cell of a shared loop has one more axis in front of each, for its layers.
    """

    kind: CellKind
    kernel: Array
    recurrent_kernel: Array
    bias: Array
    reset_bias: Array | None = None
    """For a `gru`, the part of the candidate's bias that the reset gate multiplies."""
    activation: str = "Tanh"
    """The op applied to the candidate, and to an LSTM's cell state on its way out."""
    diagonal: Array | None = None
    """For an IndyLSTM, the diagonals that make up its recurrent kernel, as [units, 4]."""

    @property
    def units(self) -> int:
        return int(self.recurrent_kernel.shape[-2])

    @property
    def features(self) -> int:
        return int(self.kernel.shape[-2])


def from_diagonals(diagonals: Array) -> Array:
    return np.hstack([np.diag(gate) for gate in diagonals.T])


@dataclass(frozen=True)
class Mask:
    """A layer's mask. Where `keep` is false, a step leaves the state as it is."""

    keep: Value
    """Booleans, [steps, batch, 1], in the order in which the steps are taken."""
    held: Value | None = None
    """A masked step repeats the output before it, starting with this; if None, it gives zeros."""


def length_mask(b: Builder, steps: int | Expr, lengths: Value) -> Value:
    """Return `Mask.keep` for rows that have these lengths."""
    times = b.reshape(b.range(steps), [-1, 1, 1])
    return (times < b.reshape(b.cast(lengths, INT32), [1, -1, 1])).value


class Output(Enum):
    SEQUENCE = "sequence"
    """Every step's output, [steps, batch, units], in the order in which the steps are taken."""
    BATCH_MAJOR_SEQUENCE = "batch-major sequence"
    LAST = "last output"
    LAST_AS_SEQUENCE = "last output, as a sequence of one"
    HIDDEN = "final hidden state"
    CELL = "final cell state"


Outputs = dict[Output, Expr]


@dataclass(frozen=True)
class Recurrence:
    name: str
    cell: Cell
    input: Value
    steps: Size
    batch: Size
    states: list[Value]
    """The initial hidden state and, for an LSTM, cell state: each [batch, units]."""
    constant_states: list[Tensor | None]
    """The value of each initial state that is a constant."""
    readers: dict[Value, Output]
    """The values that the layer's outputs are to replace."""
    time_major: bool = True
    backwards: bool = False
    mask: Mask | None = None
    has_constant_input: bool = False

    @property
    def needs_sequence(self) -> bool:
        return bool({Output.SEQUENCE, Output.BATCH_MAJOR_SEQUENCE} & {*self.readers.values()})

    @property
    def needs_last(self) -> bool:
        return bool({Output.LAST, Output.LAST_AS_SEQUENCE} & {*self.readers.values()})

    def with_boolean_mask(self, b: Builder) -> "Recurrence":
        """Return the layer with a Boolean mask, since a finder may give row lengths instead."""
        if self.mask is None or self.mask.keep.type.dtype == BOOL:
            return self
        steps = b.wrap(self.input).size(int(not self.time_major))
        return replace(self, mask=replace(self.mask, keep=length_mask(b, steps, self.mask.keep)))

    @property
    def state_type(self) -> Type:
        return Type(FLOAT32, (self.batch, self.cell.units))

    def initial_states(self, b: Builder) -> list[Expr]:
        return [b.with_type(state, self.state_type) for state in self.states]

    def first_output(self, b: Builder) -> Expr:
        """Return the output that a masked first step repeats.

        Zeros are made anew, because Keras runs a whole step just to shape its own.
        """
        held = self.mask.held if self.mask else None
        if held and held.node.op != "ZerosLike":
            return b.with_type(held, self.state_type)
        return b.zeros_like(b.with_type(self.states[0], self.state_type))

    def steps_in_order(self, b: Builder) -> Expr:
        """The input as [steps, batch, features], in the order in which the steps are taken."""
        steps = self.input if self.time_major else b.transpose(self.input, [1, 0, 2])
        ordered = b.op("ReverseV2", steps, [0]) if self.backwards else steps
        return b.with_type(ordered, Type(FLOAT32, (self.steps, self.batch, self.cell.features)))
