"""This module feeds a streaming file, chunk by chunk, the sequences that its source takes whole."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle

import numpy as np

from prelite.common.calls import Call, Outcome, Refusal
from prelite.verification.result import CannotVerifyError
from prelite.verification.specs import InputSpec
from prelite_passes.ir.module import Stream

_Specs = Mapping[str, InputSpec]
Runner = Callable[[Sequence[Call]], list[Outcome]]

_OPEN_CHUNK_LENGTHS = (1, 1, 3, 2)
"""If the file takes any chunk length, chunks cycle through these multiples of the smallest one."""
_CHUNKS_PER_SEQUENCE = 6
"""A generated sequence of open length has more chunks than this, plus twice the history."""


@dataclass(frozen=True)
class Chunker:
    """Splits calls into chunks along the time axis, and joins the chunks' results.

    A signature that has no entry in `streams` is run unchanged.
    """

    signatures: Mapping[str, _Specs]
    streams: Mapping[str, Stream]
    holds_state: bool = False
    """Whether the file keeps its states in variables."""

    @property
    def carries_state(self) -> bool:
        """Whether the source has a state that lasts from one call to the next."""
        return any(any(stream.states.values()) for stream in self.streams.values())

    def source_signatures(self, *, any_length: bool = False) -> dict[str, _Specs]:
        """Return the inputs as the source takes them, without the states.

        Unless `any_length` is set, an open time axis takes several lengths, all in whole chunks.
        """
        return {
            name: self._source_specs(name, any_length) if name in self.streams else specs
            for name, specs in self.signatures.items()
        }

    def cropped(self, call: Call) -> Call:
        """Drop the steps at the end of a real sample that do not fill a chunk."""
        if not (stream := self.streams.get(call.signature)):
            return call
        unit, inputs = self._chunk_length(call.signature) or stream.step_multiple, dict(call.inputs)
        for key, axis in stream.input_axes.items():
            steps = inputs[key].shape[axis]
            if (stream.whole_shapes[key] or ())[axis] is None and steps > unit:
                inputs[key] = inputs[key].take(range(steps - steps % unit), axis)
        return replace(call, inputs=inputs)

    def split(self, calls: Sequence[Call]) -> list[Call]:
        return [chunk for chunks in self._split_each(calls) for chunk in chunks]

    def run(self, runner: Runner, calls: Sequence[Call]) -> list[Outcome]:
        groups = list(self._split_each(calls))
        runs = [[chunk for chunks in groups for chunk in chunks]]
        if self.holds_state and not self.carries_state:
            runs = groups  # Each run reloads the file, which is the only way to reset it on Micro.
        outcomes = (outcome for chunks in runs for outcome in runner(chunks))
        return [
            self.join(call.signature, [next(outcomes) for _ in chunks])
            for call, chunks in zip(calls, groups, strict=True)
        ]

    def _chunk_length(self, signature: str) -> int | None:
        """Return the number of steps in a chunk, or None if the file takes any number."""
        axes = self.streams[signature].input_axes.items()
        return next(((self.signatures[signature][k].shape or ())[axis] for k, axis in axes), None)

    def _source_specs(self, signature: str, any_length: bool) -> _Specs:
        stream, length = self.streams[signature], self._chunk_length(signature)
        specs = {
            key: replace(spec, broadcast_axes=())  # All inputs are cut into the same chunks.
            for key, spec in self.signatures[signature].items()
            if key not in stream.states
        }
        unit = length or stream.step_multiple
        # A prime number of chunks is not a multiple of any stride, block or period in the model.
        chunks = _prime_after(_CHUNKS_PER_SEQUENCE + 2 * stream.history // unit)
        is_free = not (length or stream.history or unit > 1)
        dropped = 0, 1, 0 if is_free else chunks // 2, 0, 2
        for key, axis in stream.input_axes.items():
            whole, own = stream.whole_shapes[key] or (), specs[key].shape or ()
            # The source gives the shape. The file can only fix what the source leaves open.
            shape = [size or fixed for size, fixed in zip(whole, own, strict=True)]
            shape[axis], trims = whole[axis], []
            if not (whole[axis] or any_length):
                shape[axis] = None if is_free else unit * chunks
                trims = [(*[slice(None)] * axis, slice(-unit * n or None)) for n in dropped]
            specs[key] = replace(specs[key], shape=tuple(shape), trims=tuple(trims))
        return specs

    def _split_each(self, calls: Sequence[Call]) -> Iterator[list[Call]]:
        previous = None
        for call in calls:
            if stream := self.streams.get(call.signature):
                yield list(self._split(call, stream, continues=previous == call.signature))
            else:
                yield [call]
            previous = call.signature

    def _split(self, call: Call, stream: Stream, *, continues: bool) -> Iterator[Call]:
        specs, length = self.signatures[call.signature], self._chunk_length(call.signature)
        sizes = [
            (call.inputs[k].shape[a], call.inputs[k].shape[1 - a])
            for k, a in stream.input_axes.items()
        ]
        steps, batch = sizes[0] if sizes else (1, 1)
        unit, inputs = length or stream.step_multiple, dict(call.inputs)
        if stream.slides:  # Extra steps come first, to check that they do not affect the window.
            lead_in = unit + -steps % unit
            order = np.arange(-lead_in, steps) % steps
            inputs |= {k: inputs[k].take(order, a) for k, a in stream.input_axes.items()}
            steps += lead_in
        if steps % unit:
            hint = "choose a length that divides them"
            if steps % stream.step_multiple:
                hint = "export the model with an open number of steps"
            message = f"the model's {steps} steps cannot be cut into chunks of {unit}"
            raise CannotVerifyError(message, hint=hint)
        states = () if self.holds_state else stream.states
        zeros = {
            key: np.zeros([size or batch for size in specs[key].shape or ()], specs[key].dtype)
            for key in states
        }
        carried = [key for key in states if stream.states[key] and continues]
        start, lengths = 0, cycle([length] if length else [unit * n for n in _OPEN_CHUNK_LENGTHS])
        while start < steps:
            span = range(start, start := min(steps, start + next(lengths)))
            cut = {key: inputs[key].take(span, axis) for key, axis in stream.input_axes.items()}
            yield Call(call.signature, inputs | cut | zeros, {key: key for key in carried})
            carried = list(states)

    def join(self, signature: str, outcomes: Sequence[Outcome]) -> Outcome:
        """Return the result of a call, from those of its chunks."""
        answers = [each for each in outcomes if not isinstance(each, Refusal)]
        if len(answers) < len(outcomes) or signature not in self.streams:
            return next((each for each in outcomes if isinstance(each, Refusal)), outcomes[0])
        stream, joined = self.streams[signature], dict(answers[-1])
        for key, axis in stream.output_axes.items():
            whole = np.concatenate([each[key] for each in answers], axis)
            joined[key] = whole.take(range(stream.warm_up[key], whole.shape[axis]), axis)
        return joined


def _prime_after(number: int) -> int:
    return next(n for n in count(number + 1) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def without_delayed_steps(outcome: Outcome, stream: Stream | None) -> Outcome:
    """Drop the source's last output steps, which a delayed stream has not yet produced."""
    if stream is None or isinstance(outcome, Refusal):
        return outcome
    return outcome | {
        key: outcome[key].take(range(outcome[key].shape[axis] - stream.delay[key]), axis)
        for key, axis in stream.output_axes.items()
        if stream.delay[key]
    }
