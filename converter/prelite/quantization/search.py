"""Finding the layers that quantization hurts, and keeping in float those that cost least."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from prelite.common.calls import Call, SampleKey
from prelite.quantization.calibration import observe
from prelite.quantization.error_meter import MARGIN, ErrorMeter
from prelite.quantization.recipe import Recipe
from prelite.quantization.remedies import REMEDIES
from prelite.quantization.sparing import cheapest_to_spare
from prelite_passes.ir import Module
from prelite_passes.ir.clone import clone_module
from prelite_passes.ir.tfl.opcodes import all_operators

_WORTHWHILE_GAIN = 0.95
"""A remedy is kept if it leaves less than this fraction of the error."""
_CLEARLY_CHEAPER = 0.8
"""Hybrid layers are used if they cost less than this fraction of what float ones do."""
_MARGIN_WITH_HYBRIDS = 0.7
"""The hybrid layers' share of the limit. The rest is left for the layers in integers."""
_MOST_RESTARTS = 3
_MOST_GROUPS, _MOST_GROUPS_WHEN_GOOD = 64, 12
"""The most groups of layers to measure.

Each is a file to build and run, so beyond this number, neighbouring layers share a group.
"""

_Group = tuple[str, ...]
"""The names of neighbouring layers that are measured together."""


@dataclass(frozen=True)
class LayerError:
    name: str
    share: float
    """The layer's share of the squared errors that layers cause when each is quantized alone."""
    is_float: bool


@dataclass(frozen=True)
class Choice:
    """How the search has decided to quantize a file."""

    recipe: Recipe
    remedies: list[str]
    float_layers: set[str]
    errors: list[LayerError]
    """The layers' errors, the largest first."""
    held_out: frozenset[SampleKey]
    """The samples that have set no range and decided nothing."""


