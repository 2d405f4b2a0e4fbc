"""This module compares quantized files with the float file that they are made from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from prelite.common.calls import Call, Outcome, Refusal, SampleKey
from prelite.verification.candidate import Candidate
from prelite.verification.judge import Judge, Limits, Sample
from prelite.verification.vocabularies import Vocabularies
from prelite.workers.process import WorkerCrashError

LONG_RUN_FACTOR = 30
"""A long run has at least this many times the steps of the longest sample in it."""
LATE_PARTS = 10
"""The last third of a long run is judged, in parts of a sample's length, beside as many samples."""


@dataclass(frozen=True)
class Trial:
    """Calls, with the float file's results."""

    calls: Sequence[Call]
    expected: Sequence[Outcome] = ()
    held_out: Collection[SampleKey] = ()
    long_call: Call | None = None
    """A stream's samples, joined in time. Its late results follow those of `calls`."""
    vocabularies: Vocabularies = field(default_factory=dict)

    def with_results_of(self, file: Candidate) -> Self:
        return replace(self, expected=self._run(file), vocabularies=file.vocabularies)

    def first(self, count: int) -> Self:
        """The trial of the first calls alone."""
        return replace(self, calls=self.calls[:count], expected=self.expected[:count])

    @property
    def refusal(self) -> Refusal | None:
        return next((each for each in self.expected if isinstance(each, Refusal)), None)

    def judges(self, file: Candidate, limits: Limits) -> list[Judge]:
        """One for each output but a stream's states. There are none if the file fails."""
        try:
            outcomes = self._run(file)
        except WorkerCrashError:
            return []
        streams = file.chunker.streams if file.chunker else {}
        samples: dict[tuple[str, str], list[Sample]] = {}
        for number, (want, got) in enumerate(zip(self.expected, outcomes, strict=True)):
            if isinstance(want, Refusal) or isinstance(got, Refusal):
                return []
            is_late = number >= len(self.calls)
            call = self.calls[0 if is_late else number]
            states = streams[call.signature].states if call.signature in streams else ()
            for name in (name for name in want if name not in states):
                sample = Sample(number, 0, False, want[name], got.get(name))
                sample.is_held_out = is_late or call.key in self.held_out
                samples.setdefault((call.signature, name), []).append(sample)
        return [
            Judge(port[1], own, replace(limits, vocabularies=self.vocabularies.get(port, ())))
            for port, own in samples.items()
        ]

    def _run(self, file: Candidate) -> list[Outcome]:
        outcomes = file.run(self.calls)
        if self.long_call and file.chunker:
            chunks = replace(file, chunker=None).run(file.chunker.split([self.long_call]))
            parts = np.array_split(np.arange(len(chunks)), LONG_RUN_FACTOR)[-LATE_PARTS:]
            outcomes += [
                file.chunker.join(self.long_call.signature, [chunks[at] for at in part])
                for part in parts
                if len(part)
            ]
        return outcomes
