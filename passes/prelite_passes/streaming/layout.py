"""Ops that regroup the steps, and heads that take the model's whole window."""

import math
from fractions import Fraction

from prelite_passes.streaming.memory import Memory
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.timing import LATE, Summary, TangledError, Timed
from prelite_passes.streaming.windows import MOST_STEPS


def head(site: Site) -> Summary:
    """A ring buffer holds the latest window."""
    site.need_own_axis()
    site.align()
    position, axis, clock = site.position, site.first.axis, site.first.clock
    if site.probe.steps is None:
        raise TangledError("takes all the steps at once, and the model does not fix their number")
    if anchor := clock.anchor:
        raise TangledError(
            f"takes the whole window, and {anchor.op} '{anchor.name}' pads or starts afresh at the "
            "window's edge. That edge moves with each step, so no earlier result could be kept"
        )
    need_last_step(site)
    length = site.shape[axis]
    site.edits.append(lambda memory: memory.with_past(position, axis, length - 1))
    site.edits.append(lambda memory: memory.cut(position, axis, -length, 0))
    return Summary(slides=True, history=clock.history + (length - 1) / clock.rate)


def need_last_step(site: Site) -> None:
    if site.first.clock.delay:
        raise TangledError(LATE)


def reshape(site: Site, *, is_flatten: bool) -> Timed | Summary:
    """What is before the time axis stays before it, or else the batch merges with the time."""
    site.align()
    node, timed, before, after = (
        site.node,
        site.first,
        site.shape,
        site.probe.shape(site.node.output),
    )
    is_one_row = after == (before[0], math.prod(before[1:]))
    if is_flatten and is_one_row and timed.axis and timed.merged_from is None:
        return head(site)
    result = _merged(site, after) or _regrouped(site, after)

    def set_sizes(memory: Memory) -> None:
        node.inputs[1] = memory.sizes(node.output, result.axis)

    site.edits.append(set_sizes)
    return result


def _merged(site: Site, after: tuple[int, ...]) -> Timed | None:
    timed, before = site.first, site.shape
    if (source := timed.merged_from) is None:
        merges = timed.axis < 2 <= len(before) and len(after) > 1
        merges = merges and after[0] in [math.prod(before[:n]) for n in range(2, len(before) + 1)]
        is_kept = after[:2] == before[:2] or before[1 - timed.axis :][:1] == (1,)
        if merges and not is_kept:
            return Timed(0, site.node.inputs[0], timed.clock)
        return None
    leading = site.probe.shape(source)[:2]
    if timed.axis == 0 and after[:2] == leading:
        return Timed(site.merged_axes[source], None, timed.clock)
    if timed.axis == 0 and after[:1] == before[:1]:
        return timed
    raise TangledError


def _regrouped(site: Site, after: tuple[int, ...]) -> Timed:
    """Several steps may become one, or one several."""
    axis, before = site.first.axis, site.shape
    outer, steps = math.prod(before[:axis]), before[axis]
    places = [at for at in range(len(after)) if math.prod(after[:at]) == outer]
    if not places:
        raise TangledError
    place = axis if steps == 1 and axis in places else places[-1]
    factor = Fraction(after[place], steps)
    if 1 not in (factor.numerator, factor.denominator) or factor.denominator > MOST_STEPS:
        raise TangledError
    return site.at_rate(factor, place)
