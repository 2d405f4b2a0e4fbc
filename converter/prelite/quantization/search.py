"""Finding the layers that quantization hurts, and sparing the fewest of them."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite.common.calls import Call, Refusal
from prelite.quantization.recipe import Recipe
from prelite.quantization.remedies import REMEDIES
from prelite.runtimes import litert
from prelite.tflite import flatbuffer
from prelite.verification.candidate import Candidate
from prelite.verification.comparison import is_inexact
from prelite.verification.judge import Judge, Limits, Sample
from prelite.verification.variation import real
from prelite.workers.process import WorkerCrashError
from prelite_passes.errors import PreliteError

_MARGIN = 0.8
"""Of the limit, since the file has to hold on other samples too."""
_CALLS_TO_RANK, _MOST_RETRIED = 8, 8
_MOST_GROUPS, _MOST_GROUPS_WHEN_GOOD = 64, 12
"""Each is a file to build and run, so beyond this neighbouring layers are measured together."""


@dataclass(frozen=True)
class LayerError:
    name: str
    share: float
    """Of the squared errors that the layers cause, each by itself."""
    is_float: bool


class Search:
    """Files are held against the float one, which verification then holds against the source."""

    def __init__(
        self,
        recipe: Recipe,
        file: Candidate,
        calls: Sequence[Call],
        limits: Limits,
        progress: Callable[[str], object],
    ) -> None:
        self.recipe = recipe
        self.remedies: list[str] = []
        self._file = replace(file, runtime="interpreter")
        self._calls = calls
        self._limits = limits
        self._progress = progress
        self._expected = self._file.run(calls)
        if refusal := next((each for each in self._expected if isinstance(each, Refusal)), None):
            raise PreliteError(f"cannot quantize, as the float file does not run: {refusal.reason}")

    def run(self, asked: Collection[str], *, may_spare: bool) -> tuple[set[str], list[LayerError]]:
        """The layers to keep in float, which include those `asked` for, and each layer's error."""
        self._progress("measuring the quantized file")
        if (excess := self._excess(asked)) > _MARGIN and self.recipe.calibrated:
            excess = self._try_remedies(asked, excess)
        is_good = excess <= _MARGIN
        errors = self._errors_by_group(_MOST_GROUPS_WHEN_GOOD if is_good else _MOST_GROUPS)
        ranking = sorted(errors, key=lambda group: -errors[group])
        spared = set(asked)
        if may_spare and not is_good:
            if self.recipe.calibrated is None:
                small = replace(self.recipe, spared_weights_shrink=True)
                self.recipe = small if self._excess(small.layers, small) <= _MARGIN else self.recipe
            spared = self._fewest(spared, ranking)
            is_all_float = (
                spared >= self.recipe.layers.keys() and not self.recipe.spared_weights_shrink
            )
            if is_all_float and self._limits.tolerance:  # The check then names one that can be met.
                spared = set(asked)
        total = sum(errors.values()) or 1
        table = [LayerError(_label(g), errors[g] / total, spared.issuperset(g)) for g in ranking]
        return spared, table

    def _try_remedies(self, spared: Collection[str], excess: float) -> float:
        whole = self._file.chunker.split(self._calls) if self._file.chunker else self._calls
        seen = None
        for name, remedy in REMEDIES.items():
            self._progress(f"trying {name}")
            model, before = flatbuffer.editable_copy(self.recipe.model), self.recipe.calibrated
            assert before
            seen = seen or litert.statistics.observe(flatbuffer.serialize(model), whole)
            found = remedy(model, before, seen)
            if found.ranges == before.ranges and not found.means:
                continue
            recipe = replace(self.recipe, model=model, calibrated=found)
            adds_an_op = _count(model) > _count(self.recipe.model)
            if adds_an_op and (recipe.integers_only or recipe.io_type != "float32"):
                continue
            if (trial := self._excess(spared, recipe)) < 0.95 * excess:
                self.recipe, excess, seen = recipe, trial, None
                self.remedies.append(name)
        return excess

    def _errors_by_group(self, most: int) -> dict[tuple[str, ...], float]:
        names = list(self.recipe.layers)
        size = max(1, math.ceil(len(names) / most))
        groups = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
        alone, errors = replace(self.recipe, io_type="float32", spared_weights_shrink=False), {}
        for number, group in enumerate(groups, 1):
            self._progress(f"measuring layer {number} of {len(groups)}")
            judges = self._judges(alone, set(names) - set(group), _CALLS_TO_RANK)
            errors[group] = min(1e12, sum(map(_squared_error, judges))) if judges else 1e12
        return errors

    def _fewest(self, asked: set[str], ranking: Sequence[tuple[str, ...]]) -> set[str]:
        """The shortest start of the ranking that will do, less those in it that are not needed."""

        def will_do(groups: Sequence[tuple[str, ...]]) -> bool:
            self._progress(f"trying {len(groups)} layers in float")
            return self._excess(asked.union(*groups)) <= _MARGIN

        low, high = 0, 1
        while high < len(ranking) and not will_do(ranking[:high]):
            low, high = high, min(2 * high, len(ranking))
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if will_do(ranking[:middle]) else (middle, high)
        kept = list(ranking[:high])
        for group in sorted(kept[:-1], key=self.recipe.weights_in, reverse=True)[:_MOST_RETRIED]:
            kept = rest if will_do(rest := [each for each in kept if each != group]) else kept
        return asked.union(*kept)

    def _excess(self, spared: Collection[str], recipe: Recipe | None = None) -> float:
        """The worst output's error, in limits."""
        judges = self._judges(recipe or self.recipe, spared, len(self._calls))
        ratios = (
            max(each.excess, 1.01 * bool(each.problem or judge.low_snr_channels))
            for judge in judges
            for each in judge.comparisons
        )
        return max(ratios, default=math.inf)

    def _judges(self, recipe: Recipe, spared: Collection[str], count: int) -> list[Judge]:
        """Empty if the file does not run."""
        file = replace(self._file, content=flatbuffer.serialize(recipe.build(spared)))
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
    """As a share of each channel's movement. On a few calls it is steadier than the worst."""
    pairs = [
        (s.expected, s.actual)
        for s in judge.samples
        if s.actual is not None and s.actual.shape == s.expected.shape
    ]
    if len(pairs) < len(judge.samples) or not is_inexact(pairs[0][0]):
        return float(np.mean([min(each.excess, 100) for each in judge.comparisons]))
    width = (
        max(1, pairs[0][0].shape[-1])
        if len({want.shape[-1:] for want, _ in pairs} - {()}) == 1
        else 1
    )
    want, got = (
        np.concatenate([real(x).reshape(-1, width) for x in side]).astype(float)
        for side in zip(*pairs, strict=True)
    )
    movement = want.var(0) + 1e-3 * np.median(want.var(0)) + 1e-30
    if "top-1" in judge.summary:
        movement = movement.mean()
    return float((((got - want) ** 2).mean(0) / movement).mean()) if len(want) else 0.0


def _count(model: schema.ModelT) -> int:
    return sum(len(graph.operators or ()) for graph in model.subgraphs)


def _label(group: Sequence[str]) -> str:
    return group[0] if len(group) == 1 else f"{group[0]} to {group[-1]}"
