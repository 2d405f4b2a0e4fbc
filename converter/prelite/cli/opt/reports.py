"""`--mlir-timing` and `--mlir-pass-statistics`, summed over all chunks."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from prelite_passes.ir import Module
from prelite_passes.pipeline import Pass, Remarks

_RULE = f"==={'-' * 73}==="


def _heading(title: str) -> list[str]:
    return [_RULE, f"... {title} ...".center(len(_RULE)).rstrip(), _RULE]


class Timing:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] += time.perf_counter() - start

    def observe(self, step: Pass, module: Module) -> AbstractContextManager[None]:
        return self.of(str(step))

    def report(self) -> list[str]:
        total = time.perf_counter() - self._start
        rows = self._seconds | {"Rest": total - sum(self._seconds.values()), "Total": total}
        return [
            *_heading("Execution time report"),
            f"  Total Execution Time: {total:.4f} seconds",
            "",
            "  ----Wall Time----  ----Name----",
            *(f"  {spent:8.4f} ({spent / total:6.1%})  {name}" for name, spent in rows.items()),
        ]


class Statistics:
    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @contextmanager
    def observe(self, remarks: Remarks, step: Pass, module: Module) -> Iterator[None]:
        before = remarks.counts.copy()
        try:
            yield
        finally:
            self._counts[str(step)] += remarks.counts - before

    def report(self) -> list[str]:
        lines = _heading("Pass statistics report")
        for name, counts in self._counts.items():
            lines += [name, *(f"  (S) {amount} {what}" for what, amount in sorted(counts.items()))]
        return lines
