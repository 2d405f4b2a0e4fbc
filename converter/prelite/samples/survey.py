"""What one pass over an input's samples shows: their range, and the values that cannot be real."""

import re
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FAR = 10
"""A value is far if it lies more than this many usual ranges outside the usual range."""
_SIMILAR = 4
"""Far values are similar if their distances differ by less than this factor."""
_LEAST_EVENT = 3
"""If at least this many samples have similar far values, they are a real event."""
_LEAST_SAMPLES = 5
"""Fewer samples do not show what is usual."""
_ENDS_OF_TYPES = 2**15 - 1, 2**15, 2**16 - 1


class Survey:
    """Keeps four numbers for each sample: its two extremes, and the next value inside each."""

    def __init__(self) -> None:
        self.is_constant = True
        self.is_bytes = True
        """Whether every sample was given as `uint8`."""
        self._first: NDArray[Any] | None = None
        self._ends = array("f")
        self._sum_of_means = 0.0

    def add(self, values: NDArray[Any], *, is_bytes: bool) -> None:
        """Add one sample, with its values as the model gets them."""
        self._first = values if self._first is None else self._first
        self.is_constant = self.is_constant and np.array_equal(values, self._first)
        self.is_bytes &= is_bytes
        if values.dtype.kind == "f":
            low, high = values.min(), values.max()
            above = values.min(initial=high, where=values > low)
            below = values.max(initial=low, where=values < high)
            self._ends.extend((low, above, high, below))
            self._sum_of_means += values.mean(dtype=float)

    @property
    def has_floats(self) -> bool:
        """Whether the input holds floats. The other figures exist only if it does."""
        return bool(self._ends)

    @property
    def range(self) -> tuple[float, float]:
        return min(self._ends), max(self._ends)

    @property
    def mean(self) -> float:
        return self._sum_of_means / len(self._by_sample)

    @property
    def usual_range(self) -> tuple[float, float]:
        """The range from the lower quartile of the minima to the upper quartile of the maxima."""
        lows, _, highs, _ = self._by_sample.T
        low, high = (
            np.quantile(lows, 0.25, method="higher"),
            np.quantile(highs, 0.75, method="lower"),
        )
        return float(low), float(high)

    def wild_values(self) -> Iterator[tuple[int, float]]:
        """Yield each far value that is alone in its sample and in the data, with its sample."""
        if len(self._by_sample) < _LEAST_SAMPLES:
            return
        (low, high), (lows, above, highs, below) = self.usual_range, self._by_sample.T
        if (span := high - low) <= 0:  # Most samples are one constant, so any other is an event.
            return
        for ends, inner, sign, edge in (lows, above, -1, low), (highs, below, 1, high):
            distances = sign * (ends - edge)
            is_alone = (sign * (inner - edge) <= span) | (lows == highs)
            ordered = np.sort(distances)
            for number in np.flatnonzero(is_alone & (distances > _FAR * span)).tolist():
                start, end = ordered.searchsorted(
                    distances[number] * np.array([1 / _SIMILAR, _SIMILAR])
                )
                if end - start < _LEAST_EVENT or _is_marker(ends[number]):
                    yield number, float(ends[number])

    @property
    def _by_sample(self) -> NDArray[Any]:
        return np.array(self._ends, float).reshape(-1, 4)


def _is_marker(value: float) -> bool:
    """Whether people write this for a missing value: all nines, a type's end, or beyond 10⁹."""
    is_nines = re.fullmatch(r"9{2,}(\.9+)?", f"{abs(value):.7g}")
    return bool(is_nines) or abs(value) in _ENDS_OF_TYPES or abs(value) >= 1e9
