"""Worker job: run a file in any runtime."""

import importlib
from collections.abc import Callable, Sequence

from prelite.common.calls import Call, Outcome
from prelite.runtimes.session import Invoke, play, refusal

_Player = Callable[[Sequence[Call]], list[Outcome]]
_begun: dict[int, _Player] = {}


def start(runtime: str, content: bytes) -> Invoke:
    invoke: Invoke = importlib.import_module(f"{__package__}.{runtime}").start(content)
    return invoke


def run(
    runtime: str, content: bytes, calls: Sequence[Call], seconds: float | None = None
) -> list[Outcome]:
    """Make the calls in order from a fresh state. Quantized inputs and outputs are float here."""
    return _player(runtime, content, seconds)(calls)


def begin(key: int, runtime: str, content: bytes, seconds: float | None) -> None:
    """Start a run whose calls come in several messages."""
    _begun[key] = _player(runtime, content, seconds)


def resume(key: int, calls: Sequence[Call], *, is_last: bool) -> list[Outcome]:
    return (_begun.pop(key) if is_last else _begun[key])(calls)


def _player(runtime: str, content: bytes, seconds: float | None) -> _Player:
    try:
        invoke = start(runtime, content)
    except (RuntimeError, ValueError) as error:
        outcome = refusal(error)
        return lambda calls: [outcome] * len(calls)
    return lambda calls: list(play(content, invoke, calls, seconds))
