"""The LiteRT worker, which runs files in every runtime."""

from typing import TYPE_CHECKING

from prelite.workers.process import Worker

LITERT = Worker("LiteRT", preload="prelite.runtimes.interpreter")

RUNTIMES = {"interpreter": "LiteRT", "compiled": "CompiledModel", "micro": "Micro"}
"""Each is the module of this package that runs it, with its name in messages."""

if TYPE_CHECKING:
    from prelite.runtimes import delegation as delegation
    from prelite.runtimes import jobs as jobs
    from prelite.runtimes import micro as micro
    from prelite.runtimes import statistics as statistics
    from prelite.runtimes import timing as timing
else:
    delegation = LITERT.jobs("prelite.runtimes.delegation")
    jobs = LITERT.jobs("prelite.runtimes.jobs")
    micro = LITERT.jobs("prelite.runtimes.micro")
    statistics = LITERT.jobs("prelite.runtimes.statistics")
    timing = LITERT.jobs("prelite.runtimes.timing")
