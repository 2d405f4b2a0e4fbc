"""`--help` of both commands, against a Python that does nothing."""

import subprocess
import sys
from pathlib import Path

from benchmarks.measure import Figure, compare_processes, script

_EXPECTED = {"prelite": "convert", "prelite-opt": "--select-implementation"}


def measure(folder: Path, rounds: int) -> list[Figure]:
    figures = []
    for name, word in _EXPECTED.items():
        command = [script(name), "--help"]
        if word not in subprocess.check_output(command, text=True):
            raise RuntimeError(f"{name} --help does not mention {word}")
        # More rounds, since each is short and so noisy.
        time, _ = compare_processes(command, [sys.executable, "-c", "pass"], 5 * rounds)
        figures.append(Figure(f"{name} --help", "s", time.ours, time.peer, 10))
    return figures
