"""This module decides whether one output of a quantized file is accurate enough to be useful."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from prelite.verification.channels import Channels, Moments, rms
from prelite.verification.variation import Array

NOISE_LIMITS = {"dynamic": 0.35, "float16": 0.1, "int4": 0.5, "int8": 0.5, "int16x8": 0.35}
"""For each mode, the largest allowed ratio of a channel's RMS error to its standard deviation."""
MAX_DISAGREEMENT = 0.1
"""The fraction of top-1 classes, or of integer values, that may differ from the source's."""
ENOUGH_SAMPLES = 10
"""With fewer, no figure is reliable, and too few would be left after holding some out."""

_NEAR_TIE = 0.75
"""A class that has at least this fraction of the top probability also counts as correct."""
_LOW_SNR_RATIO = math.sqrt(0.5)
"""This ratio of noise to signal is a signal-to-noise ratio of 3 dB."""
_PROBABILITY_STEP = 1 / 256
"""The integer kernels for softmax and sigmoid give their results in these steps."""
_ORDINARY_FRACTION, _RARE_FACTOR = 0.9, 4
"""A figure stands out if it is 4 times one that 9 in 10 calls stay within.

In a normal distribution that is 6.6 standard deviations, which chance does not reach.
"""


@dataclass(frozen=True)
class NoiseMeasurement:
    """The quantization noise of one output, and whether it is acceptable."""

    error: float
    limit: float
    summary: str
    """The measurement as text for the user."""
    passes: bool
    low_snr_channels: int = 0
    """The number of varying channels whose signal-to-noise ratio is below 3 dB."""
    is_of_classes: bool = False
    """Whether the output was measured as class probabilities."""
    worst_calls: Sequence[int] = field(default=(), repr=False)
    """The positions of the calls, with the largest error first."""
    lost_calls: Sequence[int] = ()
    """The positions of the calls on which the file gives another answer altogether."""
    outlying_calls: Sequence[int] = ()
    """The positions of the calls whose error stands out, as it does where a range clips."""
    divergence: float | None = None
    """For a language model, the mean KL divergence that `summary` gives."""

    @property
    def excess(self) -> float:
        return max(self.error / self.limit, 1.01 * (not self.passes))


def measure_noise(
    expected: Sequence[Array],
    actual: Sequence[Array],
    mode: str,
    is_held_out: Sequence[bool],
    *,
    has_few_samples: bool = False,
) -> NoiseMeasurement:
    """Measure one output over all calls, over the ordinary and the rare ones, and those held out.

    The result is that of the worst of these, but a file that passes gets the held-out figure.
    """
    positions = [at for at, each in enumerate(expected) if each.size]
    if not positions:
        return NoiseMeasurement(0, 1, "no values", passes=True)
    channels = Channels(expected)
    want, got = ([side[at] for at in positions] for side in (expected, actual))
    output = _Output(channels, want, got, NOISE_LIMITS[mode])
    every, ordinary = np.ones(len(want), bool), ~output.is_rare
    found = [output.measure(every, every, allows_for_chance=has_few_samples)]
    if rare_count := int(output.is_rare.sum()):
        found += [output.measure_rare(), output.measure(ordinary, ordinary)]
        others = f"leaving out {rare_count} rare {'sample' if rare_count == 1 else 'samples'}"
        found[-1] = replace(found[-1], summary=f"{found[-1].summary}, {others}")
    low_snr_channels = found[-1].low_snr_channels
    if (held_out := ordinary & np.array(is_held_out)[positions]).any():
        own = output.measure(held_out, ordinary, allows_for_chance=True)
        found.append(replace(own, summary=f"{own.summary}, on {held_out.sum():,} held-out samples"))
    worst = max(found, key=lambda each: each.excess)
    return replace(
        worst,
        summary=found[-1].summary if worst.passes else worst.summary,
        low_snr_channels=low_snr_channels,
        is_of_classes=channels.are_classes,
        worst_calls=[positions[at] for at in np.argsort(-output.errors)],
        outlying_calls=[positions[at] for at in np.flatnonzero(stands_out(output.errors))],
        lost_calls=[positions[at] for at in np.flatnonzero(output.is_lost())],
    )


