"""Finding the layers that quantization hurts, and keeping the fewest of them in float."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prelite.common.calls import Call, Refusal
from prelite.formats.tflite.writer import write_tflite
from prelite.quantization.calibration import observe
from prelite.quantization.recipe import Recipe
from prelite.quantization.remedies import REMEDIES
from prelite.verification.candidate import Candidate
from prelite.verification.comparison import is_inexact
from prelite.verification.deadlines import deadline_after
from prelite.verification.judge import Judge, Limits, Sample
from prelite.verification.variation import real
from prelite.workers.process import WorkerCrashError
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.clone import clone_module
from prelite_passes.ir.tfl.opcodes import all_operators

_MARGIN = 0.8
"""Use at most 80% of the error limit, to leave room for unseen samples."""
_WORTHWHILE_GAIN = 0.95
"""A remedy is kept if it leaves less than this fraction of the error."""
_CALLS_TO_RANK = 8
_MOST_RETRIED = 8
"""At most so many of the float layers are tried in integers again, the largest first."""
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


class Search:
    """Trial files are compared with the float one. Verification compares with the source later."""

    def __init__(
        self,
        float_file: Candidate,
        calls: Sequence[Call],
        limits: Limits,
        progress: Callable[[str], object],
    ) -> None:
        self._file = replace(float_file, runtime="interpreter")
        self._calls = calls
        self._limits = limits
        self._progress = progress
        start = time.perf_counter()
        self._expected = self._file.run(calls)
        self.deadline = deadline_after(time.perf_counter() - start, len(calls))
        """The seconds that one call of any form of the file may take."""
        self._file = replace(self._file, seconds=self.deadline)
        if refusal := next((each for each in self._expected if isinstance(each, Refusal)), None):
            raise PreliteError(f"cannot quantize, as the float file does not run: {refusal.reason}")

    def run(self, recipe: Recipe, asked: Collection[str], *, may_keep_more: bool) -> Choice:
        """The layers in `asked` stay float in any case."""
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
            in_float = self._fewest_in_float(recipe, in_float, ranking)
            is_all_float = in_float >= recipe.layers.keys() and not recipe.quantizes_all_weights
            if is_all_float and self._limits.tolerance:
                in_float = set(asked)  # Verification then fails, and names a tolerance that works.
        total = sum(errors.values()) or 1
        table = [LayerError(_label(g), errors[g] / total, in_float.issuperset(g)) for g in ranking]
        return Choice(recipe, remedies, in_float, table)

    def _try_remedies(
        self, recipe: Recipe, in_float: Collection[str], excess: float
    ) -> tuple[Recipe, list[str], float]:
        """Returns the recipe with the remedies that help, their names, and its `_excess`."""
        chunks = self._file.chunker.split(self._calls) if self._file.chunker else self._calls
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
        for number, group in enumerate(groups, 1):
            self._progress(f"measuring layer {number} of {len(groups)}")
            judges = self._judges(plain, set(names) - set(group), _CALLS_TO_RANK)
            error = sum(map(_squared_error, judges)) if judges else math.inf
            errors[group] = min(_ERROR_OF_A_FAILED_RUN, error)
        return errors

    def _fewest_in_float(
        self, recipe: Recipe, asked: set[str], ranking: Sequence[_Group]
    ) -> set[str]:
        """The shortest start of the ranking that is enough, less the groups it does not need."""

        def is_enough(groups: Sequence[_Group]) -> bool:
            self._progress(f"trying {len(groups)} layers in float")
            return self._excess(recipe, asked.union(*groups)) <= _MARGIN

        low, high = 0, 1
        while high < len(ranking) and not is_enough(ranking[:high]):
            low, high = high, min(2 * high, len(ranking))
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if is_enough(ranking[:middle]) else (middle, high)
        kept = list(ranking[:high])
        for group in sorted(kept[:-1], key=recipe.weight_bytes, reverse=True)[:_MOST_RETRIED]:
            kept = rest if is_enough(rest := [each for each in kept if each != group]) else kept
        return asked.union(*kept)

    def _excess(self, recipe: Recipe, in_float: Collection[str]) -> float:
        """The worst output's error, as a multiple of its limit. Any other fault exceeds 1."""
        ratios = (
            max(each.excess, 1.01 * bool(each.problem or judge.low_snr_channels))
            for judge in self._judges(recipe, in_float, len(self._calls))
            for each in judge.comparisons
        )
        return max(ratios, default=math.inf)

    def _judges(self, recipe: Recipe, in_float: Collection[str], count: int) -> list[Judge]:
        """One for each output, over the first `count` calls. There are none if the file fails."""
        file = replace(self._file, content=write_tflite(recipe.build(in_float)))
        try:
            outcomes = file.run(self._calls[:count])
        except WorkerCrashError:
            return []
        samples: dict[tuple[str, str], list[Sample]] = {}
        for number, (want, got) in enumerate(zip(self._expected, outcomes, strict=False)):
            if isinstance(want, Refusal) or isinstance(got, Refusal):
                return []
            for name, values in want.items():
                key = self._calls[number].signature, name
                samples.setdefault(key, []).append(Sample(number, 0, False, values, got.get(name)))
        return [Judge(name, own, self._limits) for (_, name), own in samples.items()]


def _squared_error(judge: Judge) -> float:
    """The mean squared error over each channel's variance. It is steadier than the worst error."""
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
