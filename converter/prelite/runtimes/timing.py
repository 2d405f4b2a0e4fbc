"""The LiteRT worker's job: time several files on the same calls."""

import time
from collections.abc import Sequence
from itertools import cycle, islice

from prelite.common.calls import Call, Refusal
from prelite.common.deadline import deadline
from prelite.runtimes.jobs import start
from prelite.runtimes.session import play
from prelite_passes.errors import PreliteError

_SECONDS_EACH = 0.25
_LEAST_ROUNDS = 5


def best_times(
    runtime: str, contents: Sequence[bytes], calls: Sequence[Call], seconds: float
) -> list[float | None]:
    """For each file, the least seconds that the calls took; None if the runtime refuses it.

    The files take turns, so that a change in the machine's load hits them alike. If a call
    takes more than `seconds`, the worker ends.
    """
    players = {}
    for position, content in enumerate(contents):
        try:
            player = play(content, start(runtime, content), cycle(calls))
        except (RuntimeError, ValueError, PreliteError):
            continue
        with deadline(seconds * len(calls)):
            if not any(isinstance(each, Refusal) for each in islice(player, len(calls))):
                players[position] = player
    times: dict[int, list[float]] = {position: [] for position in players}
    end = time.perf_counter() + _SECONDS_EACH * len(players)
    while any(len(each) < _LEAST_ROUNDS or time.perf_counter() < end for each in times.values()):
        for position, player in players.items():
            list(islice(player, len(calls)))  # Brings this file's weights back into the cache.
            before = time.perf_counter()
            list(islice(player, len(calls)))
            times[position].append(time.perf_counter() - before)
    return [
        min(times[position]) if position in times else None for position in range(len(contents))
    ]
