"""Finding the layers that quantization hurts, and keeping in float those that cost least."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest

import numpy as np

from prelite.common.calls import Call, SampleKey, count_bytes
from prelite.common.lazy import spread
from prelite.formats.tflite.writer import write_tflite
from prelite.quantization.calibration import observe
from prelite.quantization.recipe import Recipe
from prelite.quantization.remedies import REMEDIES
from prelite.quantization.sparing import cheapest_to_spare
from prelite.verification.batches import batch_size, split
from prelite.verification.candidate import Candidate
from prelite.verification.comparison import is_inexact
from prelite.verification.deadlines import deadline_after
from prelite.verification.judge import Judge, Limits
from prelite.verification.long_runs import long_runs
from prelite.verification.trials import Trial
from prelite.verification.variation import real
from prelite_passes.ir import Module
from prelite_passes.ir.clone import clone_module
from prelite_passes.ir.tfl.opcodes import all_operators

_MARGIN = 0.8
"""Use at most 80% of the error limit, to leave room for unseen samples."""
_WORTHWHILE_GAIN = 0.95
"""A remedy is kept if it leaves less than this fraction of the error."""
_CLEARLY_CHEAPER = 0.8
"""Hybrid layers are used if they cost less than this fraction of what float ones do."""
_MARGIN_WITH_HYBRIDS = 0.7
"""The hybrid layers' share of the limit. The rest is left for the layers in integers."""
_MARGIN_ON_ALL_SAMPLES = 0.9
"""Here only the differences between runtimes, and from the source, need room."""
_CALLS_TO_SEARCH, _CALLS_TO_RANK = 64, 8
_MOST_RESTARTS = 3
_MUCH_LONGER = 8
_MOST_GROUPS, _MOST_GROUPS_WHEN_GOOD = 64, 12
"""Each group is a file to build and run, so beyond this, neighbouring layers share a group."""
_ERROR_OF_A_FAILED_RUN = 1e12

_Group = tuple[str, ...]
"""The names of neighbouring layers that are measured together."""


@dataclass(frozen=True)
class LayerError:
    name: str
    share: float
    """Its fraction of the squared errors that the layers cause when each is quantized alone."""
    is_float: bool


@dataclass(frozen=True)
class Choice:
    """How the search has decided to quantize a file."""

    recipe: Recipe
    remedies: list[str]
    float_layers: set[str]
    errors: list[LayerError]
    """The layer that hurts most comes first."""
    held_out: frozenset[SampleKey]
    """The samples that have set no range and decided nothing."""


