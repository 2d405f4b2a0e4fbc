"""The TFLite file that is being verified."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from prelite.common.calls import Call, Outcome
from prelite.runtimes import litert
from prelite.verification.streams import Chunker, Runner


@dataclass(frozen=True)
class Candidate:
    content: bytes
    runtime: str = "interpreter"
    mode: str | None = None
    """How it is quantized."""
    chunker: Chunker | None = None
    """Cuts each call up, for a streaming file."""

    @property
    def is_stream(self) -> bool:
        return bool(self.chunker and self.chunker.streams)

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        return self.run_with(partial(litert.jobs.run, self.runtime, self.content), calls)

    def run_with(self, runner: Runner, calls: Sequence[Call]) -> list[Outcome]:
        """`runner` takes what the file does."""
        return self.chunker.run(runner, calls) if self.chunker else runner(calls)
