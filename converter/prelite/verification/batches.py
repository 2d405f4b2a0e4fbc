"""This module splits many samples into batches, so that memory does not grow with their number.

Each batch starts both sides afresh and is judged by itself. Only its figures are kept.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from prelite.common.calls import Call, Outcome, Refusal, count_bytes
from prelite.verification.file_source import Reference
from prelite.verification.plan import Series
from prelite.verification.quantized import ENOUGH_SAMPLES
from prelite.verification.result import Verification

_BYTES_IN_A_BATCH = 256 << 20
"""This counts the inputs and the source's results."""
_SHARE_OF_RESULTS, _SHARE_OF_INPUTS = 8, 1 / 64
"""How often each counts for a quantized file. It has more runs to keep, but no replays of inputs.

Its figures need many samples, and inputs are only read when they are sent to a worker.
"""

_Samples = Mapping[str, Sequence[Call]]


@dataclass(frozen=True)
class Batch:
    """Calls that are judged together."""

    plan: list[Series]
    size: int | None = None
    """The number of samples in each batch, or None if this is the only one."""
    known: Sequence[Outcome] = ()
    """The results of the first calls, which the source has just made."""
    known_seconds: float = 0


def first(source: Reference, samples: _Samples, *, is_quantized: bool) -> Batch:
    """Return the first batch. The source makes one call, which shows how large its results are."""
    count = max(map(len, samples.values()))
    if count < 2 * ENOUGH_SAMPLES:
        return Batch(_plan(samples, 0, count))
    call, start = next(iter(samples.values()))[0], time.perf_counter()
    [outcome] = source.run([call])
    seconds = time.perf_counter() - start
    size = batch_size(samples, call, outcome, is_quantized=is_quantized)
    known = [outcome] if source.can_resume else []
    return Batch(_plan(samples, 0, size), size, known, seconds)


def batch_size(samples: _Samples, call: Call, outcome: Outcome, *, is_quantized: bool) -> int:
    """How many calls of each signature make a batch, going by one call and its results."""
    given = count_bytes(call.inputs)
    results = 0 if isinstance(outcome, Refusal) else count_bytes(outcome)
    each = (
        _SHARE_OF_INPUTS * given + _SHARE_OF_RESULTS * results if is_quantized else given + results
    )
    size = max(ENOUGH_SAMPLES, math.floor(_BYTES_IN_A_BATCH / max(1, each * len(samples))))
    count = max(map(len, samples.values()))
    while 0 < count % size < min(ENOUGH_SAMPLES, count):  # The last must not be too small either.
        size += 1
    return size


def split(samples: _Samples, size: int | None, *, skip: int = 0) -> Iterator[Batch]:
    """Yield the batches of this size, but for the first `skip`."""
    count = max(map(len, samples.values()), default=0)
    size = size or max(1, count)
    return (Batch(_plan(samples, start, size)) for start in range(skip * size, count, size))


def combined(results: Sequence[Verification], *, needs_all: bool) -> Verification:
    """Return one result for batches of which none failed.

    One conclusive batch proves a float file. But a quantized file's noise has to be low in each,
    and only the first batch runs on the GPU.
    """
    wanted = "partial" if needs_all else "passed"
    deciding = next((each for each in results if each.status == wanted), results[0])
    calls = [call for each in results for call in each.calls]
    return replace(deciding, calls=calls, lost=[lost for each in results for lost in each.lost])


def _plan(samples: _Samples, start: int, size: int) -> list[Series]:
    parts = ((name, calls[start : start + size]) for name, calls in samples.items())
    return [Series(name, calls) for name, calls in parts if calls]
