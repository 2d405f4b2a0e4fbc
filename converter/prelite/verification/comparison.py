"""This module compares one output of the file with that of the source, in one call."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

import numpy as np

from prelite.verification.variation import Array, real

_PI_MARGIN = 1e-3
"""The sign of an angle that is this close to π or -π is ignored."""


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one output in one call."""

    output: str
    values: int
    """The number of finite values that the source gave."""
    magnitude: float
    """The largest absolute value among them."""
    error: float
    limit: float
    """`error` and `limit` are those of the element or channel with the largest ratio of the two."""
    problem: str | None
    """This describes the mismatch. It is None if the output matches."""
    kl_divergence: float | None = None
    """For a quantized language model, the mean over all the tokens of these calls, in nats."""

    @property
    def excess(self) -> float:
        """The error divided by its limit. It is above 1 for a mismatch."""
        return self.error / self.limit if self.limit else math.inf if self.problem else 0


def is_inexact(values: Array) -> bool:
    """Return whether the values are floats or complex numbers."""
    return values.dtype.kind in "fc"


def differing_axes(first: Array, second: Array) -> set[int]:
    """Return the axes on which the sizes differ. If the ranks differ, those are all of them."""
    if first.ndim != second.ndim:
        return set(range(max(first.ndim, second.ndim)))
    return {axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]}


def structural_mismatch(
    output: str, expected: Array, actual: Array | None, free_axes: Collection[int] = ()
) -> Comparison | None:
    """Return a failed comparison if the output is missing or has another shape or type."""
    if actual is None:
        return incomparable(output, "is missing")
    if actual.ndim != expected.ndim or differing_axes(expected, actual).difference(free_axes):
        return incomparable(output, f"has shape {list(actual.shape)}, not {list(expected.shape)}")
    if actual.dtype != expected.dtype and not {actual.dtype.kind, expected.dtype.kind} <= {*"OS"}:
        return incomparable(output, f"has type {actual.dtype}, not {expected.dtype}")
    return None


def errors(expected: Array, actual: Array, *, is_angle: bool = False) -> Array:
    """Return the absolute error of each element.

    The error is infinite where integers, booleans or strings differ, and where the two sides
    disagree about a NaN or an infinity.
    """
    if not is_inexact(expected):
        kind = object if expected.dtype.kind in "OS" else expected.dtype
        return np.where(actual.astype(kind) != expected.astype(kind), np.inf, 0)
    if expected.dtype.kind == "c":
        expected, actual = (np.stack([each.real, each.imag], -1) for each in (expected, actual))
    want, got = real(expected), real(actual)
    with np.errstate(over="ignore"):
        found = np.abs(got - want)
    if is_angle and math.pi - _PI_MARGIN < np.abs(want).max(initial=0) < math.pi + _PI_MARGIN:
        # π and -π are the same angle, and only the sign of a zero decides which one results.
        near_pi = np.abs(want) > math.pi - _PI_MARGIN
        found = np.where(near_pi, np.abs(np.abs(got) - np.abs(want)), found)
    both_finite = np.isfinite(expected) & np.isfinite(actual)
    if both_finite.all():
        return np.asarray(found)
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return np.where(both_finite | same, found, np.inf)


def tolerance_limit(expected: Array, tolerance: float) -> Array:
    """Return `tolerance` times the largest value, or times 1 if all values are smaller."""
    return np.array(tolerance * max(1.0, magnitude(expected)))


def magnitude(values: Array) -> float:
    """Return the largest finite absolute value, or 0 for a discrete type."""
    if not is_inexact(values):
        return 0.0
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def compare(output: str, expected: Array, found: Array, limits: Array) -> Comparison:
    """Compare the errors in `found` with their limits. An infinite limit excludes its element."""
    limits = np.broadcast_to(limits, found.shape)
    wrong, counted = found > limits, np.isfinite(limits)
    if not is_inexact(expected):
        problem = f"differs in {wrong.sum()} of {expected.size} values" if wrong.any() else None
        error = math.inf if problem else 0.0
        return Comparison(output, 0 if problem else int(counted.sum()), 0.0, error, 0.0, problem)
    if np.isinf(found[wrong]).any():
        return incomparable(output, "differs in where it is NaN or infinite")
    error = limit = 0.0
    if counted.any():
        with np.errstate(over="ignore", invalid="ignore"):
            worst = np.argmax(np.where(counted, found / limits, -1))
        error, limit = float(found.flat[worst]), float(limits.flat[worst])
    problem = f"is off by {rounded_up(error)} (limit {limit:.2g})" if wrong.any() else None
    values = int(np.isfinite(expected).sum()) if counted.any() else 0
    return Comparison(output, values, magnitude(expected), error, limit, problem)


def incomparable(output: str, problem: str) -> Comparison:
    """Return a failed comparison for a problem that has no numeric error."""
    return Comparison(output, 0, 0.0, math.inf, 0.0, problem)


def rounded_up(number: float) -> str:
    """Format the number with two significant digits, rounding up."""
    rounded = float(Context(2, ROUND_CEILING).create_decimal(repr(number)))
    return f"{rounded:.0f}" if rounded >= 10 else f"{rounded:#.2g}"
