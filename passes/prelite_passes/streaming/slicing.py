"""This is the streaming rule for slices."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prelite_passes.ir import Value
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.streaming.dependence import (
    BACKWARDS,
    Dependence,
    FirstStepError,
    NotStreamableError,
)
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.windows import MAX_STATE_STEPS, sliding_window

_SIZE_DEPENDENT = object()
"""This stands for a slice bound that may depend on the length or the batch size."""


def cut(site: Site) -> Dependence:
    """Stream a slice that takes the last step, crops or subsamples, or cuts other axes."""
    sequence = site.first
    key = _full_key(site, site.probe.listed)
    places = [i for i, item in enumerate(key) if item is not None]
    place = places[sequence.axis]
    site.align()
    if key[place] in (-1, slice(-1, None, 1)) and sequence.merged_from is None:
        return site.last_step()
    if not isinstance(key[place], slice):
        raise FirstStepError if key[place] == 0 else NotStreamableError
    stride = _crop(site, key[place])
    timing = sliding_window(site, 1, stride)
    fixed = _full_key(
        site,
        lambda value: [_SIZE_DEPENDENT if n is None else n for n in site.probe.fixed_values(value)],
    )
    for at, size in zip(places, site.shape, strict=True):
        if at == place or (isinstance(key[at], slice) and key[at].indices(size) == (0, size, 1)):
            key[at] = slice(None, None, stride if at == place else 1)
        elif key[at] != fixed[at]:
            raise NotStreamableError(
                "cuts another axis at a place that depends on the input's size"
            )
    # The new slice has constant bounds, so it no longer reads the length.
    site.edits.append(lambda editor: editor.replace_node(editor.input(0)[tuple(key)]))
    return site.with_timing(timing, sum(not isinstance(item, int) for item in key[:place]))


def _crop(site: Site, steps: slice) -> int:
    """Update the operand's timing for a slice of the time axis, and return the slice's stride.

    Steps that are cut off the start become warm-up. To cut steps off the end, the stream is
    delayed.
    """
    length = site.shape[site.first.axis]
    start, stop, stride = steps.indices(length)
    if stride < 0:
        raise NotStreamableError(BACKWARDS)
    is_from_the_end = steps.start is not None and steps.start < 0
    if max(start, length - stop, stride) > MAX_STATE_STEPS or is_from_the_end or stop <= start:
        raise NotStreamableError
    if start or stop < length or stride > 1:
        site.require_separate_time_axis()
    site.delay(0, length - stop - site.first.timing.delay)
    timing = site.first.timing
    timing = replace(
        timing, lag=timing.lag + start, shortfall=timing.shortfall + start + length - stop
    )
    site.sequences[0] = site.with_timing(timing)
    return stride


def _full_key(site: Site, numbers: Callable[[Value], list[Any]]) -> list[Any]:
    """Return the slice as a numpy index with an entry for each axis. `numbers` reads the bounds."""
    bounds = [numbers(value) for value in site.node.inputs[1:]]
    if site.node.op == "Slice":
        return [
            slice(
                start,
                _SIZE_DEPENDENT if _SIZE_DEPENDENT in (start, n) else None if n < 0 else start + n,
                1,
            )
            for start, n in zip(*bounds, strict=True)
        ]
    key = list(slice_key(site.node, *bounds))
    at = key.index(...) if ... in key else len(key)
    taken = sum(each not in (None, ...) for each in key)
    key[at : at + 1] = [slice(None, None, 1)] * (len(site.shape) - taken)
    return key