class Search:
    """Trial files are compared with the float one. Verification compares with the source later.

    The search looks at some of the samples that are not held out. What it chooses is then tried on
    every sample, and if that goes wrong, it starts again with the worst ones among its own.
    """

    def __init__(
        self,
        float_file: Candidate,
        samples: Mapping[str, Sequence[Call]],
        limits: Limits,
        progress: Callable[[str], object],
        optimize: Callable[[Module], object] | None = None,
        *,
        may_use_hybrids: bool = False,
        is_generated: bool = False,
    ) -> None:
        """The samples in `float_file.held_out` are left out, for as long as the file suits them.

        `optimize` is what will be done to the result. It computes some ops in floats after all.
        `may_use_hybrids` lets the spared layers of an int8 file compute as they do in `dynamic`.
        """
        self._may_use_hybrids = may_use_hybrids
        self._is_generated = is_generated
        self._optimize = optimize
        self._file = replace(float_file, runtime="interpreter")
        self._samples = samples
        self._limits = limits
        self._progress = progress
        self._calls_to_rank = _CALLS_TO_RANK
        self._held_out = frozenset(float_file.held_out or ())
        own = ([c for c in calls if c.key not in self._held_out] for calls in samples.values())
        turns = zip_longest(*(spread(calls, _CALLS_TO_SEARCH) for calls in own))
        start, calls = time.perf_counter(), [call for turn in turns for call in turn if call]
        calls = _longest_last(calls) if float_file.is_stream else calls
        self._trial = Trial(calls).with_results_of(self._file)
        self._long_runs: list[Trial] = []
        """Those in which a choice has drifted. They are too slow to try without need."""
        self.deadline = deadline_after(time.perf_counter() - start, len(calls))
        """The seconds that one call of any form of the file may take."""
        self._file = replace(self._file, seconds=self.deadline)
        self.refusal = self._trial.refusal
        """Why the float file does not run, if it does not. Then every layer is quantized."""

    def run(
        self,
        recipe: Recipe,
        *,
        may_keep_more: bool,
        with_wider_ranges: Callable[[Sequence[Call]], Recipe] | None = None,
    ) -> Choice:
        """`with_wider_ranges` gives a recipe whose ranges cover these held-out samples too."""
        if self.refusal or not self._trial.calls:
            return Choice(recipe, [], set(recipe.kept_float), [], frozenset())
        choice = self._choose(recipe, may_keep_more=may_keep_more)
        for _ in range(_MOST_RESTARTS):
            self._progress("trying every sample")
            file = self._build(choice.recipe, choice.float_layers)
            drifting, (worst, clipped) = self._drifting_streams(file), self._sweep(file)
            # The remedies would have to be chosen again, which a little clipping is not worth.
            clipped = clipped if with_wider_ranges and not choice.remedies else []
            taken = [call for call in (*worst, *clipped) if call.key in self._held_out]
            if not (drifting or worst or taken):
                break
            self._held_out -= {call.key for call in taken}
            recipe = with_wider_ranges(taken) if with_wider_ranges and taken else recipe
            self._add_trials(worst, drifting)
            widened = replace(recipe, hybrid_layers=choice.recipe.hybrid_layers)
            if drifting or worst or self._excess(widened, choice.float_layers) > _MARGIN:
                choice = self._choose(recipe, may_keep_more=may_keep_more)
            else:
                choice = replace(choice, recipe=widened, held_out=self._held_out)
        return choice

    def _add_trials(self, calls: Sequence[Call], long_runs: Sequence[Trial]) -> None:
        """The new calls come first, so that the layers are ranked on them too."""
        self._long_runs += long_runs
        if calls:
            self._calls_to_rank += len(calls)
            self._trial = Trial([*calls, *self._trial.calls]).with_results_of(self._file)

    def _choose(self, recipe: Recipe, *, may_keep_more: bool) -> Choice:
        asked = recipe.kept_float
        self._progress("measuring the quantized file")
        remedies: list[str] = []
        if (excess := self._excess(recipe, asked)) > _MARGIN and recipe.activation_type:
            recipe, remedies, excess = self._try_remedies(recipe, asked, excess)
        is_good = excess <= _MARGIN
        errors = self._errors_by_group(recipe, _MOST_GROUPS_WHEN_GOOD if is_good else _MOST_GROUPS)
        ranking = sorted(errors, key=lambda group: -errors[group])
        in_float = set(asked)
        if may_keep_more and not is_good:
            if recipe.activation_type is None:
                small = replace(recipe, quantizes_all_weights=True)
                recipe = small if self._excess(small, small.layers) <= _MARGIN else recipe
            in_float = self._cheapest_in_float(recipe, in_float, errors)
            if self._may_use_hybrids:
                recipe, in_float = self._with_hybrids(recipe, in_float, errors)
            is_all_float = in_float >= recipe.layers.keys() and not recipe.quantizes_all_weights
            if is_all_float and self._limits.tolerance:
                in_float = set(asked)  # Verification then fails, and names a tolerance that works.
        total = sum(errors.values()) or 1
        table = [LayerError(_label(g), errors[g] / total, in_float.issuperset(g)) for g in ranking]
        return Choice(recipe, remedies, in_float, table, self._held_out)

    def _drifting_streams(self, file: Candidate) -> list[Trial]:
        """The long runs that this file is bad in, and that the search does not have yet.

        Attention's cache does not drift. A long run of random tokens only takes a language model
        far from any text, where it errs several times as much, so that run is left out.
        """
        known = {trial.calls[0].signature for trial in self._long_runs}
        if self._is_generated and file.chunker:
            attending = {name for name, each in file.chunker.streams.items() if each.has_attention}
            known |= attending & {name for name, _ in self._trial.vocabularies}
        others = {name: calls for name, calls in self._samples.items() if name not in known}
        trials = (each.with_results_of(self._file) for each in long_runs(file.chunker, others))
        return [each for each in trials if _excess(each.judges(file, self._limits)) > _MARGIN]

    def _sweep(self, file: Candidate) -> tuple[list[Call], list[Call]]:
        """Try every sample. Return the worst that the search lacks, if the file is bad on them.

        Also return the samples whose error stands out, as a range probably clips them.
        """
        known = {call.key for call in self._trial.calls}
        if len(known) == sum(map(len, self._samples.values())):
            return [], []
        example = self._trial.calls[0], self._trial.expected[0]
        worst, outlying = dict[SampleKey, Call](), dict[SampleKey, Call]()
        for batch in split(self._samples, batch_size(self._samples, *example, is_quantized=True)):
            calls = [call for series in batch.plan for call in series.calls]
            trial = Trial(calls, held_out=self._held_out).with_results_of(self._file)
            for judge in trial.judges(file, self._limits):
                outlying |= {calls[n].key: calls[n] for n in judge.outlying_calls}
                if _excess([judge]) > _MARGIN_ON_ALL_SAMPLES:
                    ranked = (calls[n] for n in (*judge.lost_calls, *judge.worst_calls()))
                    new = {call.key: call for call in ranked if call.key not in known}
                    worst |= islice(new.items(), min(_CALLS_TO_RANK, math.ceil(len(new) / 4)))
        return list(worst.values())[:_CALLS_TO_SEARCH], list(outlying.values())

    def _try_remedies(
        self, recipe: Recipe, in_float: Collection[str], excess: float
    ) -> tuple[Recipe, list[str], float]:
        """Returns the recipe with the remedies that help, their names, and its `_excess`."""
        calls = self._trial.calls
        chunks = self._file.chunker.split(calls) if self._file.chunker else calls
        observed, kept = None, []
        for name, remedy in REMEDIES.items():
            self._progress(f"trying {name}")
            observed = observed or observe(recipe.module, chunks, self.deadline)
            module, cloner = clone_module(recipe.module)
            statistics = {cloner.values[value]: each for value, each in observed.items()}
            if not remedy(module, recipe.activation_type or "", statistics):
                continue
            adds_a_float_op = _count_ops(module) > _count_ops(recipe.module)
            if adds_a_float_op and (recipe.integers_only or recipe.io_type != "float32"):
                continue
            trial = replace(recipe, module=module)
            if (trial_excess := self._excess(trial, in_float)) < _WORTHWHILE_GAIN * excess:
                recipe, excess, observed = trial, trial_excess, None
                kept.append(name)
        return recipe, kept, excess

    def _errors_by_group(self, recipe: Recipe, most: int) -> dict[_Group, float]:
        """The squared error of the file in which only that group is quantized."""
        names = list(recipe.layers)
        size = max(1, math.ceil(len(names) / most))
        groups = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
        plain, errors = replace(recipe, io_type="float32", quantizes_all_weights=False), {}
        trials = self._trial.first(self._calls_to_rank), *self._long_runs
        for number, group in enumerate(groups, 1):
            self._progress(f"measuring layer {number} of {len(groups)}")
            file = self._build(plain, set(names) - set(group))
            judged = [trial.judges(file, self._limits) for trial in trials]
            error = sum(sum(map(_squared_error, each)) if each else math.inf for each in judged)
            errors[group] = min(_ERROR_OF_A_FAILED_RUN, error)
        return errors

    def _cheapest_in_float(
        self, recipe: Recipe, asked: set[str], errors: Mapping[_Group, float]
    ) -> set[str]:
        def is_enough(groups: Sequence[_Group]) -> bool:
            self._progress(f"trying {len(groups)} layers in float")
            return self._excess(recipe, asked.union(*groups)) <= _MARGIN

        costs = {group: recipe.cost_of_sparing(group) for group in errors}
        return asked.union(*cheapest_to_spare(errors, costs, is_enough))

    def _with_hybrids(
        self, recipe: Recipe, in_float: set[str], errors: Mapping[_Group, float]
    ) -> tuple[Recipe, set[str]]:
        """Keep only the worst layers in floats and spare others as hybrids, if that is cheaper."""
        every = frozenset(recipe.layers)
        budget = _CLEARLY_CHEAPER * recipe.cost_of_sparing(in_float)

        def hybrid_but_for(groups: Sequence[_Group]) -> Recipe:
            return replace(recipe, hybrid_layers=every.difference(*groups))

        def is_enough(groups: Sequence[_Group]) -> bool:
            self._progress(f"trying hybrid layers, with {len(groups)} in float")
            return self._excess(hybrid_but_for(groups), every) <= _MARGIN_WITH_HYBRIDS

        hybrid = hybrid_but_for(())
        if (room := budget - hybrid.cost_of_sparing(in_float)) <= 0:
            return recipe, in_float
        costs = {g: max(1, recipe.cost_of_sparing(g) - hybrid.cost_of_sparing(g)) for g in errors}
        worst: list[_Group] = []
        if not is_enough(()) and not (worst := cheapest_to_spare(errors, costs, is_enough, room)):
            return recipe, in_float
        mixed, floats = hybrid_but_for(worst), set(recipe.kept_float).union(*worst)
        others = {group: error for group, error in errors.items() if group not in worst}
        spared = self._cheapest_in_float(mixed, floats, others)
        is_better = spared < every and mixed.cost_of_sparing(spared) < budget
        return (mixed, spared) if is_better else (recipe, in_float)

    def _excess(self, recipe: Recipe, in_float: Collection[str]) -> float:
        file = self._build(recipe, in_float)
        trials = self._trial, *self._long_runs
        return max(_excess(trial.judges(file, self._limits)) for trial in trials)

    def _build(self, recipe: Recipe, in_float: Collection[str]) -> Candidate:
        module = recipe.build(in_float)
        if self._optimize:
            self._optimize(module)
        return replace(self._file, content=write_tflite(module))


