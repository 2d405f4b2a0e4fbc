"""This is the streaming rule for slices."""

from dataclasses import replace

from prelite_passes.ops.formula_rules import slice_bounds
from prelite_passes.streaming.axis_links import full_slice_key
from prelite_passes.streaming.dependence import (
    BACKWARDS,
    Dependence,
    FirstStepError,
    NotStreamableError,
)
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.sizes import fixed
from prelite_passes.streaming.windows import MAX_STATE_STEPS, sliding_window


def cut(site: Site) -> Dependence:
    """Stream a slice that takes the last step, crops or subsamples, or cuts other axes."""
    sequence = site.first
    key = full_slice_key(site.node, site.sizes)
    places = [i for i, item in enumerate(key) if item is not None]
    place = places[sequence.axis]
    site.align()
    if key[place] in (-1, slice(-1, None, 1)) and sequence.merged_from is None:
        return site.last_step()
    if not isinstance(key[place], slice):
        fixed([key[place]], "takes a step at a place")
        raise FirstStepError if key[place] == 0 else NotStreamableError
    stride = _crop(site, key[place])
    timing = sliding_window(site, 1, stride)
    for at, size in zip(places, site.shape, strict=True):
        item = key[at]
        if at == place:
            key[at] = slice(None, None, stride)
        elif isinstance(item, slice) and slice_bounds(item, size) == (0, size) and item.step == 1:
            key[at] = slice(None, None, 1)
        else:
            parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
            fixed(filter(None, parts), "cuts another axis at a place")
    # The new slice has constant bounds, so it no longer reads the length.
    site.edits.append(lambda editor: editor.replace_node(editor.input(0)[tuple(key)]))
    return site.with_timing(timing, sum(not isinstance(item, int) for item in key[:place]))


def _crop(site: Site, steps: slice) -> int:
    """Update the operand's timing for a slice of the time axis, and return the slice's stride.

    Steps that are cut off the start become warm-up. To cut steps off the end, the stream is
    delayed.
    """
    length = site.shape[site.first.axis]
    (stride,) = fixed([steps.step], "has a stride")
    if stride < 0:
        raise NotStreamableError(BACKWARDS)
    if isinstance(steps.start, int) and steps.start < 0:
        raise NotStreamableError
    if (bounds := slice_bounds(steps, length)) is None:
        raise NotStreamableError("cuts off a number of steps that depends on the signal's length")
    start, end = fixed([bounds[0], length - bounds[1]], "cuts off a number of steps")
    is_empty = isinstance(length, int) and start + end >= length
    if max(start, end, stride) > MAX_STATE_STEPS or is_empty:
        raise NotStreamableError
    if start or end or stride > 1:
        site.require_separate_time_axis()
    site.delay(0, end - site.first.timing.delay)
    timing = site.first.timing
    timing = replace(timing, lag=timing.lag + start, shortfall=timing.shortfall + start + end)
    site.sequences[0] = site.with_timing(timing)
    return stride
