"""Worker job: run a file in any runtime."""

import importlib
from collections.abc import Sequence

from prelite.common.calls import Call, Outcome
from prelite.runtimes.session import Invoke, play, refusal


def start(runtime: str, content: bytes) -> Invoke:
    invoke: Invoke = importlib.import_module(f"{__package__}.{runtime}").start(content)
    return invoke


def run(
    runtime: str, content: bytes, calls: Sequence[Call], seconds: float | None = None
) -> list[Outcome]:
    """Make the calls in order from a fresh state. Quantized inputs and outputs are float here."""
    try:
        invoke = start(runtime, content)
    except (RuntimeError, ValueError) as error:
        return [refusal(error)] * len(calls)
    return list(play(content, invoke, calls, seconds))
