"""Judging a quantized file, whose errors are noise: over all calls, and by its decisions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prelite.verification.variation import Array, real

NOISE_LIMITS = {"dynamic": 0.35, "float16": 0.1, "int8": 0.5, "int16x8": 0.35}
"""For each mode, a channel's error as a share of its movement, both as root mean squares."""
DISAGREEMENT = 0.1
"""The share of decisions that may differ."""

_NEAR_TIE = 0.75
"""A class with this share of the best one's probability is as good an answer."""
_MANY_CHANNELS = 12
_USELESS = math.sqrt(0.5)
_MANY_ANCHORS = 256


@dataclass(frozen=True)
class Fit:
    error: float
    limit: float
    figure: str
    """For a user to read."""
    holds: bool
    drowned: int = 0
    """How many channels are too quiet to rise above the noise, beside louder ones that do."""


def fit(expected: Sequence[Array], actual: Sequence[Array], share: float) -> Fit:
    want, got = ([real(each).astype(float) for each in side] for side in (expected, actual))
    if _are_probabilities(want):
        return _fit_classes(_rows(want, -1), _rows(got, -1), share)
    axis = _channel_axis(want)
    return _fit_channels(_rows(want, axis), _rows(got, axis), share)


def _channel_axis(values: Sequence[Array]) -> int | None:
    """The last, unless a detector has put its few channels before its many anchors."""
    shape = values[0].shape
    if len({(each.ndim, each.shape[-1:]) for each in values}) > 1 or not shape:
        return None
    is_static = len({each.shape[1:] for each in values}) == 1
    return 1 if is_static and len(shape) == 3 and 1 < shape[1] < _MANY_ANCHORS < shape[2] else -1


def _rows(values: Sequence[Array], axis: int | None) -> Array:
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


def _fit_classes(want: Array, got: Array, share: float) -> Fit:
    """Rare classes are 0 in integers, so the classes are judged together."""
    picks = got.argmax(-1)
    agreement = float((picks == want.argmax(-1)).mean())
    clear_flips = want[np.arange(len(want)), picks] < _NEAR_TIE * want.max(-1)
    error, movement = _rms(got - want), _rms(want - want.mean(0))
    # One step of an int8 probability is all that a sure answer on every call leaves to measure.
    limit = max(share * movement, 1 / 256 / math.sqrt(want.shape[-1]))
    allowed = math.ceil(DISAGREEMENT * len(want)) if len(want) >= 5 else 0
    holds = bool(clear_flips.sum() <= allowed) and error <= limit
    figure = f"top-1 agreement {math.floor(1000 * agreement) / 10:g}% over {len(want):,} rows"
    return Fit(error, limit, f"{figure}, {_decibels(movement, error)}", holds)


def _fit_channels(want: Array, got: Array, share: float) -> Fit:
    if not len(want):
        return Fit(0, 1, "no values", holds=True)
    if len(want) < 4:  # Too few calls to see a channel move, so the channels stand in for them.
        want, got = want.reshape(-1, 1), got.reshape(-1, 1)
    error = np.sqrt(((got - want) ** 2).mean(0))
    movement = want.std(0) if len(want) > 1 else np.abs(want[0])
    moving = movement[movement > 0]
    # Features after a ReLU have channels that are all but dead, and no worse for being lost.
    quantile = 0.25 if len(moving) >= _MANY_CHANNELS else 0
    usual = np.quantile(moving, quantile, method="lower") if len(moving) else 0
    still = 0.05 * np.abs(want).max(0) * (movement == 0)
    limits = share * np.maximum(np.maximum(movement, usual), still) + np.finfo(np.float32).tiny
    worst = int(np.argmax(error / limits))
    drowned = int(np.count_nonzero((movement > 0) & (error > _USELESS * movement)))
    figure = _decibels(float(limits[worst] / share), float(error[worst]))
    figure += f" in its worst channel, {worst}" if len(error) > 1 else ""
    holds = bool(error[worst] <= limits[worst])
    return Fit(float(error[worst]), float(limits[worst]), figure, holds, drowned)


def _rms(values: Array) -> float:
    return float(np.sqrt((values**2).mean()))


def _decibels(signal: float, noise: float) -> str:
    if not noise or not signal:
        return "no movement to measure the noise by" if noise else "no noise"
    return f"signal-to-noise ratio {math.floor(200 * math.log10(signal / noise)) / 10:g} dB"
