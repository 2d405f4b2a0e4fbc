"""Worker job: run a file in any runtime."""

import importlib
from collections.abc import Sequence

from prelite.common.calls import Call, Outcome, Tensors
from prelite.runtimes.session import Invoke, play, refusal
from prelite.workers.server import deadline


def start(runtime: str, content: bytes) -> Invoke:
    invoke: Invoke = importlib.import_module(f"{__package__}.{runtime}").start(content)
    return invoke


def run(
    runtime: str, content: bytes, calls: Sequence[Call], seconds: float | None = None
) -> list[Outcome]:
    """Make the calls in order from a fresh state. Quantized inputs and outputs are float here.

    If a call takes more than `seconds`, the worker ends.
    """
    try:
        invoke = start(runtime, content)
    except (RuntimeError, ValueError) as error:
        return [refusal(error)] * len(calls)

    def invoke_in_time(signature: str, inputs: Tensors) -> Tensors:
        with deadline(seconds):
            return invoke(signature, inputs)

    return list(play(content, invoke_in_time, calls))
