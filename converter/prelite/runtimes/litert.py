"""The LiteRT worker, which runs files in every runtime."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from prelite.common.calls import Call, Outcome, in_messages
from prelite.workers.process import Worker

LITERT = Worker("LiteRT", preload="prelite.runtimes.interpreter")

if TYPE_CHECKING:
    from prelite.runtimes import delegation as delegation
    from prelite.runtimes import gpu as gpu
    from prelite.runtimes import interpreter as interpreter
    from prelite.runtimes import jobs as jobs
    from prelite.runtimes import micro as micro
    from prelite.runtimes import profiling as profiling
    from prelite.runtimes import statistics as statistics
    from prelite.runtimes import timing as timing
else:
    delegation = LITERT.jobs("prelite.runtimes.delegation")
    gpu = LITERT.jobs("prelite.runtimes.gpu")
    interpreter = LITERT.jobs("prelite.runtimes.interpreter")
    jobs = LITERT.jobs("prelite.runtimes.jobs")
    micro = LITERT.jobs("prelite.runtimes.micro")
    profiling = LITERT.jobs("prelite.runtimes.profiling")
    statistics = LITERT.jobs("prelite.runtimes.statistics")
    timing = LITERT.jobs("prelite.runtimes.timing")


def run(
    runtime: str, content: bytes, calls: Sequence[Call], seconds: float | None = None
) -> list[Outcome]:
    """Work like `jobs.run`, but without holding the inputs of all the calls at once."""
    if len(messages := list(in_messages(calls))) == 1:
        return jobs.run(runtime, content, calls, seconds)
    jobs.begin(key := threading.get_ident(), runtime, content, seconds)
    return [
        outcome
        for number, part in enumerate(messages, 1)
        for outcome in jobs.resume(key, part, is_last=number == len(messages))
    ]
