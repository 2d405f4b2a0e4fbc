"""How far one output of the TFLite file is from the source model's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Comparison:
    output: str
    values: int  # How many finite values the source gave to compare with.
    magnitude: float  # The largest of them.
    error: float
    limit: float
    problem: str | None  # None if the output matches.


def compare(
    output: str, expected: NDArray[Any], actual: NDArray[Any] | None, tolerance: float = TOLERANCE
) -> Comparison:
    """Floats may be off by the tolerance, of the largest value if that is above 1; others not."""
    if actual is None:
        return _incomparable(output, "is missing")
    if actual.shape != expected.shape:
        return _incomparable(output, f"has shape {list(actual.shape)}, not {list(expected.shape)}")
    if expected.dtype.kind in "OS":
        expected, actual = expected.astype(object), actual.astype(object)
    if actual.dtype != expected.dtype:
        return _incomparable(output, f"has type {actual.dtype}, not {expected.dtype}")
    if expected.dtype.kind not in "fc":
        if wrong := np.count_nonzero(actual != expected):
            return _incomparable(output, f"differs in {wrong} of {expected.size} values")
        return Comparison(output, expected.size, 0.0, 0.0, 0.0, None)

    finite = np.isfinite(expected)
    same_elsewhere = np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
    if not (same_elsewhere and np.isfinite(actual[finite]).all()):
        return _incomparable(output, "differs in where it is NaN or infinite")
    reference = expected[finite].astype(np.result_type(expected, np.float64))
    magnitude = float(np.abs(reference).max(initial=0))
    error = float(np.abs(actual[finite] - reference).max(initial=0))
    limit = tolerance * max(1.0, magnitude)
    problem = f"is off by {error:.2g} (limit {limit:.2g})" if error > limit else None
    return Comparison(output, reference.size, magnitude, error, limit, problem)


def _incomparable(output: str, problem: str) -> Comparison:
    return Comparison(output, 0, 0.0, math.inf, 0.0, problem)