class Search:
    """The search for the remedies and the spared layers that keep a file within its limits.

    Trial files are compared with the float one. Verification compares with the source later.

    The search looks at some of the samples that are not held out. What it chooses is then tried on
    every sample, and if that goes wrong, it starts again with the worst ones among its own.
    """

    def __init__(
        self, meter: ErrorMeter, progress: Callable[[str], object], *, may_use_hybrids: bool = False
    ) -> None:
        """`may_use_hybrids` lets an int8 file's spared layers compute as they do in `dynamic`."""
        self._meter = meter
        self._progress = progress
        self._may_use_hybrids = may_use_hybrids

    def run(
        self,
        recipe: Recipe,
        *,
        may_keep_more: bool,
        with_wider_ranges: Callable[[Sequence[Call]], Recipe] | None = None,
    ) -> Choice:
        """Return the choice of how to quantize the file.

        `with_wider_ranges` gives a recipe whose ranges also cover the held-out samples that it
        gets.
        """
        if not self._meter.can_measure:
            return Choice(recipe, [], set(recipe.kept_float), [], frozenset())
        choice = self._choose(recipe, may_keep_more=may_keep_more)
        for _ in range(_MOST_RESTARTS):
            self._progress("trying every sample")
            file = self._meter.build(choice.recipe, choice.float_layers)
            drifting, (worst, clipped) = self._meter.drifting_streams(file), self._meter.sweep(file)
            # The remedies would have to be chosen again, which a little clipping is not worth.
            clipped = clipped if with_wider_ranges and not choice.remedies else []
            taken = [call for call in (*worst, *clipped) if call.key in self._meter.held_out]
            if not (drifting or worst or taken):
                break
            self._meter.held_out -= {call.key for call in taken}
            recipe = with_wider_ranges(taken) if with_wider_ranges and taken else recipe
            self._meter.add_trials(worst, drifting)
            widened = replace(recipe, hybrid_layers=choice.recipe.hybrid_layers)
            if drifting or worst or self._meter.excess(widened, choice.float_layers) > MARGIN:
                choice = self._choose(recipe, may_keep_more=may_keep_more)
            else:
                choice = replace(choice, recipe=widened, held_out=self._meter.held_out)
        return choice

    def _choose(self, recipe: Recipe, *, may_keep_more: bool) -> Choice:
        asked = recipe.kept_float
        self._progress("measuring the quantized file")
        remedies: list[str] = []
        if (excess := self._meter.excess(recipe, asked)) > MARGIN and recipe.activation_type:
            recipe, remedies, excess = self._try_remedies(recipe, asked, excess)
        is_good = excess <= MARGIN
        errors = self._errors_by_group(recipe, _MOST_GROUPS_WHEN_GOOD if is_good else _MOST_GROUPS)
        ranking = sorted(errors, key=lambda group: -errors[group])
        in_float = set(asked)
        if may_keep_more and not is_good:
            if recipe.activation_type is None:
                small = replace(recipe, quantizes_all_weights=True)
                recipe = small if self._meter.excess(small, small.layers) <= MARGIN else recipe
            in_float = self._cheapest_in_float(recipe, in_float, errors)
            if self._may_use_hybrids:
                recipe, in_float = self._with_hybrids(recipe, in_float, errors)
            is_all_float = in_float >= recipe.layers.keys() and not recipe.quantizes_all_weights
            if is_all_float and self._meter.limits.tolerance:
                in_float = set(asked)  # Verification then fails, and names a tolerance that works.
        total = sum(errors.values()) or 1
        table = [LayerError(_label(g), errors[g] / total, in_float.issuperset(g)) for g in ranking]
        return Choice(recipe, remedies, in_float, table, self._meter.held_out)

    def _try_remedies(
        self, recipe: Recipe, in_float: Collection[str], excess: float
    ) -> tuple[Recipe, list[str], float]:
        """Returns the recipe with the remedies that help, their names, and its excess."""
        chunks, observed, kept = self._meter.chunks, None, []
        for name, remedy in REMEDIES.items():
            self._progress(f"trying {name}")
            observed = observed or observe(recipe.module, chunks, self._meter.deadline)
            module, cloner = clone_module(recipe.module)
            statistics = {cloner.values[value]: each for value, each in observed.items()}
            if not remedy(module, recipe.activation_type or "", statistics):
                continue
            adds_a_float_op = _count_ops(module) > _count_ops(recipe.module)
            if adds_a_float_op and (recipe.integers_only or recipe.io_type != "float32"):
                continue
            trial = replace(recipe, module=module)
            if (trial_excess := self._meter.excess(trial, in_float)) < _WORTHWHILE_GAIN * excess:
                recipe, excess, observed = trial, trial_excess, None
                kept.append(name)
        return recipe, kept, excess

    def _errors_by_group(self, recipe: Recipe, most: int) -> dict[_Group, float]:
        """Return the squared error that each group adds if it alone is not spared."""
        names = list(recipe.layers)
        size = max(1, math.ceil(len(names) / most))
        groups = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
        plain, errors = replace(recipe, io_type="float32", quantizes_all_weights=False), {}
        # In int4 the spared layers have 8 bits, so they err too, and by the same in every file.
        least = self._meter.squared_error(plain, names) if recipe.weight_type == "int4" else 0
        for number, group in enumerate(groups, 1):
            self._progress(f"measuring layer {number} of {len(groups)}")
            error = self._meter.squared_error(plain, set(names) - set(group))
            errors[group] = max(0, error - least)
        return errors

    def _cheapest_in_float(
        self, recipe: Recipe, asked: set[str], errors: Mapping[_Group, float]
    ) -> set[str]:
        def is_enough(groups: Sequence[_Group]) -> bool:
            self._progress(f"trying {len(groups)} layers in float")
            return self._meter.excess(recipe, asked.union(*groups)) <= MARGIN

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
            return self._meter.excess(hybrid_but_for(groups), every) <= _MARGIN_WITH_HYBRIDS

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


def _count_ops(module: Module) -> int:
    return sum(1 for _ in all_operators(module))


def _label(group: Sequence[str]) -> str:
    return group[0] if len(group) == 1 else f"{group[0]} to {group[-1]}"
