"""Running the source again, to learn which differences it would show against itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from prelite.common.calls import Call, Outcome
from prelite.verification.reference import Source
from prelite.verification.variation import Array, unit_of_rounding

ALLOWANCE = 16
"""A file may be off by this many times what one unit in the last place moves the source."""

_RESEEDS = 8
_UNITS = 1, 4, 16
"""A tie that one unit does not turn may still turn under another order of summation."""


def reseeded(source: Source, calls: Sequence[Call]) -> Iterator[list[Outcome]]:
    if source.is_random():
        yield from (source.varied(seed).run(calls) for seed in range(1, _RESEEDS + 1))


def nudged(source: Source, calls: Sequence[Call]) -> Iterator[list[tuple[float, list[Outcome]]]]:
    """Pairs of runs whose inputs and weights are moved in opposite ways by rounding errors.

    With each comes the factor from its movement to the error that it explains.
    """
    unit = max(source.outline.precision, unit_of_rounding(np.dtype(np.float32)))
    move = _moved_off_zero if source.outline.has_angles else _moved
    for seed, units in enumerate(_UNITS, 1):
        factor, pair = max(2, ALLOWANCE / units), []
        for share in units * unit, -units * unit:
            random = np.random.default_rng(seed)
            moved = [
                replace(call, inputs={k: move(v, share, random) for k, v in call.inputs.items()})
                for call in calls
            ]
            pair.append((factor, source.varied(seed, share).run(moved)))
        yield pair


def _moved_off_zero(values: Array, share: float, random: np.random.Generator) -> Array:
    if values.dtype.kind != "f":
        return values
    noise = share**2 * random.standard_normal(values.shape) * np.sign(share)
    return np.where(values == 0, noise, _moved(values, share, random)).astype(values.dtype)


def _moved(values: Array, share: float, random: np.random.Generator) -> Array:
    """Whole numbers stay: they may be padding, counts or indices."""
    if values.dtype.kind not in "fc":
        return values
    if not values.any():  # Silence has no last place, and a model may divide 0 by 0 on it.
        return np.asarray(share * random.standard_normal(values.shape), values.dtype)
    moved = values * (1 + share * random.choice([-1, 1], values.shape))
    return np.where(values == np.round(values), values, moved).astype(values.dtype)
