"""How much an output moves from call to call, which is what its errors are measured by."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_FRACTION_OF_VARIATION = 1e-3
_MAX_RELATIVE_LIMIT = 1e-4
"""Of the largest value, or of 1 if that is more."""
_ROUNDING_ULPS = 8
_KERNEL_APPROXIMATION = 1e-5
"""What a kernel's own `exp` or `tanh` may be off by, in values up to 1."""
_NOISE_FLOOR = 1e-6
"""Of the output's movement up to 1. A channel that is dead but for rounding may show this much."""
_SIGNIFICANCE_FACTOR = 10
"""A movement is seen if it is this many times its limit."""
_MIN_SIGNIFICANT_VALUES = 4
"""An output that only jumps between levels has to do so this often."""


class Variation:
    """Of one output over a series of calls."""

    def __init__(self, values: Sequence[Array], precision: float = 0) -> None:
        """`precision` is the source's unit of rounding, if that is coarser than the output's."""
        dtype = values[0].dtype
        self._unit = max(precision, unit_of_rounding(dtype))
        self._values = [real(each) for each in values]
        self._centers = _centers(self._values)
        self.deviations = [self._deviation(each) for each in self._values]
        self._axes = _static_axes(self._values)
        self._variation = self._maxima_by_axis(self.deviations)

    def limits(self, value: Array) -> Array:
        """The error that each element of this result may have."""
        value = real(value)
        size = np.abs(value)
        variation = self._by_channel(self._deviation(value), self._variation)
        magnitude = self._by_channel(size, {})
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

    def count_significant_deviations(self, limits: Sequence[Array]) -> int:
        """How many values stand off from their center by far more than their limit."""
        pairs = zip(self.deviations, limits, strict=True)
        return sum(
            int(np.count_nonzero(each > _SIGNIFICANCE_FACTOR * limit)) for each, limit in pairs
        )

    def is_informative(self, limits: Sequence[Array] | None = None) -> bool:
        """Whether other weights would show: it is not constant, empty or saturated."""
        limits = limits or [self.limits(each) for each in self._values]
        count = self.count_significant_deviations(limits)
        if count >= _MIN_SIGNIFICANT_VALUES:
            return True
        # Fewer will do if they are not just jumps to the other end of the range.
        low, high = _range(self._values) if count else (0, 0)
        return count > 0 and any(
            (np.minimum(each - low, high - each) > _SIGNIFICANCE_FACTOR * limit).any()
            for each, limit in zip(self._values, limits, strict=True)
        )

    def _deviation(self, value: Array) -> Array:
        center = self._centers.get(value.shape)
        if center is None:  # No other call has this shape, so the rows stand in for calls.
            center = _center_of_rows([*self._values, value], value)
        with np.errstate(over="ignore"):
            return np.asarray(np.abs(value - center))

    def _maxima_by_axis(self, arrays: Sequence[Array]) -> dict[int | None, Array]:
        """The largest value at each index of each static axis; under None, of all."""
        maxima: dict[int | None, Array] = {
            axis: reduce(np.maximum, (_along(each, axis, np.max) for each in arrays))
            for axis in self._axes
        }
        return maxima | {None: np.array(max(each.max(initial=0) for each in arrays))}

    def _by_channel(self, array: Array, others: dict[int | None, Array]) -> Array:
        """Any axis may be that of the channels, so each element gets its smallest."""
        result = np.maximum(array.max(initial=0), others.get(None, 0))
        for axis, size in self._axes.items():
            if array.ndim == self._values[0].ndim and array.shape[axis] == size:
                own = _along(array, axis, np.max)
                result = np.minimum(result, np.maximum(own, others.get(axis, 0)))
        return np.asarray(result)


def unit_of_rounding(dtype: np.dtype[Any]) -> float:
    """float64 counts as float32, in which TFLite computes."""
    return float(np.finfo(np.float16 if dtype == np.float16 else np.float32).eps)


def real(values: Array) -> Array:
    """As finite real numbers. A complex number becomes a pair, and what is not finite 0."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    values = values.astype(np.result_type(values, np.float32), copy=False)
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, 0)


def discrete_output_varies(values: Sequence[Array]) -> bool:
    """Whether an output of integers, flags or strings varies enough to tell."""
    codes = np.unique(np.concatenate([each.ravel() for each in values]), return_inverse=True)[1]
    ends = np.cumsum([each.size for each in values])[:-1]
    parts = zip(np.split(codes.astype(np.float32), ends), values, strict=True)
    variation = Variation([part.reshape(each.shape) for part, each in parts])
    changes = variation.count_significant_deviations([np.zeros(())] * len(values))
    return changes >= min(_MIN_SIGNIFICANT_VALUES, max(1, len(values) // 2))


def _along(array: Array, axis: int, reduction: Callable[..., Any]) -> Array:
    others = tuple(each for each in range(array.ndim) if each != axis)
    return np.asarray(reduction(array, others, keepdims=True, initial=0))


def _static_axes(values: Sequence[Array]) -> dict[int, int]:
    if len({each.ndim for each in values}) > 1:
        return {}
    sizes = enumerate(zip(*(each.shape for each in values), strict=True))
    return {axis: each[0] for axis, each in sizes if len(set(each)) == 1 and each[0] > 1}


def _centers(values: Sequence[Array]) -> dict[tuple[int, ...], Array]:
    """For each shape that several calls have, the middle value of each element."""
    by_shape = defaultdict(list)
    for each in values:
        by_shape[each.shape].append(each)
    return {
        shape: np.sort(group, axis=0)[len(group) // 2]
        for shape, group in by_shape.items()
        if len(group) > 1
    }


def _center_of_rows(values: Sequence[Array], like: Array) -> Array:
    alike = [each for each in values[:-1] if each.size and each.shape[-1:] == like.shape[-1:]]
    rows = [each.reshape(-1, *like.shape[-1:]) for each in alike[:16]]
    if like.ndim > 1 and sum(map(len, rows)) > 2:
        return np.asarray(np.median(np.concatenate(rows), axis=0))
    return np.asarray(np.median(like) if like.size > 2 else 0)


def _range(values: Sequence[Array]) -> tuple[float, float]:
    filled = [each for each in values if each.size]
    return min(each.min() for each in filled), max(each.max() for each in filled)
