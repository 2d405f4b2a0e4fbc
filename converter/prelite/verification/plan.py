"""This module chooses calls on which a wrong file would give different results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from prelite.common.calls import Call, Outcome, Refusal, Tensors
from prelite.common.lazy import spread
from prelite.verification import inputs
from prelite.verification.comparison import is_inexact
from prelite.verification.file_source import Reference
from prelite.verification.specs import InputSpec
from prelite.verification.variation import Array, Variation, discrete_output_varies

_SAMPLES_TO_RESIZE = 16
_SIZES_TO_TRY = 3
"""Large sizes are slow, so the search stops after this many sizes that gave results."""
_MANY_VALUES = 1 << 19
"""Once the source has given results, sizes with more input values than this are skipped."""


@dataclass(frozen=True, eq=False)
class Series:
    """Calls of one signature whose inputs have one distribution, and whose results share limits."""

    signature: str
    calls: Sequence[Call]
    extremes: Sequence[Call] = ()
    """Calls with unusual values or sizes, which the source may reject.

    They run last, because they may corrupt the state.
    """

    def with_aliases(self, aliases: Sequence[str]) -> "Series":
        """Add one call for each alias. That is enough, since an alias shares this subgraph."""
        repeats = [replace(self.calls[0], signature=alias) for alias in aliases]
        return replace(self, extremes=[*self.extremes, *repeats])


@dataclass(frozen=True)
class Planner:
    """Chooses the generated calls for one signature."""

    source: Reference
    signature: str
    specs: Mapping[str, InputSpec]
    count: int = inputs.CALLS
    with_extremes: bool = True
    notes: list[str] = field(default_factory=list)

    def usual(self) -> Series:
        """Return the default series, without running the source."""
        sizes = inputs.candidate_sizes(self.specs)[0]
        return Series(self.signature, self._calls(sizes, inputs.USUAL), self._extremes(sizes))

    def of_samples(self, calls: Sequence[Call]) -> Series:
        """Return the series of real samples, and add calls that have them in other sizes."""
        samples = [dict(call.inputs.items()) for call in spread(calls, _SAMPLES_TO_RESIZE)]
        resized = inputs.resized_samples(self.specs, samples, may_shorten=self.with_extremes)
        return Series(self.signature, calls, [Call(self.signature, each) for each in resized])

    def uninformative_outputs(self, outcomes: Sequence[Outcome]) -> set[str]:
        """Return the outputs that depend on the inputs but vary too little in these calls."""
        answers = [each for each in outcomes if not isinstance(each, Refusal)]
        properties = self.source.properties
        return {
            name
            for name in (answers[0] if answers else ())
            if (self.signature, name) not in properties.input_independent | properties.stubs.keys()
            and not is_informative([each[name] for each in answers], properties.precision)
        }

    def is_sufficient(self, outcomes: Sequence[Outcome]) -> bool:
        """Return whether all results are finite and every output is informative."""
        return all(map(is_finite_result, outcomes)) and not self.uninformative_outputs(outcomes)

    def search(self) -> list[Series]:
        """Try other sizes and distributions on the source, and return the useful series.

        The first is the one with the best results. Each further one makes another output vary or
        reaches another branch.
        """
        sizes, best = self._accepted_sizes()
        kept = [self._accepted(best)]
        if 2 * len(kept[0]) < len(best) and any(spec.bounds for spec in self.specs.values()):
            # Ranges can depend on each other, as those of a slice's start and of its size do.
            plain = {name: replace(spec, bounds=()) for name, spec in self.specs.items()}
            return replace(self, specs=plain).search()
        if not kept[0]:
            refusal = next(outcome for _, outcome in best if isinstance(outcome, Refusal))
            self.notes.append(
                f"{self.signature}: not verified, as the source model rejects every generated "
                f"input ({refusal.reason}); {refusal.remedy or 'give real samples with --inputs'}"
            )
            return []
        if rejected := len(best) - len(kept[0]):
            self.notes.append(
                f"{self.signature}: left out {rejected} calls that the source model rejects"
            )
        self._add_other_distributions(sizes, kept)
        extremes = self._extremes(sizes)
        outcomes = self.source.run(extremes, fresh=False)
        extremes = [
            call for call, out in zip(extremes, outcomes, strict=True) if is_free_of_nan(out)
        ]
        calls = ([call for call, _ in trial] for trial in kept)
        return [Series(self.signature, each, () if n else extremes) for n, each in enumerate(calls)]

    def _accepted_sizes(self) -> tuple[inputs.Sizes, "_Trial"]:
        trials: list[tuple[inputs.Sizes, _Trial]] = []
        attempts_left = _SIZES_TO_TRY
        for sizes in inputs.candidate_sizes(self.specs):
            if attempts_left < _SIZES_TO_TRY and inputs.count_values(sizes) > _MANY_VALUES:
                continue
            for distribution in inputs.USUAL, inputs.OTHER_DISTRIBUTIONS[0]:
                trials.append((sizes, trial := self._try(sizes, distribution)))
                if all(is_finite_result(outcome) for _, outcome in trial):
                    break
            trials = [max(trials, key=lambda each: self._score(each[1]))]
            # Other sizes can help with a refusal, an empty output or a constant one.
            outcomes = [outcome for _, outcome in trials[0][1]]
            attempts_left -= any(map(_has_values, outcomes))
            if not attempts_left or (
                all(map(_has_values, outcomes)) and not self.uninformative_outputs(outcomes)
            ):
                break
        return trials[0]

    def _add_other_distributions(self, sizes: inputs.Sizes, kept: "list[_Trial]") -> None:
        """Extend `kept` with useful trials, and replace its first if that has NaN or infinity."""
        uninformative = self.uninformative_outputs([outcome for _, outcome in kept[0]])
        unreached = self.source.unreached()
        for distribution in inputs.OTHER_DISTRIBUTIONS:
            has_bad_values = not all(is_finite_result(outcome) for _, outcome in kept[0])
            if not (uninformative or unreached or has_bad_values):
                return
            if distribution.gain <= 1 and not (
                unreached or has_bad_values or self._smaller_values_may_help(kept, uninformative)
            ):
                continue
            count = self.count * (1 if self.source.properties.is_slow or has_bad_values else 3)
            trial = self._accepted(replace(self, count=count)._try(sizes, distribution))
            outcomes = [outcome for _, outcome in trial]
            if (
                has_bad_values
                and len(trial) >= len(kept[0])
                and all(map(is_finite_result, outcomes))
            ):
                kept[0], uninformative = trial, self.uninformative_outputs(outcomes)
                continue
            if not trial or not all(map(is_free_of_nan, outcomes)):
                continue
            before = uninformative, unreached
            pooled = [outcome for each in (*kept, trial) for _, outcome in each]
            uninformative = (
                uninformative
                & self.uninformative_outputs(outcomes)
                & self.uninformative_outputs(pooled)
            )
            unreached = self.source.unreached()
            if (uninformative, unreached) != before or _has_new_discrete_value(
                uninformative, pooled, len(trial)
            ):
                kept.append(trial)

    def _smaller_values_may_help(self, kept: "list[_Trial]", uninformative: set[str]) -> bool:
        """Return False if the outputs are uniform probabilities, which means too weak a signal.

        Otherwise they may be saturated, and smaller inputs may make them vary.
        """
        answers = [each for _, each in kept[0] if not isinstance(each, Refusal)]
        return not all(_is_uniform(each[name]) for each in answers for name in uninformative)

    def _calls(self, sizes: inputs.Sizes, distribution: inputs.Distribution) -> list[Call]:
        series = inputs.covering_series(self.specs, sizes, distribution, self.count)
        return list(map(self._call, series))

    def _extremes(self, sizes: inputs.Sizes) -> list[Call]:
        extremes = inputs.extremes(self.specs, sizes) if self.with_extremes else []
        return list(map(self._call, extremes))

    def _call(self, tensors: Tensors) -> Call:
        own = {k: s.pixels.rounded(tensors[k]) for k, s in self.specs.items() if s.pixels}
        return Call(self.signature, tensors | own)

    def _try(self, sizes: inputs.Sizes, distribution: inputs.Distribution) -> "_Trial":
        calls = self._calls(sizes, distribution)
        return list(zip(calls, self.source.run(calls, fresh=False), strict=True))

    def _accepted(self, trial: "_Trial") -> "_Trial":
        return [pair for pair in trial if not isinstance(pair[1], Refusal)]

    def _score(self, trial: "_Trial") -> tuple[int, ...]:
        """Rank a trial by its accepted, non-empty and finite calls, then by informative outputs."""
        outcomes = [outcome for _, outcome in trial]
        answered = len(self._accepted(trial)), sum(map(_has_values, outcomes))
        return (
            *answered,
            sum(map(is_finite_result, outcomes)),
            -len(self.uninformative_outputs(outcomes)),
        )


_Trial = list[tuple[Call, Outcome]]


def calls_in_order(plan: Sequence[Series]) -> Iterator[tuple[Series, Call, bool]]:
    """Yield each call in running order, with its series and whether it is an extreme call."""
    yield from ((series, call, False) for series in plan for call in series.calls)
    yield from ((series, call, True) for series in plan for call in series.extremes)


def is_informative(values: Sequence[Array], precision: float = 0) -> bool:
    """Return whether an output varies enough over these calls for a wrong file to show."""
    return (
        Variation(values, precision).is_informative()
        if is_inexact(values[0])
        else discrete_output_varies(values)
    )


def is_finite_result(outcome: Outcome) -> bool:
    """Return whether the call succeeded, gave at least one value, and gave only finite values."""
    return _has_values(outcome) and all(np.isfinite(each).all() for each in _inexact(outcome))


def is_free_of_nan(outcome: Outcome) -> bool:
    """Return whether the call succeeded and gave no NaN.

    Kernels differ in how they propagate NaN, so a call that produces one proves nothing.
    """
    is_answer = not isinstance(outcome, Refusal)
    return is_answer and not any(np.isnan(each).any() for each in _inexact(outcome))


def _inexact(outcome: Outcome) -> list[Array]:
    return [] if isinstance(outcome, Refusal) else list(filter(is_inexact, outcome.values()))


def _has_values(outcome: Outcome) -> bool:
    return not isinstance(outcome, Refusal) and any(each.size for each in outcome.values())


def _is_uniform(values: Array) -> bool:
    """Return whether the values are probabilities that are equal for all classes."""
    all_equal = is_inexact(values) and values.size > 1 and np.allclose(values, values.flat[0], 1e-2)
    return bool(all_equal and np.isclose(values.flat[0] * values.shape[-1], 1, 1e-2))


def _has_new_discrete_value(names: set[str], outcomes: Sequence[Outcome], latest: int) -> bool:
    """Return whether the `latest` calls give a discrete output in `names` a new value."""
    answers: list[Tensors] = [each for each in outcomes if not isinstance(each, Refusal)]
    return any(
        each[name].shape == answers[0][name].shape
        and not is_inexact(each[name])
        and not np.array_equal(each[name], answers[0][name])
        for name in names
        for each in answers[-latest:]
    )
