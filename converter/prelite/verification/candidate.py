"""The candidate is the TFLite file that is being verified."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

from prelite.common.calls import Call, Outcome, SampleKey
from prelite.formats.tflite.reader import read_tflite
from prelite.runtimes import litert
from prelite.verification.dataflow import loops_among
from prelite.verification.deadlines import endless_loop, first_deadline
from prelite.verification.streams import Chunker, Runner
from prelite.verification.vocabularies import Vocabularies, vocabularies_of
from prelite.workers.process import WorkerTimeoutError
from prelite_passes.ir.tfl.opcodes import all_operators
from prelite_passes.quantization.modes import CALIBRATED_MODES


@dataclass(frozen=True)
class Candidate:
    """A TFLite file, together with the runtime and the settings that are needed to run it."""

    content: bytes
    runtime: str = "interpreter"
    mode: str | None = None
    """The quantization mode, which is None for a float file."""
    chunker: Chunker | None = None
    """For a streaming file, this splits each call into chunks."""
    seconds: float | None = None
    """How long one call may take. By default that depends on the file's size."""
    held_out: Collection[SampleKey] | None = None
    """The samples that took no part in quantizing the file. It is None if none of them did."""
    float_file: "Candidate | None" = None
    """The file as it was before it was quantized, if that is known."""
    is_for_the_gpu: bool = False
    """Whether it has to be right there too. `runtime` is then the one that runs it on the CPU."""

    @property
    def is_stream(self) -> bool:
        return bool(self.chunker and self.chunker.streams)

    def in_blocks(self, mode: str | None) -> Self:
        """Return it with attention fed several steps at a time, if that is as good in this mode.

        Unless the states are quantized, the error does not depend on how the steps are grouped.
        """
        if self.chunker is None or mode in CALIBRATED_MODES:
            return self
        return replace(self, chunker=replace(self.chunker, prefers_blocks=True))

    @cached_property
    def vocabularies(self) -> Vocabularies:
        return vocabularies_of(read_tflite(self.content))

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        """Run the calls from a fresh state. Raises `WorkerTimeoutError` if one does not end."""
        seconds = self.seconds or first_deadline(self.content, may_not_end=False)

        def runner(chunks: Sequence[Call]) -> list[Outcome]:
            return litert.run(self.runtime, self.content, _without_passed_states(chunks), seconds)

        try:
            return self.run_with(runner, calls)
        except WorkerTimeoutError:
            loops = loops_among(all_operators(read_tflite(self.content)))
            raise WorkerTimeoutError(f"in the file, {endless_loop(loops, seconds)}") from None

    def run_with(self, runner: Runner, calls: Sequence[Call]) -> list[Outcome]:
        """Run the calls with `runner` in place of the file, split into chunks as for the file."""
        return self.chunker.run(runner, calls) if self.chunker else runner(calls)


def _without_passed_states(chunks: Sequence[Call]) -> list[Call]:
    """The caches of all the steps of a language model would take gigabytes."""
    pairs = pairwise(chunks)
    marked = [replace(call, unreturned=frozenset(then.feedback.values())) for call, then in pairs]
    return [*marked, *chunks[-1:]]
