"""The runtimes that a file can be made for, each run in a process of its own."""

from collections.abc import Sequence

from prelite.common.calls import Call, Outcome
from prelite.workers.process import Worker

LITERT = Worker("LiteRT", "prelite.runtimes", preload="prelite.runtimes.interpreter")

RUNTIMES = {"interpreter": "LiteRT", "compiled": "CompiledModel", "micro": "Micro"}
"""Each is the module of this package that runs it, with its name in messages."""


def run(runtime: str, content: bytes, calls: Sequence[Call]) -> list[Outcome]:
    """Make the calls in order from a fresh state. Quantized inputs and outputs are float here."""
    outcomes: list[Outcome] = LITERT.call(f"{runtime}.run", content, calls)
    return outcomes
