"""Choosing calls that would show a wrong file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from prelite.common.calls import Call, Outcome, Refusal, Tensors
from prelite.verification import inputs
from prelite.verification.comparison import is_inexact
from prelite.verification.reference import Source
from prelite.verification.specs import InputSpec
from prelite.verification.variation import Array, Variation, discrete_output_varies

_SIZES_TO_TRY = 3
"""Once the model has answered. Sizes grow fast, and a model that answers pays for them."""
_MANY_VALUES = 1 << 19


@dataclass(frozen=True, eq=False)
class Series:
    """Calls of one signature with values of one kind, whose results are measured together."""

    signature: str
    calls: Sequence[Call]
    extremes: Sequence[Call] = ()
    """Silence and large values. They come after all others, as they may spoil the state."""

    def with_aliases(self, aliases: Sequence[str]) -> "Series":
        """An alias shares the subgraph, so one call shows that it is the right one."""
        repeats = [replace(self.calls[0], signature=alias) for alias in aliases]
        return replace(self, extremes=[*self.extremes, *repeats])


@dataclass(frozen=True)
class Planner:
    source: Source
    signature: str
    specs: Mapping[str, InputSpec]
    count: int = inputs.CALLS
    with_extremes: bool = True
    notes: list[str] = field(default_factory=list)

    def usual(self) -> Series:
        sizes = inputs.candidate_sizes(self.specs)[0]
        return Series(self.signature, self._calls(sizes, inputs.USUAL), self._extremes(sizes))

    def uninformative_outputs(self, outcomes: Sequence[Outcome]) -> set[str]:
        """Those that show nothing in these calls."""
        answers = [each for each in outcomes if not isinstance(each, Refusal)]
        properties = self.source.properties
        return {
            name
            for name in (answers[0] if answers else ())
            if (self.signature, name) not in properties.input_independent | properties.stubs.keys()
            and not is_informative([each[name] for each in answers], properties.precision)
        }

    def is_sufficient(self, outcomes: Sequence[Outcome]) -> bool:
        return all(map(is_finite_result, outcomes)) and not self.uninformative_outputs(outcomes)

    def search(self) -> list[Series]:
        """The series that the source answers best, and others that show or reach more."""
        sizes, best = self._accepted_sizes()
        kept = [self._accepted(best)]
        if not kept[0]:
            refusal = next(outcome for _, outcome in best if isinstance(outcome, Refusal))
            self.notes.append(
                f"{self.signature}: not verified, as the source model rejects every generated "
                f"input ({refusal.reason}); give real samples with --inputs"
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
            # Other sizes can help with a refusal, an empty output or one that never moves.
            outcomes = [outcome for _, outcome in trials[0][1]]
            attempts_left -= any(map(_has_values, outcomes))
            if not attempts_left or (
                all(map(_has_values, outcomes)) and not self.uninformative_outputs(outcomes)
            ):
                break
        return trials[0]

    def _add_other_distributions(self, sizes: inputs.Sizes, kept: "list[_Trial]") -> None:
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
        """Unless the outputs are deaf to the usual values, smaller ones may move them."""
        answers = [each for _, each in kept[0] if not isinstance(each, Refusal)]
        return not all(_is_uniform(each[name]) for each in answers for name in uninformative)

    def _calls(self, sizes: inputs.Sizes, distribution: inputs.Distribution) -> list[Call]:
        series = inputs.series(self.specs, sizes, distribution, self.count)
        return [Call(self.signature, each) for each in series]

    def _extremes(self, sizes: inputs.Sizes) -> list[Call]:
        extremes = inputs.extremes(self.specs, sizes) if self.with_extremes else []
        return [Call(self.signature, each) for each in extremes]

    def _try(self, sizes: inputs.Sizes, distribution: inputs.Distribution) -> "_Trial":
        calls = self._calls(sizes, distribution)
        return list(zip(calls, self.source.run(calls, fresh=False), strict=True))

    def _accepted(self, trial: "_Trial") -> "_Trial":
        return [pair for pair in trial if not isinstance(pair[1], Refusal)]

    def _score(self, trial: "_Trial") -> tuple[int, ...]:
        outcomes = [outcome for _, outcome in trial]
        answered = len(self._accepted(trial)), sum(map(_has_values, outcomes))
        return (
            *answered,
            sum(map(is_finite_result, outcomes)),
            -len(self.uninformative_outputs(outcomes)),
        )


_Trial = list[tuple[Call, Outcome]]


def calls_in_order(plan: Sequence[Series]) -> Iterator[tuple[Series, Call, bool]]:
    """Each call as it is made, and whether it is an extreme one."""
    yield from ((series, call, False) for series in plan for call in series.calls)
    yield from ((series, call, True) for series in plan for call in series.extremes)


def is_informative(values: Sequence[Array], precision: float = 0) -> bool:
    return (
        Variation(values, precision).is_informative()
        if is_inexact(values[0])
        else discrete_output_varies(values)
    )


def is_finite_result(outcome: Outcome) -> bool:
    """Whether an answer is as good as any to compare with: not empty, and finite throughout."""
    return _has_values(outcome) and all(np.isfinite(each).all() for each in _inexact(outcome))


def is_free_of_nan(outcome: Outcome) -> bool:
    """Kernels differ in how they pass a NaN on, so a call that makes one proves nothing."""
    is_answer = not isinstance(outcome, Refusal)
    return is_answer and not any(np.isnan(each).any() for each in _inexact(outcome))


def _inexact(outcome: Outcome) -> list[Array]:
    return [] if isinstance(outcome, Refusal) else list(filter(is_inexact, outcome.values()))


def _has_values(outcome: Outcome) -> bool:
    return not isinstance(outcome, Refusal) and any(each.size for each in outcome.values())


def _is_uniform(values: Array) -> bool:
    """As the probabilities are that a network gives when its signal dies on the way."""
    all_equal = is_inexact(values) and values.size > 1 and np.allclose(values, values.flat[0], 1e-2)
    return bool(all_equal and np.isclose(values.flat[0] * values.shape[-1], 1, 1e-2))


def _has_new_discrete_value(names: set[str], outcomes: Sequence[Outcome], latest: int) -> bool:
    """Whether the latest calls gave one of these outputs a value that the first did not."""
    answers: list[Tensors] = [each for each in outcomes if not isinstance(each, Refusal)]
    return any(
        each[name].shape == answers[0][name].shape
        and not is_inexact(each[name])
        and not np.array_equal(each[name], answers[0][name])
        for name in names
        for each in answers[-latest:]
    )
