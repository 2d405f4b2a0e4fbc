"""Giving a streaming file, in pieces, the calls that its source takes whole."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from prelite.common.calls import Call, Outcome, Refusal
from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError
from prelite_passes.ir.module import Stream

_Specs = Mapping[str, InputSpec]
Runner = Callable[[Sequence[Call]], list[Outcome]]

_OPEN_LENGTHS = (1, 1, 3, 2)
_PIECES = 6
"""In a sequence whose length the source leaves open."""


@dataclass(frozen=True)
class Pieces:
    """A signature that has no entry in `streams` is run as it is."""

    signatures: Mapping[str, _Specs]
    streams: Mapping[str, Stream]

    def whole_signatures(self) -> dict[str, _Specs]:
        """The inputs as the source takes them."""
        return {
            name: self._whole(name) if name in self.streams else specs
            for name, specs in self.signatures.items()
        }

    def split(self, calls: Sequence[Call]) -> list[Call]:
        return [piece for pieces in self._split_each(calls) for piece in pieces]

    def run(self, runner: Runner, calls: Sequence[Call]) -> list[Outcome]:
        groups = list(self._split_each(calls))
        outcomes = iter(runner([p for pieces in groups for p in pieces]))
        return [
            self._join(call.signature, [next(outcomes) for _ in pieces])
            for call, pieces in zip(calls, groups, strict=True)
        ]

    def _length(self, signature: str) -> int | None:
        """The steps in a piece, if the file fixes them."""
        axes = self.streams[signature].input_axes.items()
        return next(((self.signatures[signature][k].shape or ())[axis] for k, axis in axes), None)

    def _whole(self, signature: str) -> _Specs:
        stream, length = self.streams[signature], self._length(signature)
        specs = {k: s for k, s in self.signatures[signature].items() if k not in stream.states}
        for key, axis in stream.input_axes.items():
            shape, steps = list(specs[key].shape or ()), (stream.whole_shapes[key] or ())[axis]
            shape[axis] = steps or (length and _PIECES * length)
            specs[key] = replace(specs[key], shape=tuple(shape))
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
        specs, length = self.signatures[call.signature], self._length(call.signature)
        sizes = [
            (call.inputs[k].shape[a], call.inputs[k].shape[1 - a])
            for k, a in stream.input_axes.items()
        ]
        steps, batch = sizes[0] if sizes else (1, 1)
        if length and steps % length:
            raise PreliteError(
                f"the model's {steps} steps cannot be cut into pieces of {length}",
                hint="choose a length that divides them, or pass --no-verify",
            )
        zeros = {
            key: np.zeros([size or batch for size in specs[key].shape or ()], np.float32)
            for key in stream.states
        }
        carried = [key for key, is_kept in stream.states.items() if is_kept and continues]
        start, lengths = 0, cycle([length] if length else _OPEN_LENGTHS)
        while start < steps:
            span = range(start, start := min(steps, start + next(lengths)))
            cut = {
                key: call.inputs[key].take(span, axis) for key, axis in stream.input_axes.items()
            }
            yield Call(call.signature, call.inputs | cut | zeros, {key: key for key in carried})
            carried = list(stream.states)

    def _join(self, signature: str, outcomes: Sequence[Outcome]) -> Outcome:
        answers = [each for each in outcomes if not isinstance(each, Refusal)]
        if len(answers) < len(outcomes) or signature not in self.streams:
            return next((each for each in outcomes if isinstance(each, Refusal)), outcomes[0])
        axes = self.streams[signature].output_axes.items()
        return answers[-1] | {k: np.concatenate([each[k] for each in answers], a) for k, a in axes}
