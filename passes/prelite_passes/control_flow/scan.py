"""A loop over the first axis of dense tensors, which stores long outputs in blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prelite_passes.control_flow.blocks import LONGEST_UNBLOCKED, OPEN_BLOCK_LENGTH, block_length
from prelite_passes.ir import Builder, Module, Type, Value, build_function
from prelite_passes.ir.builder import Operand
from prelite_passes.ir.types import FLOAT32, INT32

Step = Callable[[Builder, list[Value], list[Value]], tuple[Value, list[Value]]]
"""From one row of each sequence, followed by the invariants, and the states, to the step's output
and the next states."""

Row = tuple[int | None, ...]

_COUNTER = Type(INT32, ())


@dataclass(frozen=True)
class Scan:
    """The types of `sequences` must have their shapes. States and outputs are floats."""

    module: Module
    name: str
    step: Step
    sequences: Sequence[Value]
    state_shapes: Sequence[Row]
    output_shape: Row
    """Of one step. An open size is that of the first state."""
    invariants: Sequence[Value] = ()

    @property
    def _fixed(self) -> list[Value]:
        return [*self.sequences, *self.invariants]

    @property
    def _steps(self) -> int | None:
        return (self.sequences[0].type.shape or (None,))[0]

    @property
    def _state_types(self) -> list[Type]:
        return [Type(FLOAT32, shape) for shape in self.state_shapes]

    def final_states(self, builder: Builder, states: Sequence[Value]) -> list[Value]:
        return self._run(builder, self._fixed, states, self._length(builder), None)[0]

    def outputs_and_states(
        self, builder: Builder, states: Sequence[Value]
    ) -> tuple[Value, list[Value]]:
        length = self._length(builder)
        if isinstance(length, int) and length <= LONGEST_UNBLOCKED:
            empty = self._zeros(builder, length, states[0])
            states, (outputs,) = self._run(builder, self._fixed, states, length, empty)
            return outputs, states
        return self._in_blocks(builder, states, length)

    def _length(self, builder: Builder) -> Value | int:
        return builder.size(self.sequences[0], 0, self.sequences[0].type.shape)

    def _zeros(self, builder: Builder, length: Value | int, state: Value) -> Value:
        sizes = (builder.size(state, at, self.output_shape) for at in range(len(self.output_shape)))
        return builder.fill([length, *sizes], np.zeros((), np.float32))

    def _in_blocks(
        self, builder: Builder, states: Sequence[Value], length: Value | int
    ) -> tuple[Value, list[Value]]:
        padded: Value | int
        if isinstance(length, int):
            block = block_length(length)
            padded = math.ceil(length / block) * block
        else:
            block = OPEN_BLOCK_LENGTH
            count = builder.op("FloorDiv", builder.op("AddV2", length, block - 1), block)
            padded = builder.op("Mul", count, block, shape=())

        def store_block(
            inner: Builder, start: Value, end: Operand, carried: list[Value], fixed: list[Value]
        ) -> list[Value]:
            *before, outputs = carried
            steps: Value | int = block
            indices = inner.op("AddV2", start, np.arange(block, dtype=np.int32))
            if padded != length:
                steps = inner.op("Minimum", inner.op("Sub", end, start), block, shape=())
                indices = inner.op("Minimum", indices, inner.op("Sub", end, 1))
            # Entering a loop copies all its operands, so the inner one gets only its own rows.
            rows = [
                inner.op("GatherV2", each, indices, 0, shape=(block, *(each.type.shape or ())[1:]))
                for each in fixed[: len(self.sequences)]
            ]
            part = replace(self, sequences=rows, invariants=fixed[len(rows) :])
            if padded == length:  # Whole blocks can be divided again.
                filled, after = part.outputs_and_states(inner, before)
            else:
                empty = self._zeros(inner, block, before[0])
                after, (filled,) = self._run(inner, part._fixed, before, steps, empty)
            return [*after, _update(inner, outputs, filled, start)]

        empty = self._zeros(builder, padded, states[0])
        types = [*self._state_types, empty.type]
        *states, outputs = _counted_loop(
            _Loop(self.module, f"{self.name}_blocks", builder, length, block),
            list(zip([*states, empty], types, strict=True)),
            self._fixed,
            store_block,
        )
        if padded != length:
            shape = (self._steps, *self.output_shape)
            sizes = builder.vector([length, *[-1] * len(self.output_shape)])
            outputs = builder.op("Slice", outputs, [0] * len(shape), sizes, shape=shape)
        return outputs, states

    def _run(
        self,
        builder: Builder,
        given: Sequence[Value],
        states: Sequence[Value],
        steps: Value | int,
        buffer: Value | None,
    ) -> tuple[list[Value], list[Value]]:
        """Gives the states after these steps and, in a list, the filled buffer."""
        count = len(states)

        def take_step(
            inner: Builder, index: Value, end: Operand, carried: list[Value], fixed: list[Value]
        ) -> list[Value]:
            rows = [
                inner.op("GatherV2", each, index, 0, shape=(each.type.shape or ())[1:])
                for each in fixed[: len(self.sequences)]
            ]
            rows += fixed[len(rows) :]
            output, after = self.step(inner, rows, carried[:count])
            if buffer is None:
                return after
            row = inner.op("ExpandDims", output, 0, shape=(1, *self.output_shape))
            return [*after, _update(inner, carried[count], row, index)]

        carried = list(zip(states, self._state_types, strict=True))
        results = _counted_loop(
            _Loop(self.module, self.name, builder, steps, 1),
            carried if buffer is None else [*carried, (buffer, buffer.type)],
            given,
            take_step,
        )
        return results[:count], results[count:]


def _update(builder: Builder, buffer: Value, rows: Value, at: Value) -> Value:
    start = builder.vector([at, *[0] * (len(buffer.type.shape or ()) - 1)])
    return builder.op("XlaDynamicUpdateSlice", buffer, rows, start, shape=buffer.type.shape)


@dataclass(frozen=True)
class _Loop:
    module: Module
    name: str
    builder: Builder
    stop: Value | int
    stride: int


def _counted_loop(
    loop: _Loop,
    carried: Sequence[tuple[Value, Type]],
    fixed: Sequence[Value],
    advance: Callable[[Builder, Value, Operand, list[Value], list[Value]], list[Value]],
) -> list[Value]:
    """`advance` gets the counter, its bound, the carried values and the fixed ones."""
    bound = [loop.stop] if isinstance(loop.stop, Value) else []
    inputs: list[Operand] = [0, *(value for value, _ in carried), *fixed, *bound]
    types = [_COUNTER, *(t for _, t in carried), *(v.type for v in fixed), *[_COUNTER] * len(bound)]
    first_fixed = 1 + len(carried)

    def stop(arguments: list[Value]) -> Operand:
        return arguments[-1] if bound else loop.stop

    def test(builder: Builder, arguments: list[Value]) -> list[Value]:
        return [builder.less(arguments[0], stop(arguments))]

    def iterate(builder: Builder, arguments: list[Value]) -> list[Value]:
        unchanged = arguments[first_fixed:]
        changed = advance(
            builder,
            arguments[0],
            stop(arguments),
            arguments[1:first_fixed],
            unchanged[: len(fixed)],
        )
        for value, type in zip(changed, types[1:], strict=False):
            value.type = type
        return [builder.op("AddV2", arguments[0], loop.stride, shape=()), *changed, *unchanged]

    condition = build_function(loop.module, f"{loop.name}_cond", types, test)
    body = build_function(loop.module, f"{loop.name}_body", types, iterate, types)
    return loop.builder.loop(condition, body, inputs)[1:first_fixed]
