"""This module derives an output's error limits from how much the output varies between calls.

An element's deviation is its distance from its median over the calls. A channel's variation is the
largest deviation among its elements.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_FRACTION_OF_VARIATION = 1e-3
"""An error may be this fraction of its channel's variation."""
_MAX_RELATIVE_LIMIT = 1e-4
"""No limit exceeds this fraction of the largest value, or of 1 if all values are smaller."""
_ROUNDING_ULPS = 8
"""Rounding may add this many units in the last place of the channel's largest value."""
_KERNEL_APPROXIMATION = 1e-5
"""A kernel's approximation of `exp` or `tanh` may have this relative error in values up to 1."""
_NOISE_FLOOR = 1e-6
"""Every element may be off by this fraction of the variation, which counts up to 1.

This allows for elements that would be zero but for rounding.
"""
_SIGNIFICANCE_FACTOR = 10
"""A deviation is significant if it is more than this many times its error limit."""
_MIN_SIGNIFICANT_VALUES = 4
"""An output that only jumps between two levels needs this many significant deviations."""
_VALUES_SORTED_AT_ONCE = 1 << 20


class Variation:
    """Describes how one output varies over a series of calls.

    It keeps figures for each channel, and computes those for each element one call at a time.
    """

    def __init__(self, values: Sequence[Array], precision: float = 0) -> None:
        """`precision` is the source's machine epsilon, which counts if it exceeds the output's."""
        dtype = values[0].dtype
        self._unit = max(precision, unit_of_rounding(dtype))
        self._values = [real(each) for each in values]
        self._centers = _centers(self._values)
        self._axes = _static_axes(self._values)
        self._variation = self._maxima_by_axis(map(self._deviation, self._values))

    def limits(self, value: Array) -> Array:
        """Return the error that each element of this result may have."""
        value = real(value)
        size = np.abs(value)
        variation = self._by_channel(self._deviation(value), self._variation)
        magnitude = self.channel_maxima(size)
        coarseness = self._unit / float(np.finfo(np.float32).eps)
        rounding = np.maximum(
            _ROUNDING_ULPS * self._unit * magnitude,
            _KERNEL_APPROXIMATION * np.minimum(magnitude, 1),
        )
        noise = _NOISE_FLOOR * min(1, float(variation.max(initial=0))) + float(
            np.finfo(np.float32).tiny
        )
        limits = max(_FRACTION_OF_VARIATION, _ROUNDING_ULPS * self._unit) * variation + rounding
        cap = max(_MAX_RELATIVE_LIMIT, 2 * _ROUNDING_ULPS * self._unit) * size.max(initial=1)
        limits = np.minimum(limits + noise * coarseness, cap)
        return np.broadcast_to(limits, value.shape)

    def channel_maxima(self, array: Array) -> Array:
        """Give each element of one call's array the maximum of its channel."""
        return self._by_channel(array, {})

    def count_significant_deviations(self, limit: Callable[[int], Array], enough: int) -> int:
        """Count the values whose deviation is far larger than their limit, until there are enough.

        `limit` gives the limits of a call, by its position in the series.
        """
        count = 0
        for position, value in enumerate(self._values):
            significant = self._deviation(value) > _SIGNIFICANCE_FACTOR * limit(position)
            if (count := count + int(np.count_nonzero(significant))) >= enough:
                break
        return count

    def is_informative(self, limit: Callable[[int], Array] | None = None) -> bool:
        """Return False if the output is constant, empty or saturated, which would hide a fault."""
        limit = limit or (lambda position: self.limits(self._values[position]))
        count = self.count_significant_deviations(limit, _MIN_SIGNIFICANT_VALUES)
        if count >= _MIN_SIGNIFICANT_VALUES:
            return True
        # Fewer deviations are enough if some value lies well inside the range, not at its ends.
        low, high = _range(self._values) if count else (0, 0)
        return count > 0 and any(
            (np.minimum(each - low, high - each) > _SIGNIFICANCE_FACTOR * limit(position)).any()
            for position, each in enumerate(self._values)
        )

    def _deviation(self, value: Array) -> Array:
        center = self._centers.get(value.shape)
        if center is None:  # No other call has this shape, so the median is taken over rows.
            center = _center_of_rows([*self._values, value], value)
        with np.errstate(over="ignore"):
            return np.asarray(np.abs(value - center))

    def _maxima_by_axis(self, arrays: Iterable[Array]) -> dict[int | None, Array]:
        """Return the maximum at each index of each static axis. The key None has that of all."""
        maxima: dict[int | None, Array] = {}
        for array in arrays:
            own = _maxima_along_axes(array)
            maxima = {k: np.maximum(maxima.get(k, 0), own[k]) for k in (*self._axes, None)}
        return maxima

    def _by_channel(self, array: Array, others: dict[int | None, Array]) -> Array:
        """Give each element the maximum of its channel, in `array` and in `others`.

        Any static axis may be the channel axis, so the one that gives the smallest result is used.
        """
        own = _maxima_along_axes(array)
        result = np.maximum(own[None], others.get(None, 0))
        for axis, size in self._axes.items():
            if array.ndim == self._values[0].ndim and array.shape[axis] == size:
                result = np.minimum(result, np.maximum(own[axis], others.get(axis, 0)))
        return np.asarray(result)


