"""This module feeds a streaming file, chunk by chunk, the sequences that its source takes whole."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, cycle, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
_ATTENDED_STEPS = 256
"""Attention is fed at most this many steps one by one, behind a prompt."""
_CHUNKS_IN_A_BLOCK = 32
_SHORTER_SEQUENCES = 13, 1, 23, 7, 2, 17, 5
"""One generated sequence for attention is long, and the following ones have this many chunks."""
_FILL_ABOVE_LARGE_SCORES = -1e8
"""With a mask that adds more than this, large inputs make the source see later steps."""


@dataclass(frozen=True)
class Chunker:
    """Splits calls into chunks along the time axis, and joins the chunks' results.

    A signature that has no entry in `streams` is run unchanged.
    """

    signatures: Mapping[str, _Specs]
    streams: Mapping[str, Stream]
    holds_state: bool = False
    """Whether the file keeps its states in variables."""
    prefers_blocks: bool = False
    """Whether attention takes several steps in each call, which is far quicker than one by one."""

    @property
    def carries_state(self) -> bool:
        """Whether the source has a state that lasts from one call to the next."""
        return any(any(stream.states.values()) for stream in self.streams.values())

    def source_signatures(self, *, any_length: bool = False) -> dict[str, _Specs]:
        """Return the inputs as the source takes them, without the states.

        Unless `any_length` is set, an open time axis takes several lengths, all in whole chunks.
        With it, the inputs are those that the user's samples give, which need no dropped mask.
        """
        return {
            name: self._source_specs(name, any_length) if name in self.streams else specs
            for name, specs in self.signatures.items()
        }

    def cropped(self, call: Call) -> Call:
        """Drop the last steps of a real sample if they fill no chunk, and add its masks."""
        if not (stream := self.streams.get(call.signature)):
            return call
        unit, inputs = self._chunk_length(call.signature) or stream.step_multiple, dict(call.inputs)
        for key, axis in stream.input_axes.items():
            steps = inputs[key].shape[axis]
            if (stream.whole_shapes[key] or ())[axis] is None and steps > unit:
                inputs[key] = inputs[key].take(range(steps - steps % unit), axis)
        for key, dtype in stream.dropped_masks.items():
            shape = inputs[next(iter(stream.input_axes))].shape[:2]
            inputs[key] = np.ones(shape, dtype)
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
            without_padded_steps(
                self.join(call.signature, [next(outcomes) for _ in chunks]),
                call,
                self.streams.get(call.signature),
            )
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
        dropped: Sequence[int] = 0, 1, 0 if is_free else chunks // 2, 0, 2
        if stream.has_attention or stream.capacity:
            steps = max(_ATTENDED_STEPS, unit * chunks)
            chunks, is_free = max(1, min(steps, stream.capacity or steps) // unit), False
            # Each later sequence is short, and long enough for the windows in front of attention.
            lengths = (n + 2 * stream.history // unit for n in _SHORTER_SEQUENCES)
            dropped = [0, *(max(0, chunks - n) for n in lengths)]
        for key, axis in stream.input_axes.items():
            whole, own = stream.whole_shapes[key] or (), specs[key].shape or ()
            # The source gives the shape. The file can only fix what the source leaves open.
            shape = [size or fixed for size, fixed in zip(whole, own, strict=True)]
            shape[axis], trims = whole[axis], []
            if not (whole[axis] or any_length):
                shape[axis] = None if is_free else unit * chunks
                trims = [(*[slice(None)] * axis, slice(-unit * n or None)) for n in dropped]
            specs[key] = replace(specs[key], shape=tuple(shape), trims=tuple(trims))
            if stream.mask_fill is not None and stream.mask_fill > _FILL_ABOVE_LARGE_SCORES:
                specs[key] = replace(specs[key], may_be_large=False)
        for key, dtype in () if any_length else stream.dropped_masks.items():
            like = specs[next(iter(stream.input_axes))]
            mask_shape = (like.shape or ())[:2]
            specs[key] = InputSpec(np.dtype(dtype), mask_shape, trims=like.trims, fixed_value=1)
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
        unit = length or stream.step_multiple
        inputs = {key: v for key, v in call.inputs.items() if key not in stream.dropped_masks}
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
        zeros = {key: _zeros(specs[key], batch, stream.growing_axes.get(key)) for key in states}
        carried = [key for key in states if stream.states[key] and continues]
        if stream.has_attention and self.prefers_blocks:
            length = length or unit * _CHUNKS_IN_A_BLOCK
        start, lengths = 0, repeat(length) if length else _open_lengths(stream, steps // unit)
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


def _zeros(spec: InputSpec, batch: int, growing_axis: int | None) -> NDArray[Any]:
    sizes = enumerate(spec.shape or ())
    return np.zeros([1 if at == growing_axis else n or batch for at, n in sizes], spec.dtype)


def _open_lengths(stream: Stream, chunks: int) -> Iterator[int]:
    """Yield each chunk's length. Attention takes a prompt, single steps, and once two of them."""
    multiples: Iterator[int] = cycle(_OPEN_CHUNK_LENGTHS)
    if stream.has_attention:
        prompt = max(1 + min(chunks // 3, _SHORTER_SEQUENCES[0]), chunks - _ATTENDED_STEPS)
        multiples = chain([prompt, 1, 2], repeat(1))
    return (stream.step_multiple * each for each in multiples)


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


def without_padded_steps(outputs: Outcome, call: Call, stream: Stream | None) -> Outcome:
    """Zero the outputs for padding, where the source averages over all steps for want of a key."""
    if not (stream and stream.differs_at_padding) or isinstance(outputs, Refusal):
        return outputs
    inputs = [np.moveaxis(call.inputs[key], axis, 1) for key, axis in stream.input_axes.items()]
    is_real = np.all([each.reshape(*each.shape[:2], -1).any(-1) for each in inputs], axis=0)
    found = dict(outputs)
    for key, axis in stream.output_axes.items():
        if axis == 1 and outputs[key].shape[:2] == is_real.shape:
            found[key] = outputs[key].copy()
            found[key][~is_real] = 0
    return found
