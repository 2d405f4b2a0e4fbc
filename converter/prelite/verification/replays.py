"""A replay runs the source again with small changes, to learn how much it differs from itself."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from prelite.common.calls import Call, Outcome, Tensors
from prelite.verification.comparison import is_inexact, magnitude
from prelite.verification.dataflow import Dataflow, Port
from prelite.verification.file_source import Reference
from prelite.verification.variation import Array, unit_of_rounding
from prelite_passes.errors import PreliteError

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
    magnitudes = _magnitudes(calls)
    for seed, ulps in enumerate(_PERTURBATION_ULPS, 1):
        factor, pair = max(2, ROUNDING_FACTOR / ulps), []
        for relative_change in ulps * unit, -ulps * unit:
            random = np.random.default_rng(seed)
            nudge = _Perturbation(source.properties.dataflow, magnitudes, relative_change, random)
            changed = [replace(call, inputs=nudge.inputs_of(call)) for call in calls]
            pair.append((factor, source.variant(seed, relative_change).run(changed)))
        yield pair


def in_float64(source: Reference, calls: Sequence[Call]) -> list[Outcome] | None:
    """Return the source's results with less rounding, or None if it cannot run so."""
    with suppress(PreliteError):  # The difference that is being looked into then stands.
        if exact := source.in_float64():
            return exact.run(calls)
    return None


def _magnitudes(calls: Sequence[Call]) -> dict[Port, float]:
    """Return for each input the median over the calls of its largest value, and at least 1."""
    found = defaultdict(list)
    for call in calls:
        for name, values in call.inputs.items():
            found[call.signature, name].append(magnitude(values))
    return {port: max(1.0, float(np.median(each))) for port, each in found.items()}


@dataclass(frozen=True)
class _Perturbation:
    """Changes inputs as rounding might. It never changes the result of an equality test."""

    dataflow: Dataflow
    magnitudes: Mapping[Port, float]
    relative_change: float
    random: np.random.Generator

    def inputs_of(self, call: Call) -> Tensors:
        floats = {name: each for name, each in call.inputs.items() if is_inexact(each)}
        tested = [n for n in floats if (call.signature, n) in self.dataflow.tested_for_equality]
        repeated = _repeated_values([floats[name] for name in tested])
        changed = dict(call.inputs)
        for name, values in floats.items():
            moved = self._moved(values, (call.signature, name))
            if name in tested:
                moved = np.where((values == 0) | np.isin(values, repeated), values, moved)
            changed[name] = moved.astype(values.dtype)
        return changed

    def _moved(self, values: Array, port: Port) -> Array:
        change, normal = self.relative_change, self.random.standard_normal
        # Scaling cannot change zeros. A model may divide 0 by 0 on a blank input, and scores tie
        # wherever a picture is blank.
        if not values.any() or (self.dataflow.rankings and port in self.dataflow.continuous):
            return np.asarray(values + change * self.magnitudes[port] * normal(values.shape))
        stays = np.isin(values, list(self.dataflow.compared_values))
        if port not in self.dataflow.continuous:  # Its whole numbers may be indices.
            stays |= values == np.round(values)
        signs = self.random.choice([-1, 1], values.shape)
        moved = np.where(stays, values, values * (1 + change * signs))
        if self.dataflow.angles and values.dtype.kind == "f":  # The sign of a zero turns an angle.
            return np.where(values == 0, change * abs(change) * normal(values.shape), moved)
        return moved


def _repeated_values(arrays: Sequence[Array]) -> Array:
    if not arrays:
        return np.zeros(0)
    values, counts = np.unique(np.concatenate([a.ravel() for a in arrays]), return_counts=True)
    return np.asarray(values[counts > 1])