def unit_of_rounding(dtype: np.dtype[Any]) -> float:
    """Return the machine epsilon. float64 counts as float32, since TFLite computes in float32."""
    return float(np.finfo(np.float16 if dtype == np.float16 else np.float32).eps)


def real(values: Array) -> Array:
    """Convert to floats. A complex number becomes a pair, and NaN or infinity becomes 0."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    values = values.astype(np.result_type(values, np.float32), copy=False)
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, 0)


def discrete_output_varies(values: Sequence[Array]) -> bool:
    """Return whether an output of integers, booleans or strings varies enough to be informative."""
    levels = np.unique(np.concatenate([np.unique(each) for each in values]))
    variation = Variation([np.searchsorted(levels, each).astype(np.float32) for each in values])
    enough = min(_MIN_SIGNIFICANT_VALUES, max(1, len(values) // 2))
    return variation.count_significant_deviations(lambda _: np.zeros(()), enough) >= enough


def _maxima_along_axes(array: Array) -> dict[int | None, Array]:
    """Return the maximum at each index of each axis, shaped to broadcast. None has that of all.

    The outer axes are reduced first, which reads the array in order and shrinks it at once.
    """
    maxima: dict[int | None, Array] = {}
    for axis in range(array.ndim):
        maxima[axis] = array.max(tuple(range(axis + 1, array.ndim)), keepdims=True, initial=0)
        array = array if array.shape[axis] == 1 else array.max(axis, keepdims=True, initial=0)
    return maxima | {None: np.asarray(array.max(initial=0))}


def _static_axes(values: Sequence[Array]) -> dict[int, int]:
    if len({each.ndim for each in values}) > 1:
        return {}
    sizes = enumerate(zip(*(each.shape for each in values), strict=True))
    return {axis: each[0] for axis, each in sizes if len(set(each)) == 1 and each[0] > 1}


def _centers(values: Sequence[Array]) -> dict[tuple[int, ...], Array]:
    """Return the median of each element, for each shape that occurs in several calls."""
    by_shape = defaultdict(list)
    for each in values:
        by_shape[each.shape].append(each)
    return {shape: _median(group) for shape, group in by_shape.items() if len(group) > 1}


def _median(group: Sequence[Array]) -> Array:
    """Return the upper median of each element. It sorts a slice at a time, to save memory."""
    rows, step = [each.ravel() for each in group], max(1, _VALUES_SORTED_AT_ONCE // len(group))
    median = np.empty_like(rows[0])
    for start in range(0, len(median), step):
        part = slice(start, start + step)
        median[part] = np.sort([row[part] for row in rows], axis=0)[len(group) // 2]
    return median.reshape(group[0].shape)


def _center_of_rows(values: Sequence[Array], like: Array) -> Array:
    alike = [each for each in values[:-1] if each.size and each.shape[-1:] == like.shape[-1:]]
    rows = [each.reshape(-1, *like.shape[-1:]) for each in alike[:16]]
    if like.ndim > 1 and sum(map(len, rows)) > 2:
        return np.asarray(np.median(np.concatenate(rows), axis=0))
    return np.asarray(np.median(like) if like.size > 2 else 0)


def _range(values: Sequence[Array]) -> tuple[float, float]:
    filled = [each for each in values if each.size]
    return min(each.min() for each in filled), max(each.max() for each in filled)
