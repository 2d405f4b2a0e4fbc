"""The LiteRT worker, which runs files in every runtime."""

from typing import TYPE_CHECKING

from prelite.workers.process import Worker

LITERT = Worker("LiteRT", preload="prelite.runtimes.interpreter")

if TYPE_CHECKING:
    from prelite.runtimes import delegation as delegation
    from prelite.runtimes import interpreter as interpreter
    from prelite.runtimes import jobs as jobs
    from prelite.runtimes import micro as micro
    from prelite.runtimes import statistics as statistics
    from prelite.runtimes import timing as timing
else:
    delegation = LITERT.jobs("prelite.runtimes.delegation")
    interpreter = LITERT.jobs("prelite.runtimes.interpreter")
    jobs = LITERT.jobs("prelite.runtimes.jobs")
    micro = LITERT.jobs("prelite.runtimes.micro")
    statistics = LITERT.jobs("prelite.runtimes.statistics")
    timing = LITERT.jobs("prelite.runtimes.timing")
