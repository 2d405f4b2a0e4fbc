"""A replay runs the source again with small changes, to learn how much it differs from itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from prelite.common.calls import Call, Outcome
from prelite.verification.file_source import Reference
from prelite.verification.variation import Array, unit_of_rounding

ROUNDING_FACTOR = 16
"""A file may differ by this many times the source's response to a change of one ULP.

A ULP is one unit in the last place of a float.
"""

_RESEEDS = 8
_PERTURBATION_ULPS = 1, 4, 16
"""Larger changes are tried too, as reordering a sum can break a tie that 1 ULP does not."""


def reseeded(source: Reference, calls: Sequence[Call]) -> Iterator[list[Outcome]]:
    """Yield the source's results under several new seeds, if it has random ops."""
    if source.is_random():
        yield from (source.variant(seed).run(calls) for seed in range(1, _RESEEDS + 1))


def perturbed(
    source: Reference, calls: Sequence[Call]
) -> Iterator[list[tuple[float, list[Outcome]]]]:
    """Yield pairs of runs whose inputs and weights differ by a few ULPs in opposite directions.

    Each run comes with the factor that turns a change in its results into an allowed error.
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
    """Perturb the values, and give each zero a tiny value of random sign."""
    if values.dtype.kind != "f":
        return values
    noise = relative_change**2 * random.standard_normal(values.shape) * np.sign(relative_change)
    return np.where(values == 0, noise, _perturb(values, relative_change, random)).astype(
        values.dtype
    )


def _perturb(values: Array, relative_change: float, random: np.random.Generator) -> Array:
    """Scale each value up or down at random. Whole numbers may be indices, so they are kept."""
    if values.dtype.kind not in "fc":
        return values
    if not values.any():  # Scaling cannot change all zeros, on which a model may divide 0 by 0.
        return np.asarray(relative_change * random.standard_normal(values.shape), values.dtype)
    changed = values * (1 + relative_change * random.choice([-1, 1], values.shape))
    return np.where(values == np.round(values), values, changed).astype(values.dtype)
