"""This module decides whether one output matches, over all the calls of its signature."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby

import numpy as np

from prelite.common.calls import Tensors
from prelite.verification import quantized
from prelite.verification.comparison import (
    Comparison,
    compare,
    differing_axes,
    errors,
    incomparable,
    is_inexact,
    magnitude,
    structural_mismatch,
    tolerance_limit,
)
from prelite.verification.next_tokens import measure_divergence
from prelite.verification.plan import is_informative
from prelite.verification.variation import Array, Variation, real

_MAX_OUTLIER_FRACTION = 0.02
"""The fraction of rounding-sensitive elements that may exceed their limit.

A few replays can miss an element's sensitivity by chance.
"""
_SOURCE_ERROR_FACTOR = 2
"""A file may be this many times as far from a float64 run as the source is.

Two roundings of the same quality differ by that much by chance.
"""
_TYPICAL_ERROR_FACTOR = 3
"""The source's error in a channel counts as at least this many times the output's median error."""
_LEAST_JUMP = 0.01
"""Rounding alone does not change a value by this fraction of the output's largest one."""
_UNLIMITED = np.array(np.inf)


@dataclass(frozen=True)
class Limits:
    """The settings that determine how large an error is allowed."""

    tolerance: float | None = None
    """The user's `--tolerance`, which replaces the default limits."""
    mode: str | None = None
    """The file's quantization mode, which is None for a float file."""
    precision: float = 0
    """The source's machine epsilon if it computes in 16 bits, and otherwise 0."""
    is_angle: bool = False
    """Whether the output is computed from an angle, so that π and -π are the same."""
    has_few_samples: bool = False
    """Whether the user gave too few samples for a reliable figure of a quantized file's noise."""
    vocabularies: Collection[int] = ()
    """The output holds a language model's next-token scores if its last axis has such a size."""


@dataclass(eq=False)
class Sample:
    """The source's value and the file's value of one output in one call."""

    number: int
    """The index of the call among all the calls that were made."""
    series: int
    """The index of the series that the call belongs to. Each series has its own limits."""
    is_extreme: bool
    expected: Array
    actual: Array | None
    is_random: bool = False
    rounding_allowance: Array = field(default_factory=lambda: np.zeros(()))
    """The additional error that each element may have, as the source is sensitive to rounding."""
    free_axes: set[int] = field(default_factory=set)
    """The axes whose size the source itself changes from run to run."""
    is_held_out: bool = False


