"""Measuring two contenders by turns, so that a change in the machine's load hits both."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    label: str
    unit: str
    ours: float
    peer: float


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def run_process(command: Sequence[str | Path]) -> Cost:
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)  # Unlike wait(), it gives the peak memory.
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode(errors='replace')}")
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e6)


def compare_processes(
    ours: Sequence[str | Path], peer: Sequence[str | Path], rounds: int
) -> list[Figure]:
    """Median wall time and highest peak memory, after one round that only warms the caches."""
    _, *costs = [(run_process(ours), run_process(peer)) for _ in range(rounds + 1)]
    sides = list(zip(*costs, strict=True))
    return [
        Figure("time", "s", *(statistics.median(c.seconds for c in side) for side in sides)),
        Figure("peak memory", "MB", *(max(c.megabytes for c in side) for side in sides)),
    ]
