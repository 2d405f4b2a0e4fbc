"""This module measures a quantized file's noise, and how often it picks another class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from prelite.verification.variation import Array, real

NOISE_LIMITS = {"dynamic": 0.35, "float16": 0.1, "int4": 0.5, "int8": 0.5, "int16x8": 0.35}
"""For each mode, the largest allowed ratio of a channel's RMS error to its standard deviation."""
MAX_DISAGREEMENT = 0.1
"""The fraction of top-1 classes, or of integer values, that may differ from the source's."""

_NEAR_TIE = 0.75
"""A class that has at least this fraction of the top probability also counts as correct."""
_MANY_CHANNELS = 12
"""With at least this many varying channels, the weakest quarter gets a wider limit."""
_LOW_SNR_RATIO = math.sqrt(0.5)
"""This ratio of noise to signal is a signal-to-noise ratio of 3 dB."""
_MANY_ANCHORS = 256
"""In a detector's output, an axis longer than this is taken for anchors and not for channels."""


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


def measure_noise(
    expected: Sequence[Array], actual: Sequence[Array], noise_limit: float
) -> NoiseMeasurement:
    """Measure one output over all calls, either as class probabilities or channel by channel."""
    want, got = ([real(each).astype(float) for each in side] for side in (expected, actual))
    if _are_probabilities(want):
        measurement = _measure_classes(_rows(want, -1), _rows(got, -1), noise_limit)
        return replace(measurement, is_of_classes=True)
    axis = _channel_axis(want)
    return _measure_channels(_rows(want, axis), _rows(got, axis), noise_limit)


def _channel_axis(values: Sequence[Array]) -> int | None:
    """Return the channel axis, or None if the calls have none in common.

    It is the last axis, except in a detector's output of shape [batch, channels, anchors].
    """
    shape = values[0].shape
    if len({(each.ndim, each.shape[-1:]) for each in values}) > 1 or not shape:
        return None
    is_static = len({each.shape[1:] for each in values}) == 1
    return 1 if is_static and len(shape) == 3 and 1 < shape[1] < _MANY_ANCHORS < shape[2] else -1


def _rows(values: Sequence[Array], axis: int | None) -> Array:
    """Stack the values of all calls into a matrix with one column for each channel."""
    if axis is None:
        return np.concatenate([each.ravel() for each in values])[:, None]
    moved = (np.moveaxis(each, axis, -1) for each in values)
    return np.concatenate([each.reshape(-1, max(1, each.shape[-1])) for each in moved])


def _are_probabilities(values: Sequence[Array]) -> bool:
    sizes = {each.shape[-1] if each.ndim else 0 for each in values}
    is_distribution = (each.size and each.min() >= 0 and _sums_to_one(each) for each in values)
    return len(sizes) == 1 and min(sizes) > 1 and all(is_distribution)


def _sums_to_one(values: Array) -> bool:
    return bool(np.abs(values.sum(-1) - 1).max() < 1e-2)


def _measure_classes(want: Array, got: Array, noise_limit: float) -> NoiseMeasurement:
    """Measure all classes together, because a rare class's probability is quantized to 0."""
    picks = got.argmax(-1)
    agreement = float((picks == want.argmax(-1)).mean())
    wrong_picks = want[np.arange(len(want)), picks] < _NEAR_TIE * want.max(-1)
    error, signal = _rms(got - want), _rms(want - want.mean(0))
    # If every call gives the same confident class, there is no signal, so one int8 step is allowed.
    limit = max(noise_limit * signal, 1 / 256 / math.sqrt(want.shape[-1]))
    allowed = math.ceil(MAX_DISAGREEMENT * len(want)) if len(want) >= 5 else 0
    passes = bool(wrong_picks.sum() <= allowed) and error <= limit
    summary = f"top-1 agreement {math.floor(1000 * agreement) / 10:g}% over {len(want):,} rows"
    return NoiseMeasurement(error, limit, f"{summary}, {_decibels(signal, error)}", passes)


def _measure_channels(want: Array, got: Array, noise_limit: float) -> NoiseMeasurement:
    if not len(want):
        return NoiseMeasurement(0, 1, "no values", passes=True)
    if len(want) < 4:  # Too few rows show no variation within a channel, so channels are pooled.
        want, got = want.reshape(-1, 1), got.reshape(-1, 1)
    error = np.sqrt(((got - want) ** 2).mean(0))
    signal = want.std(0) if len(want) > 1 else np.abs(want[0])
    varying = signal[signal > 0]
    # After a ReLU some channels are nearly always zero, and losing those does no harm.
    quantile = 0.25 if len(varying) >= _MANY_CHANNELS else 0
    floor = np.quantile(varying, quantile, method="lower") if len(varying) else 0
    constant_floor = 0.05 * np.abs(want).max(0) * (signal == 0)
    limits = (
        noise_limit * np.maximum(np.maximum(signal, floor), constant_floor)
        + np.finfo(np.float32).tiny
    )
    worst = int(np.argmax(error / limits))
    low_snr_channels = int(np.count_nonzero((signal > 0) & (error > _LOW_SNR_RATIO * signal)))
    summary = _decibels(float(limits[worst] / noise_limit), float(error[worst]))
    summary += f" in its worst channel, {worst}" if len(error) > 1 else ""
    passes = bool(error[worst] <= limits[worst])
    return NoiseMeasurement(
        float(error[worst]), float(limits[worst]), summary, passes, low_snr_channels
    )


def _rms(values: Array) -> float:
    return float(np.sqrt((values**2).mean()))


def _decibels(signal: float, noise: float) -> str:
    if not noise or not signal:
        return "no signal to compare the noise with" if noise else "no noise"
    return f"signal-to-noise ratio {math.floor(200 * math.log10(signal / noise)) / 10:g} dB"
