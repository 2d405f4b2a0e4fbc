"""This module splits many samples into batches, so that memory does not grow with their number.

Each batch starts both sides afresh and is judged by itself. Only its figures are kept.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from prelite.common.calls import Call, Outcome, Refusal
from prelite.verification.file_source import FileSource, Reference
from prelite.verification.plan import Series
from prelite.verification.result import Verification

_BYTES_IN_A_BATCH = 256 << 20
"""This counts the inputs and the source's results."""
_LEAST_SAMPLES = 8
"""The limits come from how the outputs vary, and fewer samples would show too little of that."""


@dataclass(frozen=True)
class Batch:
    """Calls that are judged together."""

    plan: list[Series]
    start: int = 0
    """The index of its first sample."""
    size: int | None = None
    """The number of samples in each batch, or None if this is the only one."""
    known: Sequence[Outcome] = ()
    """The results of the first calls, which the source has just made."""
    known_seconds: float = 0


def first(source: Reference, samples: Mapping[str, Sequence[Call]]) -> Batch:
    """Return the first batch. The source makes one call, which shows how large its results are."""
    count = max(map(len, samples.values()))
    if count < 2 * _LEAST_SAMPLES:
        return Batch(_plan(samples, 0, count))
    call, start = next(iter(samples.values()))[0], time.perf_counter()
    [outcome] = source.run([call])
    seconds = time.perf_counter() - start
    growth = 1 + _bytes(outcome) / max(1, _bytes(call.inputs))
    total = growth * sum(_bytes(each.inputs) for calls in samples.values() for each in calls)
    size = max(_LEAST_SAMPLES, math.floor(count * _BYTES_IN_A_BATCH / max(1, total)))
    while 0 < count % size < _LEAST_SAMPLES:  # The last batch must not be too small either.
        size += 1
    known = [] if isinstance(source, FileSource) else [outcome]  # A file always starts afresh.
    return Batch(_plan(samples, 0, size), 0, size, known, seconds)


def after(first: Batch, samples: Mapping[str, Sequence[Call]]) -> Iterator[Batch]:
    """Yield the other batches."""
    if first.size:
        own = {series.signature: samples[series.signature] for series in first.plan}
        for start in range(first.size, max(map(len, own.values())), first.size):
            yield Batch(_plan(own, start, first.size), start)


def combined(results: Sequence[Verification], *, is_quantized: bool) -> Verification:
    """Return one result for batches of which none failed.

    One conclusive batch proves a float file. A quantized file's noise has to be low in each.
    """
    wanted = "partial" if is_quantized else "passed"
    deciding = next((each for each in results if each.status == wanted), results[0])
    return replace(deciding, calls=[call for each in results for call in each.calls])


def _plan(samples: Mapping[str, Sequence[Call]], start: int, size: int) -> list[Series]:
    parts = ((name, calls[start : start + size]) for name, calls in samples.items())
    return [Series(name, calls) for name, calls in parts if calls]


def _bytes(outcome: Outcome) -> int:
    return 0 if isinstance(outcome, Refusal) else sum(each.nbytes for each in outcome.values())
