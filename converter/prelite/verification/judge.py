"""The verdict on one output over all the calls of its signature."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from prelite.common.calls import Tensors
from prelite.verification import quantized
from prelite.verification.comparison import (
    Comparison,
    by_tolerance,
    compare,
    errors,
    incomparable,
    is_inexact,
    magnitude,
    unlike,
)
from prelite.verification.plan import tells
from prelite.verification.variation import Array, Variation

_STRAYS = 0.02
"""Of the values that rounding shakes, the share that a few replays may happen to leave still."""
_NO_LIMIT = np.array(np.inf)


@dataclass(frozen=True)
class Limits:
    """What the user or the file's number format allows."""

    tolerance: float | None = None
    mode: str | None = None
    precision: float = 0


@dataclass(eq=False)
class Sample:
    """One output in one call."""

    number: int
    """The call's place among all that were made."""
    series: int
    is_extreme: bool
    expected: Array
    actual: Array | None
    is_random: bool = False
    movement: Array = field(default_factory=lambda: np.zeros(()))
    """The error that the source's own movement under rounding explains."""


class Judge:
    def __init__(self, output: str, samples: Sequence[Sample], limits: Limits) -> None:
        self.output = output
        self.samples = samples
        self._limits = limits
        self._own_limits: dict[Sample, Array] = {}
        self._variations: list[tuple[Variation, list[Sample]]] = []
        self.figure = ""
        self.drowned = 0
        self._measure()
        self.comparisons = self._compare()

    @property
    def fails(self) -> bool:
        return any(each.problem for each in self.comparisons)

    @property
    def is_hopeless(self) -> bool:
        """Whether so many values differ that no more replays could explain them."""
        counts = [np.mean(self._excess(each)) for each in self._comparable() if each.expected.size]
        return bool(counts) and np.mean(counts) > 0.5

    def tells(self) -> bool:
        """Whether the values that are held to a limit move by much more than that limit."""
        usual = [each for each in self.samples if not each.is_random and not each.is_extreme]
        if not usual:
            return False
        if not is_inexact(usual[0].expected):
            steady = [each.expected for each in usual if np.isinf(each.movement).mean() < 0.5]
            return bool(steady) and tells(steady)
        return any(
            variation.tells([self._own_limits[each] + each.movement for each in samples])
            for variation, samples in self._variations
        )

    def take_reseeded(self, outcomes: Sequence[Tensors | None]) -> None:
        for sample in self.samples:
            if (again := outcomes[sample.number]) is not None:
                sample.is_random |= self._differs(sample, again[self.output])
        self._measure()
        self.comparisons = self._compare()

    def take_nudged(self, factor: float, outcomes: Sequence[Tensors | None]) -> None:
        for sample in self.samples:
            again = outcomes[sample.number]
            if again is None or (self._limits.tolerance and not sample.is_extreme):
                continue
            if again[self.output].shape != sample.expected.shape:
                sample.movement = _NO_LIMIT
            else:
                moved = factor * errors(sample.expected, again[self.output])
                sample.movement = np.maximum(sample.movement, moved)
        self.comparisons = self._compare()

    def leave_out(self, numbers: Collection[int]) -> None:
        for sample in (each for each in self.samples if each.number in numbers):
            sample.movement = _NO_LIMIT
        self.comparisons = self._compare()

    def passing_tolerance(self) -> float | None:
        """The least `--tolerance` with which this output would pass, if there is one."""
        samples = [each for each in self.samples if not each.is_random]
        if any(unlike(self.output, each.expected, each.actual) for each in samples):
            return None
        if samples and not is_inexact(samples[0].expected):
            share = self._share_that_differs(samples)
            return share if self._limits.mode or not share else None
        shares = (
            float(self._errors(each).max(initial=0)) / max(1.0, magnitude(each.expected))
            for each in samples
        )
        needed = max(shares, default=0.0)
        return needed if np.isfinite(needed) else None

    def _measure(self) -> None:
        self._variations = []
        if not is_inexact(self.samples[0].expected):
            return
        for _, group in groupby(sorted(self.samples, key=_series), _series):
            samples = list(group)
            usual = [each for each in samples if not each.is_extreme and not each.is_random]
            variation = Variation([s.expected for s in usual or samples], self._limits.precision)
            self._variations += [(variation, usual)] if usual else []
            self._own_limits |= {each: variation.limits(each.expected) for each in samples}

    def _differs(self, sample: Sample, other: Array) -> bool:
        if other.shape != sample.expected.shape:
            return True
        return bool((errors(sample.expected, other) > self._own_limits.get(sample, 0)).any())

    def _comparable(self) -> list[Sample]:
        samples = (each for each in self.samples if not each.is_random)
        return [each for each in samples if not unlike(self.output, each.expected, each.actual)]

    def _errors(self, sample: Sample) -> Array:
        assert sample.actual is not None
        return errors(sample.expected, sample.actual)

    def _limit(self, sample: Sample) -> Array:
        if not is_inexact(sample.expected):
            return sample.movement
        tolerance = self._limits.tolerance
        own = by_tolerance(sample.expected, tolerance) if tolerance else self._own_limits[sample]
        return np.asarray(own + sample.movement)

    def _excess(self, sample: Sample) -> Array:
        return np.asarray(self._errors(sample) > self._limit(sample))

    def _compare(self) -> list[Comparison]:
        found = [self._compare_call(each) for each in self.samples]
        samples = self._comparable()
        if not self._limits.mode or not samples:
            return found
        if not is_inexact(samples[0].expected):
            summary = self._agreement(samples)
        elif self._limits.tolerance:
            return found
        else:
            summary = self._noise(samples)
        return [
            replace(summary, values=each.expected.size, magnitude=magnitude(each.expected))
            if each in samples
            else own
            for each, own in zip(self.samples, found, strict=True)
        ]

    def _compare_call(self, sample: Sample) -> Comparison:
        mismatch = unlike(self.output, sample.expected, sample.actual)
        may_differ_in_shape = sample.is_random or sample.movement is _NO_LIMIT
        if mismatch and not (may_differ_in_shape and "shape" in (mismatch.problem or "")):
            return mismatch
        if mismatch or sample.is_random:
            return Comparison(self.output, 0, 0.0, 0.0, 0.0, None)
        found, limit = self._errors(sample), self._limit(sample)
        if sample.movement.ndim and (strays := found > limit).any():
            shaken = np.count_nonzero(sample.movement > self._own_limits.get(sample, 0))
            if strays.sum() <= _STRAYS * shaken:
                limit = np.where(strays, limit.max(), limit)
        return compare(self.output, sample.expected, found, limit)

    def _share_that_differs(self, samples: Sequence[Sample]) -> float:
        differing = sum(int(np.count_nonzero(self._errors(each))) for each in samples)
        return differing / max(1, sum(each.expected.size for each in samples))

    def _agreement(self, samples: Sequence[Sample]) -> Comparison:
        share = self._share_that_differs(samples)
        limit = self._limits.tolerance or quantized.DISAGREEMENT
        self.figure = f"agreement {np.floor(1000 * (1 - share)) / 10:g}%"
        problem = f"has {self.figure} (at least {1 - limit:.4%} is needed)".replace(".0000%", "%")
        return Comparison(self.output, 0, 0.0, share, limit, problem if share > limit else None)

    def _noise(self, samples: Sequence[Sample]) -> Comparison:
        if any(np.isinf(self._errors(each)).any() for each in samples):
            return incomparable(self.output, "differs in where it is NaN or infinite")
        expected = [each.expected for each in samples]
        actual = [each.actual for each in samples if each.actual is not None]
        fit = quantized.fit(expected, actual, quantized.NOISE_LIMITS[self._limits.mode or ""])
        self.figure, self.drowned = fit.figure, fit.drowned
        problem = None if fit.holds else f"is too noisy: {fit.figure}"
        return Comparison(self.output, 0, 0.0, fit.error, fit.limit, problem)


def _series(sample: Sample) -> int:
    return sample.series
