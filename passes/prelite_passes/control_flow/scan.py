"""A loop over the first axis of dense tensors, which stores long outputs in blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prelite_passes.control_flow.blocks import LONGEST_UNBLOCKED, OPEN_BLOCK_LENGTH, block_length
from prelite_passes.ir.types import FLOAT32
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr, Size

Step = Callable[[Sequence[Expr], Sequence[Expr]], tuple[Expr, list[Expr]]]
"""Maps one row of each sequence, and the states, to the step's output and the next states."""


@dataclass(frozen=True)
class Scan:
    """A loop that applies `step` to each row of the sequences.

    The states keep the shapes that they start with. Outputs are float32.
    """

    b: Builder
    name: str
    step: Step
    sequences: Sequence[Expr]
    output_shape: Sequence[int | None]
    """The shape of one step's output. An open size is that of the first state."""

    def final_states(self, states: Sequence[Expr]) -> list[Expr]:
        def take_step(index: Expr, *before: Expr) -> list[Expr]:
            return self.step(self._rows(index), before)[1]

        return self.b.repeat(self.sequences[0].size(0), take_step, *states, name=self.name)

    def outputs_and_states(self, states: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        length = self.sequences[0].size(0)
        if isinstance(length, int) and length <= LONGEST_UNBLOCKED:
            return self._in_one_loop(states, length, length)
        return self._in_blocks(states, length)

    def _in_one_loop(
        self, states: Sequence[Expr], steps: Size, capacity: int
    ) -> tuple[Expr, list[Expr]]:
        """Run all steps in one loop.

        The outputs have `capacity` rows, of which the first `steps` are written.
        """

        def take_step(index: Expr, *carried: Expr) -> list[Expr]:
            output, after = self.step(self._rows(index), carried[:-1])
            return [*after, self._updated(carried[-1], self.b.expand(output, 0), index)]

        empty = self._zeros(capacity, states[0])
        *finals, outputs = self.b.repeat(steps, take_step, *states, empty, name=self.name)
        return outputs, finals

    def _in_blocks(self, states: Sequence[Expr], length: Size) -> tuple[Expr, list[Expr]]:
        b = self.b
        block = block_length(length) if isinstance(length, int) else OPEN_BLOCK_LENGTH
        is_divisible = isinstance(length, int) and not length % block

        def store_block(start: Expr, *carried: Expr) -> list[Expr]:
            # Entering a loop copies all its operands, so the inner one gets only its own rows.
            indices = start + np.arange(block, dtype=np.int32)
            if is_divisible:  # A whole block may be divided again.
                inner = replace(self, sequences=self._rows(indices))
                filled, after = inner.outputs_and_states(carried[:-1])
            else:
                steps = b.minimum(length - start, block)
                inner = replace(self, sequences=self._rows(b.minimum(indices, length - 1)))
                filled, after = inner._in_one_loop(carried[:-1], steps, block)
            return [start + block, *after, self._updated(carried[-1], filled, start)]

        empty = self._zeros((length + (block - 1)) // block * block, states[0])
        _, *finals, outputs = b.loop(
            lambda start, *_: start < length,
            store_block,
            [0, *states, empty],
            name=f"{self.name}_blocks",
        )
        return outputs if is_divisible else b.slice(outputs, 0, 0, length), finals

    def _rows(self, index: Expr) -> list[Expr]:
        return [self.b.gather(each, index) for each in self.sequences]

    def _zeros(self, length: Size, state: Expr) -> Expr:
        sizes = (state.size(at) if n is None else n for at, n in enumerate(self.output_shape))
        return self.b.zeros([length, *sizes], FLOAT32)

    def _updated(self, outputs: Expr, rows: Expr, start: Expr) -> Expr:
        return self.b.op("XlaDynamicUpdateSlice", outputs, rows, [start, *[0] * (rows.rank - 1)])
