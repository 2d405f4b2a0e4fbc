"""Choosing the layers to spare, so that they remove enough error for the least cost."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import TypeVar

_Layer = TypeVar("_Layer")

_MOST_RETRIED = 8
"""At most so many of the spared layers are quantized again on trial, the costliest first."""


def cheapest_to_spare(
    errors: Mapping[_Layer, float],
    costs: Mapping[_Layer, int],
    is_enough: Callable[[Sequence[_Layer]], bool],
) -> list[_Layer]:
    """Return layers whose sparing is enough, or else all. Sparing none is known not to be.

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

    kept = shortest_start(by_gain)
    totals = list(accumulate(costs[each] for each in by_error))
    cheaper = by_error[: bisect_left(totals, sum(costs[each] for each in kept))]
    if cheaper and passes(frozenset(cheaper)):
        kept = shortest_start(cheaper)
    for layer in sorted(kept[:-1], key=lambda each: -costs[each])[:_MOST_RETRIED]:
        if passes(frozenset(kept) - {layer}):
            kept.remove(layer)
    return kept
