"""Running the source again, to learn which differences it would show against itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from prelite.common.calls import Call, Outcome
from prelite.verification.reference import Source
from prelite.verification.variation import Array, unit_of_rounding

ROUNDING_FACTOR = 16
"""A file may be off by this many times what one unit in the last place moves the source."""

_RESEEDS = 8
_PERTURBATION_ULPS = 1, 4, 16
"""A tie that one unit does not turn may still turn under another order of summation."""


def reseeded(source: Source, calls: Sequence[Call]) -> Iterator[list[Outcome]]:
    if source.is_random():
        yield from (source.variant(seed).run(calls) for seed in range(1, _RESEEDS + 1))


def perturbed(source: Source, calls: Sequence[Call]) -> Iterator[list[tuple[float, list[Outcome]]]]:
    """Pairs of runs whose inputs and weights are moved in opposite ways by rounding errors.

    With each comes the factor from its movement to the error that it explains.
    """
    unit = max(source.properties.precision, unit_of_rounding(np.dtype(np.float32)))
    perturb = _perturb_including_zeros if source.properties.has_angles else _perturb
    for seed, ulps in enumerate(_PERTURBATION_ULPS, 1):
        factor, pair = max(2, ROUNDING_FACTOR / ulps), []
        for relative_change in ulps * unit, -ulps * unit:
            random = np.random.default_rng(seed)
            changed = [
                replace(
                    call,
                    inputs={k: perturb(v, relative_change, random) for k, v in call.inputs.items()},
                )
                for call in calls
            ]
            pair.append((factor, source.variant(seed, relative_change).run(changed)))
        yield pair


def _perturb_including_zeros(
    values: Array, relative_change: float, random: np.random.Generator
) -> Array:
    if values.dtype.kind != "f":
        return values
    noise = relative_change**2 * random.standard_normal(values.shape) * np.sign(relative_change)
    return np.where(values == 0, noise, _perturb(values, relative_change, random)).astype(
        values.dtype
    )


def _perturb(values: Array, relative_change: float, random: np.random.Generator) -> Array:
    """Whole numbers stay: they may be padding, counts or indices."""
    if values.dtype.kind not in "fc":
        return values
    if not values.any():  # Silence has no last place, and a model may divide 0 by 0 on it.
        return np.asarray(relative_change * random.standard_normal(values.shape), values.dtype)
    changed = values * (1 + relative_change * random.choice([-1, 1], values.shape))
    return np.where(values == np.round(values), values, changed).astype(values.dtype)
