"""The candidate is the TFLite file that is being verified."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from prelite.common.calls import Call, Outcome
from prelite.runtimes import litert
from prelite.verification.streams import Chunker, Runner


@dataclass(frozen=True)
class Candidate:
    """A TFLite file, together with the runtime and the settings that are needed to run it."""

    content: bytes
    runtime: str = "interpreter"
    mode: str | None = None
    """The quantization mode, which is None for a float file."""
    chunker: Chunker | None = None
    """For a streaming file, this splits each call into chunks."""

    @property
    def is_stream(self) -> bool:
        return bool(self.chunker and self.chunker.streams)

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        return self.run_with(partial(litert.jobs.run, self.runtime, self.content), calls)

    def run_with(self, runner: Runner, calls: Sequence[Call]) -> list[Outcome]:
        """Run the calls with `runner` in place of the file, split into chunks as for the file."""
        return self.chunker.run(runner, calls) if self.chunker else runner(calls)