class _Output:
    """A call is rare if its result lies far from those of the others, as an alarm's does."""

    def __init__(
        self, channels: Channels, want: Sequence[Array], got: Sequence[Array], noise_limit: float
    ) -> None:
        self._noise_limit = noise_limit
        self._moments = moments = Moments.of(channels, want, got)
        self._picks = None
        if channels.are_classes:
            pairs = zip(map(channels.rows, want), map(channels.rows, got), strict=True)
            self._picks = np.array([_count_picks(*pair) for pair in pairs])
        low, high = min(each.real.min() for each in want), max(each.real.max() for each in want)
        self._is_probability = channels.are_classes or 0 <= low < 0.5 < high <= 1
        self._units = np.ones(1) if channels.are_classes else moments.raised_signal
        offsets = moments.means - np.median(moments.means, 0)
        self._distances = rms(np.sqrt(moments.variances + offsets**2) / self._units, 1)
        """How far each call's result is from the usual one."""
        self.errors = rms(np.sqrt(moments.squared_errors) / self._units, 1)
        self.is_rare = stands_out(self._distances)

    def measure(
        self, calls: Array, signal_calls: Array, *, allows_for_chance: bool = False
    ) -> NoiseMeasurement:
        """Hold the noise in some calls against the signal in others."""
        own, others = self._moments.of_calls(calls), self._moments.of_calls(signal_calls)
        # A ratio that is measured on n rows is uncertain by 1 / √n of itself.
        chance = 1 + 3 / math.sqrt(own.rows) if allows_for_chance else 1
        if self._picks is not None:
            return self._measure_classes(own, others, self._picks[calls].sum(0), chance)
        signal = np.where(others.signal > 0, others.raised_signal, self._moments.raised_signal)
        limits = self._noise_limit * signal * chance
        least = _PROBABILITY_STEP * (self._is_probability and not signal_calls.all())
        worst = int(np.argmax(own.noise / np.maximum(limits, least)))
        error, limit = float(own.noise[worst]), float(max(limits[worst], least))
        is_low = (others.signal > 0) & (
            own.noise > np.maximum(_LOW_SNR_RATIO * others.signal, least)
        )
        summary = _decibels(float(signal[worst]), error)
        summary += f" in its worst channel, {worst}" if len(signal) > 1 else ""
        return NoiseMeasurement(error, limit, summary, error <= limit, int(is_low.sum()))

    def _measure_classes(
        self, own: Moments, others: Moments, picks: Array, chance: float
    ) -> NoiseMeasurement:
        """Measure all classes together, because a rare class's probability is quantized to 0."""
        equal, wrong = picks
        error, signal = float(rms(own.noise)), float(rms(others.signal)) * (others.rows > 1)
        # If every call gives the same confident class, there is no signal, so one step is allowed.
        limit = max(self._noise_limit * signal * chance, _PROBABILITY_STEP / len(own.noise) ** 0.5)
        has_allowance = own.rows >= 5 or chance > 1
        allowed = math.ceil(MAX_DISAGREEMENT * own.rows * chance**2) * has_allowance
        agreement = math.floor(1000 * equal / own.rows) / 10
        summary = (
            f"top-1 agreement {agreement:g}% over {own.rows:,} rows, {_decibels(signal, error)}"
        )
        return NoiseMeasurement(error, limit, summary, bool(wrong <= allowed) and error <= limit)

    def measure_rare(self) -> NoiseMeasurement:
        """Rounding errs no more on a large result than on a small one, so half the limit holds."""
        error, signal = (float(rms(each[self.is_rare])) for each in (self.errors, self._distances))
        limit = max(self._noise_limit / 2 * signal, self._least_error)
        count, unit = int(self.is_rare.sum()), float(rms(self._units))
        rare = f"{count} rare {'sample' if count == 1 else 'samples'}"
        summary = f"{_decibels(signal, error)} on {rare}, whose results are far from the others'"
        return NoiseMeasurement(error * unit, limit * unit, summary, error <= limit)

    def is_lost(self) -> Array:
        """Whether a call's error stands out, and is as large as the differences between calls."""
        rare = rms(self._distances[self.is_rare]) if self.is_rare.any() else 0
        limits = self._noise_limit * np.maximum(self._distances, rare)
        least = max(_ordinary(self._distances), self._least_error)
        return np.asarray(stands_out(self.errors) & (self.errors > np.maximum(limits, least)))

    @property
    def _least_error(self) -> float:
        return float(_PROBABILITY_STEP * self._is_probability * rms(1 / self._units))


def _ordinary(figures: Array) -> float:
    return float(np.quantile(figures, _ORDINARY_FRACTION, method="lower"))


def stands_out(figures: Array) -> Array:
    return np.asarray(
        (figures > _RARE_FACTOR * _ordinary(figures)) & (len(figures) >= ENOUGH_SAMPLES)
    )


def _count_picks(want: Array, got: Array) -> tuple[int, int]:
    """In how many rows the file picks the source's class, and in how many a clearly worse one."""
    picks = got.argmax(-1)
    is_wrong = want[np.arange(len(want)), picks] < _NEAR_TIE * want.max(-1)
    return int((picks == want.argmax(-1)).sum()), int(is_wrong.sum())


def _decibels(signal: float, noise: float) -> str:
    if not noise or not signal:
        return "no signal to compare the noise with" if noise else "no noise"
    return f"signal-to-noise ratio {math.floor(200 * math.log10(signal / noise)) / 10:g} dB"