def _longest_last(calls: Sequence[Call]) -> list[Call]:
    """Layers are ranked on the first calls, where one long sequence would take most of the time."""
    sizes = [count_bytes(call.inputs) for call in calls]
    usual = _MUCH_LONGER * np.median(sizes or [0])
    return [calls[at] for at in sorted(range(len(calls)), key=lambda at: bool(sizes[at] > usual))]


def _excess(judges: Sequence[Judge]) -> float:
    """The worst output's error, as a multiple of its limit. Any other fault exceeds 1."""
    ratios = (
        max(each.excess, 1.01 * bool(each.problem or judge.low_snr_channels or judge.lost_calls))
        for judge in judges
        for each in judge.comparisons
    )
    return max(ratios, default=math.inf)


def _squared_error(judge: Judge) -> float:
    """The mean squared error over each channel's variance. It is steadier than the worst error.

    A language model's divergence is such a mean already.
    """
    if all(each.kl_divergence is not None for each in judge.comparisons):
        return judge.comparisons[0].error
    pairs = [
        (each.expected, each.actual)
        for each in judge.samples
        if each.actual is not None and each.actual.shape == each.expected.shape
    ]
    if len(pairs) < len(judge.samples) or not is_inexact(pairs[0][0]):
        return float(np.mean([min(each.excess, 100) for each in judge.comparisons]))
    last_sizes = {want.shape[-1:] for want, _ in pairs} - {()}
    channels = max(1, pairs[0][0].shape[-1]) if len(last_sizes) == 1 else 1
    want, got = (
        np.concatenate([real(each).reshape(-1, channels) for each in side]).astype(float)
        for side in zip(*pairs, strict=True)
    )
    if not len(want):
        return 0.0
    variance = want.var(0) + 1e-3 * np.median(want.var(0)) + 1e-30
    if judge.is_of_classes:  # A rare class hardly varies, and would otherwise decide alone.
        variance = variance.mean()
    return float((((got - want) ** 2).mean(0) / variance).mean())


def _count_ops(module: Module) -> int:
    return sum(1 for _ in all_operators(module))


def _label(group: Sequence[str]) -> str:
    return group[0] if len(group) == 1 else f"{group[0]} to {group[-1]}"