class Judge:
    """Compares one output over many calls, and updates the result after each replay."""

    def __init__(self, output: str, samples: Sequence[Sample], limits: Limits) -> None:
        self.output = output
        self.samples = samples
        self._limits = limits
        self.summary = ""
        self.low_snr_channels = 0
        self.is_of_classes = False
        self.lost_calls: list[int] = []
        """The calls on which a quantized file gives another answer altogether."""
        self.outlying_calls: list[int] = []
        """The calls on which its error is far larger than on the others."""
        self._noisiest_calls: list[int] = []
        self.comparisons = self._compare()

    @property
    def fails(self) -> bool:
        return any(each.problem for each in self.comparisons)

    @property
    def scores_tokens(self) -> bool:
        """Whether the output is a distribution over a vocabulary, or its logits."""
        shapes = {each.expected.shape[-1:] for each in self.samples if each.expected.size}
        is_real = self.samples[0].expected.dtype.kind == "f"
        return is_real and any(
            shapes == {(size,)} for size in self._limits.vocabularies if size > 1
        )

    @property
    def mostly_mismatched(self) -> bool:
        """Whether most values exceed their limit, so that more replays would not explain them."""
        fractions = [
            np.mean(self._exceeds_limit(each)) for each in self._comparable() if each.expected.size
        ]
        return bool(fractions) and np.mean(fractions) > 0.5

    def is_informative(self) -> bool:
        """Return whether the output varies far beyond its limits, so that a fault would show."""
        usual = [each for each in self.samples if not each.is_random and not each.is_extreme]
        if not usual:
            return False
        if not is_inexact(usual[0].expected):
            stable = [
                each.expected for each in usual if np.isinf(each.rounding_allowance).mean() < 0.5
            ]
            return bool(stable) and is_informative(stable)
        return any(
            variation.is_informative(partial(self._default_limit_at, samples))
            for variation, samples in self._variations.values()
            if samples
        )

    def mark_random_calls(self, outcomes: Sequence[Tensors | None]) -> None:
        """Exclude the calls on which the source gave another result with new random seeds."""
        axes: set[int] = set()
        for sample in self.samples:
            if (replayed := outcomes[sample.number]) is not None:
                sample.is_random |= self._differs(sample, replayed[self.output])
                axes |= differing_axes(sample.expected, replayed[self.output])
        for sample in (each for each in self.samples if each.is_random):
            sample.free_axes |= axes
        vars(self).pop("_variations", None)
        self.comparisons = self._compare()

    def allow_for_rounding(self, factor: float, outcomes: Sequence[Tensors | None]) -> None:
        """Widen each element's limit by `factor` times its change in a perturbed replay."""
        for sample in self.samples:
            replayed = outcomes[sample.number]
            if replayed is None or (self._limits.tolerance and not sample.is_extreme):
                continue
            if replayed[self.output].shape != sample.expected.shape:
                sample.rounding_allowance = _UNLIMITED
                sample.free_axes |= differing_axes(sample.expected, replayed[self.output])
            else:
                explained = factor * self._errors_of(sample.expected, replayed[self.output])
                sample.rounding_allowance = np.maximum(sample.rounding_allowance, explained)
        self.comparisons = self._compare()

    def reordered_calls(self) -> set[int]:
        """Return the calls on which a perturbed replay made the output jump, as a tie does."""
        return {
            each.number
            for each in self.samples
            if each.rounding_allowance.max(initial=0) > _LEAST_JUMP * magnitude(each.expected)
        }

    def failing_calls(self) -> set[int]:
        pairs = zip(self.samples, self.comparisons, strict=True)
        return {sample.number for sample, comparison in pairs if comparison.problem}

    def worst_calls(self) -> list[int]:
        """Return the calls in the order of their errors, with the largest first."""
        if self._noisiest_calls:
            return self._noisiest_calls
        excesses = {each.number: self._compare_call(each).excess for each in self.samples}
        return sorted(excesses, key=lambda number: -excesses[number])

    def reject(self, problem: str) -> None:
        """Make the output fail, for a fault that does not show in any one call."""
        self.comparisons = [replace(each, problem=problem) for each in self.comparisons]

    def allow_for_source_error(self, outcomes: Sequence[Tensors | None]) -> None:
        """Accept the elements in which the file is as close to a float64 run as the source is."""
        for sample in self._comparable():
            exact = (outcomes[sample.number] or {}).get(self.output)
            if exact is None or exact.shape != sample.expected.shape or sample.actual is None:
                continue
            if self._limits.tolerance and not sample.is_extreme:
                continue
            limit = self._base_limit(sample)
            if is_inexact(exact) and exact.size:
                own = real(self._errors_of(exact, sample.expected))
                by_channel = self._variations[sample.series][0].channel_maxima(own)
                typical = _TYPICAL_ERROR_FACTOR * np.median(own)
                limit = limit + _SOURCE_ERROR_FACTOR * np.maximum(by_channel, typical)
            is_as_close = self._errors_of(exact, sample.actual) <= limit
            excused = np.where(is_as_close & self._exceeds_limit(sample), self._errors(sample), 0)
            sample.rounding_allowance = np.maximum(sample.rounding_allowance, excused)
        self.comparisons = self._compare()

    def leave_out(self, numbers: Collection[int]) -> None:
        """Exclude the values of these calls from the comparison."""
        for sample in (each for each in self.samples if each.number in numbers):
            sample.rounding_allowance = _UNLIMITED
            sample.free_axes |= self._axes_that_vary()
        self.comparisons = self._compare()

    def passing_tolerance(self) -> float | None:
        """Return the smallest `--tolerance` with which this output would pass, if there is one."""
        if any(map(self._structural_mismatch, self.samples)):
            return None
        samples = self._comparable()
        if samples and not is_inexact(samples[0].expected):
            fraction = self._differing_fraction(samples)
            return fraction if self._limits.mode or not fraction else None
        fractions = (
            float(self._errors(each).max(initial=0)) / max(1.0, magnitude(each.expected))
            for each in samples
        )
        needed = max(fractions, default=0.0)
        return needed if np.isfinite(needed) else None

    @cached_property
    def _variations(self) -> dict[int, tuple[Variation, list[Sample]]]:
        """For each series, with its usual samples. A quantized file's noise does not need them."""
        if not is_inexact(self.samples[0].expected):
            return {}
        found = {}
        for series, group in groupby(sorted(self.samples, key=_series), _series):
            samples = list(group)
            usual = [each for each in samples if not each.is_extreme and not each.is_random]
            variation = Variation([s.expected for s in usual or samples], self._limits.precision)
            found[series] = variation, usual
        return found

    def _base_limit(self, sample: Sample) -> Array:
        """These are computed each time, as they would take as much memory as the results."""
        if sample.series not in self._variations:
            return np.zeros(())
        return self._variations[sample.series][0].limits(sample.expected)

    def _default_limit_at(self, samples: Sequence[Sample], position: int) -> Array:
        return self._base_limit(samples[position]) + samples[position].rounding_allowance

    def _axes_that_vary(self) -> set[int]:
        first = self.samples[0].expected
        return {axis for each in self.samples for axis in differing_axes(first, each.expected)}

    def _structural_mismatch(self, sample: Sample) -> Comparison | None:
        return structural_mismatch(self.output, sample.expected, sample.actual, sample.free_axes)

    def _differs(self, sample: Sample, other: Array) -> bool:
        if other.shape != sample.expected.shape:
            return True
        return bool((self._errors_of(sample.expected, other) > self._base_limit(sample)).any())

    def _comparable(self) -> list[Sample]:
        samples = (each for each in self.samples if not each.is_random)
        return [
            each
            for each in samples
            if not structural_mismatch(self.output, each.expected, each.actual)
        ]

    def _errors(self, sample: Sample) -> Array:
        assert sample.actual is not None
        return self._errors_of(sample.expected, sample.actual)

    def _errors_of(self, expected: Array, other: Array) -> Array:
        return errors(expected, other, is_angle=self._limits.is_angle)

    def _limit(self, sample: Sample) -> Array:
        if not is_inexact(sample.expected):
            return sample.rounding_allowance
        tolerance = self._limits.tolerance
        base = (
            tolerance_limit(sample.expected, tolerance) if tolerance else self._base_limit(sample)
        )
        return (
            np.asarray(base + sample.rounding_allowance)
            if sample.rounding_allowance.any()
            else base
        )

    def _exceeds_limit(self, sample: Sample) -> Array:
        return np.asarray(self._errors(sample) > self._limit(sample))

    def _compare(self) -> list[Comparison]:
        """Compare each call. For a quantized file, all calls share one overall result."""
        samples = self._comparable()
        is_float = bool(samples) and is_inexact(samples[0].expected)
        if not (self._limits.mode and samples) or (is_float and self._limits.tolerance):
            return [self._compare_call(each) for each in self.samples]
        overall = self._noise(samples) if is_float else self._agreement(samples)
        return [
            replace(overall, values=each.expected.size, magnitude=magnitude(each.expected))
            if each in samples
            else self._compare_call(each)
            for each in self.samples
        ]

    def _compare_call(self, sample: Sample) -> Comparison:
        if mismatch := self._structural_mismatch(sample):
            return mismatch
        assert sample.actual is not None
        if sample.is_random or sample.actual.shape != sample.expected.shape:
            return Comparison(self.output, 0, 0.0, 0.0, 0.0, None)
        found, limit = self._errors(sample), self._limit(sample)
        if sample.rounding_allowance.ndim and (outliers := found > limit).any():
            sensitive = np.count_nonzero(sample.rounding_allowance > self._base_limit(sample))
            if outliers.sum() <= _MAX_OUTLIER_FRACTION * sensitive:
                limit = np.where(outliers, limit.max(), limit)
        return compare(self.output, sample.expected, found, limit)

    def _differing_fraction(self, samples: Sequence[Sample]) -> float:
        differing = sum(int(np.count_nonzero(self._errors(each))) for each in samples)
        return differing / max(1, sum(each.expected.size for each in samples))

    def _agreement(self, samples: Sequence[Sample]) -> Comparison:
        fraction = self._differing_fraction(samples)
        limit = self._limits.tolerance or quantized.MAX_DISAGREEMENT
        self.summary = f"agreement {np.floor(1000 * (1 - fraction)) / 10:g}%"
        problem = f"has {self.summary} (at least {1 - limit:.4%} is needed)".replace(".0000%", "%")
        return Comparison(
            self.output, 0, 0.0, fraction, limit, problem if fraction > limit else None
        )

    def _noise(self, samples: Sequence[Sample]) -> Comparison:
        if any(np.isinf(self._errors(each)).any() for each in samples):
            return incomparable(self.output, "differs in where it is NaN or infinite")
        expected = [each.expected for each in samples]
        actual = [each.actual for each in samples if each.actual is not None]
        has_tokens = self.scores_tokens and any(each.size for each in expected)
        measurement = (measure_divergence if has_tokens else quantized.measure_noise)(
            expected,
            actual,
            self._limits.mode or "",
            [each.is_held_out for each in samples],
            has_few_samples=self._limits.has_few_samples,
        )
        self.lost_calls = [samples[at].number for at in measurement.lost_calls]
        self.outlying_calls = [samples[at].number for at in measurement.outlying_calls]
        self._noisiest_calls = [samples[at].number for at in measurement.worst_calls]
        self.summary, self.low_snr_channels = measurement.summary, measurement.low_snr_channels
        self.is_of_classes = measurement.is_of_classes
        problem = None if measurement.passes else f"is too noisy: {measurement.summary}"
        figures = measurement.error, measurement.limit
        return Comparison(self.output, 0, 0.0, *figures, problem, measurement.divergence)


def _series(sample: Sample) -> int:
    return sample.series
