"""This module arranges one output of a quantized file by channel, and sums it up for each call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prelite.verification.variation import Array, real

_MANY_ANCHORS = 256
"""In a detector's output, an axis longer than this is taken for anchors and not for channels."""
_FEWEST_ROWS = 4
"""Fewer rows show no variation within a channel, so then all values count as one channel."""
_MANY_CHANNELS = 12
"""With at least this many varying channels, the weakest quarter counts as stronger than it is."""
_SIGNAL_OF_A_CONSTANT = 0.05
"""A channel that never varies has this fraction of its value as its signal."""


class Channels:
    """Turns the results of one output into matrices with one column for each channel."""

    def __init__(self, expected: Sequence[Array]) -> None:
        values = list(map(real, expected))
        self.are_classes = are_probabilities(values)
        self._axis = -1 if self.are_classes else _channel_axis(values)
        if not self.are_classes and sum(len(self.rows(each)) for each in values) < _FEWEST_ROWS:
            self._axis = None

    def rows(self, result: Array) -> Array:
        values = real(result).astype(float)
        if self._axis is None:
            return values.reshape(-1, 1)
        moved = np.moveaxis(values, self._axis, -1)
        return moved.reshape(-1, max(1, moved.shape[-1]))


@dataclass(frozen=True)
class Moments:
    """The arrays have one row for each call, and all but `counts` a column for each channel."""

    origin: Array
    """One row of the source's results. Subtracting it leaves a constant channel exactly 0."""
    counts: Array
    """How many rows the call gave."""
    means: Array
    variances: Array
    squared_errors: Array

    @classmethod
    def of(
        cls, channels: Channels, expected: Sequence[Array], actual: Sequence[Array]
    ) -> "Moments":
        """Every result must hold at least one value."""
        origin, figures = channels.rows(expected[0])[0], []
        for want, got in zip(map(channels.rows, expected), map(channels.rows, actual), strict=True):
            shifted = want - origin
            figures.append(
                (len(want), shifted.mean(0), shifted.var(0), ((got - want) ** 2).mean(0))
            )
        return cls(origin, *map(np.array, zip(*figures, strict=True)))

    def of_calls(self, chosen: Array) -> "Moments":
        arrays = self.counts, self.means, self.variances, self.squared_errors
        return Moments(self.origin, *(each[chosen] for each in arrays))

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def noise(self) -> Array:
        """The root mean square of the file's error in each channel."""
        return np.asarray(np.sqrt(self._average(self.squared_errors)))

    @cached_property
    def signal(self) -> Array:
        """The standard deviation of each channel in the source."""
        if self.rows == 1:
            return np.asarray(np.abs(self.origin + self.means[0]))
        shifted = self.means - self.means[0]
        spread = self._average(self.variances + (shifted - self._average(shifted)) ** 2)
        return np.asarray(np.sqrt(spread))

    @cached_property
    def raised_signal(self) -> Array:
        """`signal`, but positive, and higher for the channels that may be lost without harm.

        After a ReLU, for one, some channels are nearly always zero.
        """
        varying = self.signal[self.signal > 0]
        quantile = 0.25 if len(varying) >= _MANY_CHANNELS else 0
        floor = np.quantile(varying, quantile, method="lower") if len(varying) else 0
        constants = _SIGNAL_OF_A_CONSTANT * np.abs(self.origin + self.means[0]) * (self.signal == 0)
        least = np.maximum(constants, max(floor, np.finfo(np.float32).tiny))
        return np.asarray(np.maximum(self.signal, least))

    def _average(self, by_call: Array) -> Array:
        return np.asarray(self.counts @ by_call / self.rows)


def rms(values: Array, axis: int | None = None) -> Array:
    return np.asarray(np.sqrt(np.square(values).mean(axis)))


def _channel_axis(values: Sequence[Array]) -> int | None:
    """Return the channel axis, or None if the calls have none in common.

    It is the last axis, except in a detector's output of shape [batch, channels, anchors].
    """
    shape = values[0].shape
    if len({(each.ndim, each.shape[-1:]) for each in values}) > 1 or not shape:
        return None
    is_static = len({each.shape[1:] for each in values}) == 1
    return 1 if is_static and len(shape) == 3 and 1 < shape[1] < _MANY_ANCHORS < shape[2] else -1


def are_probabilities(values: Sequence[Array]) -> bool:
    sizes = {each.shape[-1] if each.ndim else 0 for each in values}
    is_distribution = (each.size and each.min() >= 0 and _sums_to_one(each) for each in values)
    return len(sizes) == 1 and min(sizes) > 1 and all(is_distribution)


def _sums_to_one(values: Array) -> bool:
    return bool(np.abs(values.sum(-1) - 1).max() < 1e-2)
