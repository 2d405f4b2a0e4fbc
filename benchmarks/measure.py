"""Measuring two contenders by turns, so that a change in the machine's load hits both."""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Figure:
    label: str
    unit: str
    ours: float
    peer: float
    target: float | None = None
    """The highest ratio that is good enough, or with `at_least` the lowest."""
    at_least: bool = False
    headline: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def shortfall(self) -> float:
        """The factor by which the ratio misses its target. It is at most 1 if the target is met."""
        if self.target is None:
            return 0
        return self.target / self.ratio if self.at_least else self.ratio / self.target


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def script(name: str) -> Path:
    return Path(sys.executable).with_name(name)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function in a new process, and return its result.

    A child's peak memory starts at its parent's, so whatever is large has to run elsewhere.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_process(command: Sequence[str | Path]) -> Cost:
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        # Linux shares busy cores out by session. Our worker has its own, so the peer gets one too.
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        _, status, usage = os.wait4(process.pid, 0)  # Unlike wait(), it gives the peak memory.
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode(errors='replace')}")
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e6)


def compare_processes(
    ours: Sequence[str | Path], peer: Sequence[str | Path], rounds: int, target: float | None = None
) -> list[Figure]:
    """Return both commands' median wall time and highest peak memory.

    A first round only warms the caches. `target` is for the time.
    """
    _, *costs = [(run_process(ours), run_process(peer)) for _ in range(rounds + 1)]
    sides = list(zip(*costs, strict=True))
    return [
        Figure(
            "time", "s", *(statistics.median(c.seconds for c in side) for side in sides), target
        ),
        Figure("peak memory", "MB", *(max(c.megabytes for c in side) for side in sides)),
    ]
