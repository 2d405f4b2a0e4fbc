"""Choosing the layers to spare, so that they remove enough error for the least cost."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import TypeVar

_Layer = TypeVar("_Layer")

_MOST_RETRIED = 8
"""How many of the spared layers are quantized again on trial, the costliest first."""


def cheapest_to_spare(
    errors: Mapping[_Layer, float],
    costs: Mapping[_Layer, int],
    is_enough: Callable[[Sequence[_Layer]], bool],
    budget: float = math.inf,
) -> list[_Layer]:
    """Return layers whose sparing is enough and costs less than `budget`, or else none.

    Sparing no layer counts as too little, and with no budget, sparing all counts as enough.
    Layers are taken by the error that they remove for their cost. Many cheap layers may then come
    before a costly one that would do alone, so the order by error is tried too, if it is cheaper.
    """
    by_error = sorted(errors, key=lambda each: -errors[each])
    by_gain = sorted(by_error, key=lambda each: -errors[each] / costs[each])
    passes = cache(lambda layers: is_enough([each for each in by_error if each in layers]))

    def shortest_start(ranking: Sequence[_Layer]) -> list[_Layer]:
        def is_long_enough(length: int) -> bool:
            return passes(frozenset(ranking[:length]))

        high = 1
        while high < len(ranking) and not is_long_enough(high):
            high *= 2
        ends = high // 2 + 1, min(high, len(ranking))
        return list(ranking[: bisect_left(range(len(ranking)), True, *ends, key=is_long_enough)])

    kept: list[_Layer] = []
    for ranking in by_gain, by_error:
        affordable = ranking[
            : bisect_left(list(accumulate(map(costs.__getitem__, ranking))), budget)
        ]
        if affordable and (budget == math.inf or passes(frozenset(affordable))):
            kept = shortest_start(affordable)
            budget = sum(costs[each] for each in kept)
    for layer in sorted(kept[:-1], key=lambda each: -costs[each])[:_MOST_RETRIED]:
        if passes(frozenset(kept) - {layer}):
            kept.remove(layer)
    return kept
