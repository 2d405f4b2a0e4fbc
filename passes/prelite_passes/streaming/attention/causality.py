"""This module proves from a mask's values which keys a query cannot see."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.ir.types import BOOL
from prelite_passes.ops.families import FILLERS
from prelite_passes.ops.formulas import Formula
from prelite_passes.streaming.attention.bounds import UNKNOWN, Bounds, Interval, Line, bounds_of
from prelite_passes.streaming.attention.subgraph import Kind, Role, Term, View
from prelite_passes.streaming.dependence import NotStreamableError
from prelite_passes.streaming.sizes import Sizes
from prelite_passes.streaming.windows import MAX_STATE_STEPS

FUTURE, DIAGONAL = Interval(-math.inf, -1), Interval(0, 0)
_NOT_CAUSAL = (
    "is attention that is not causal: no mask is proved to hide the later steps from each step. "
    "A mask must select, multiply by 0, or add -1e4 or less"
)


@dataclass
class MaskAnalysis:
    """The analysis gives the bounds of each term, for the pairs at some distances."""

    terms: Mapping[View, Term]
    sizes: Sizes
    _leaves: dict[View, Bounds] = field(default_factory=dict)
    _diagonals: dict[View, tuple[Array, Array, Array]] = field(default_factory=dict)

    def at(
        self, distances: Interval, assumed: Mapping[View, Bounds] | None = None
    ) -> dict[View, Bounds]:
        found = dict(assumed or {})
        for view, term in self.terms.items():
            if view not in found:
                found[view] = self._of(view, term, found, distances)
        return found

    def left_context(self, masked: Sequence[View], neutral: Mapping[View, int]) -> int | None:
        """Return how many earlier steps a query sees, or None for all. Refuse one that looks ahead.

        For a key to be hidden, each of `masked` must be masked for it, and each view in
        `neutral` must have its number.
        """

        def hides(distances: Interval) -> bool:
            found = self.at(distances)
            is_masked = all(found[view].is_masked for view in masked)
            return is_masked and all(found[view].constant == n for view, n in neutral.items())

        if not hides(FUTURE):
            raise NotStreamableError(_NOT_CAUSAL)
        # Past a fixed length there are no pairs, so a mask says nothing about them.
        limits = range(min([MAX_STATE_STEPS, *(size - 1 for size in self.fixed_lengths())]))
        if not limits or not hides(Interval(limits[-1] + 1, math.inf)):
            return None
        return bisect_left(limits, True, key=lambda left: hides(Interval(left + 1, math.inf)))

    def fixed_lengths(self) -> list[int]:
        """Return the size of each time axis that has a fixed one, such as a table's."""
        shapes = {
            view: term.table.shape if term.table is not None else self.sizes.facts[view.value].dims
            for view, term in self.terms.items()
        }
        sizes = ((shape or ())[axis] for view, shape in shapes.items() for axis in view.roles)
        return [size for size in sizes if isinstance(size, int)]

    def _of(
        self, view: View, term: Term, found: Mapping[View, Bounds], distances: Interval
    ) -> Bounds:
        node, fact = view.value.node, self.sizes.facts[view.value]
        operands = [found[each] for each in term.operands.values()]
        if term.kind == Kind.FILLED:
            return operands[0] if operands else Bounds.of_constants(*[FILLERS[node.op]] * 2)
        if term.kind == Kind.COMPUTED:
            result = bounds_of(node, operands, distances)
            is_fixed_mask = fact.constant and view.value.type.dtype == BOOL
            if result.constant is not None or not is_fixed_mask or fact.array is None:
                return result
            return self._of_diagonals(view, fact.array, distances)
        if term.table is not None and len(view.roles) == 2:
            return self._of_diagonals(view, term.table, distances)
        if view not in self._leaves:
            self._leaves[view] = self._of_leaf(view, term)
        leaf = self._leaves[view]
        return Bounds.of_line(leaf.line, distances) if leaf.line else leaf

    def _of_leaf(self, view: View, term: Term) -> Bounds:
        facts = self.sizes.facts
        if term.kind == Kind.SEQUENCE:
            return Bounds.between(0, 1) if view.value.type.dtype == BOOL else UNKNOWN
        if term.kind == Kind.RANGE:
            start, step = (facts[term.inputs[at]].scalar() for at in (0, 2))
            is_linear = isinstance(start, int | Formula) and isinstance(step, int)
            return _counting(view, start, step) if is_linear else UNKNOWN  # type: ignore[arg-type]
        if term.table is not None:
            return _of_table(view, term.table)
        if isinstance(size := facts[view.value].scalar(), Formula):
            return Bounds(UNKNOWN.values, UNKNOWN.fill, Line(0, 0, size))
        return Bounds.of_array(facts[view.value].array)

    def _of_diagonals(self, view: View, table: Array, distances: Interval) -> Bounds:
        """Return the bounds of a constant that has an entry for each pair."""
        if view not in self._diagonals:
            pairs = np.moveaxis(table, [view.query_axis or 0, view.key_axis or 0], [0, 1])
            all_distances = np.arange(1 - pairs.shape[1], pairs.shape[0])
            diagonals = [pairs.diagonal(-distance) for distance in all_distances]
            lows, highs = ([extreme(each) for each in diagonals] for extreme in (np.min, np.max))
            self._diagonals[view] = all_distances, np.array(lows), np.array(highs)
        all_distances, least, most = self._diagonals[view]
        is_inside = (distances.low <= all_distances) & (all_distances <= distances.high)
        return Bounds.of_array(np.concatenate([least[is_inside], most[is_inside]]))


def _of_table(view: View, table: Array) -> Bounds:
    """With a fixed length, a range is a constant too."""
    rows = np.moveaxis(table, *view.roles, -1)  # type: ignore[call-arg]
    if rows.size and rows.shape[-1] > 1 and rows.dtype.kind in "if":
        start, second = rows.flat[:2]
        if start % 1 == second % 1 == 0 and start != second:
            start, step = int(start), int(second) - int(start)
            if (rows == start + step * np.arange(rows.shape[-1])).all():
                return _counting(view, start, step)
    return Bounds.of_array(table)


def _counting(view: View, start: int | Formula, step: int) -> Bounds:
    slopes = (step, 0) if Role.QUERY in view.roles.values() else (0, step)
    return Bounds(UNKNOWN.values, UNKNOWN.fill, Line(*slopes, start))
