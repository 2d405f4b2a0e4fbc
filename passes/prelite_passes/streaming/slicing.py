"""Slices: of other axes, of the last step, and those that crop or thin out the steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prelite_passes.ir import Value
from prelite_passes.ops.evaluation import slice_key, slice_operands
from prelite_passes.streaming.layout import need_last_step
from prelite_passes.streaming.memory import Memory
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.timing import FirstStepError, Summary, TangledError, Timed
from prelite_passes.streaming.windows import MOST_STEPS, slide

_OPEN = object()


def cut(site: Site) -> Timed | Summary:
    timed = site.first
    key = _whole_key(site, site.probe.listed)
    places = [i for i, item in enumerate(key) if item is not None]
    place = places[timed.axis]
    site.align()
    if key[place] in (-1, slice(-1, None, 1)) and timed.merged_from is None:
        need_last_step(site)
        return Summary(history=site.first.clock.history)
    if not isinstance(key[place], slice):
        raise FirstStepError if key[place] == 0 else TangledError
    stride = _crop(site, key[place])
    clock = slide(site, 1, stride)
    fixed = _whole_key(
        site, lambda value: [_OPEN if n is None else n for n in site.probe.fixed(value)]
    )
    for own, size in zip(places, site.shape, strict=True):
        if own == place or (isinstance(key[own], slice) and key[own].indices(size) == (0, size, 1)):
            key[own] = slice(None, None, stride if own == place else 1)
        elif key[own] != fixed[own]:
            raise TangledError("cuts another axis at a place that depends on the input's size")
    _set_key(site, key)
    return site.with_clock(clock, sum(not isinstance(item, int) for item in key[:place]))


def _crop(site: Site, steps: slice) -> int:
    """Steps cut off the start become warm-up, and those off the end delay. Gives the stride."""
    length = site.shape[site.first.axis]
    start, stop, stride = steps.indices(length)
    if stride < 0:
        raise TangledError("runs backwards in time")
    is_from_the_end = steps.start is not None and steps.start < 0
    if max(start, length - stop, stride) > MOST_STEPS or is_from_the_end or stop <= start:
        raise TangledError
    if start or stop < length or stride > 1:
        site.need_own_axis()
    site.delay(0, length - stop - site.first.clock.delay)
    clock = site.first.clock
    clock = replace(clock, lag=clock.lag + start, short=clock.short + start + length - stop)
    site.timed[0] = site.with_clock(clock)
    return stride


def _whole_key(site: Site, numbers: Callable[[Value], list[Any]]) -> list[Any]:
    """With an entry for each axis."""
    bounds = [numbers(value) for value in site.node.inputs[1:]]
    if site.node.op == "Slice":
        return [
            slice(start, _OPEN if _OPEN in (start, n) else None if n < 0 else start + n, 1)
            for start, n in zip(*bounds, strict=True)
        ]
    key = list(slice_key(site.node, *bounds))
    at = key.index(...) if ... in key else len(key)
    taken = sum(each not in (None, ...) for each in key)
    key[at : at + 1] = [slice(None, None, 1)] * (len(site.shape) - taken)
    return key


def _set_key(site: Site, key: list[Any]) -> None:
    """With constant bounds, so that nothing reads the length any more."""
    node, (bounds, masks) = site.node, slice_operands(key)

    def edit(memory: Memory) -> None:
        node.op = "StridedSlice"
        node.inputs[1:] = map(memory.builder.value, bounds)
        node.attrs.update(masks)

    site.edits.append(edit)
