"""These are the streaming rules for reshapes, and for heads that read the whole window."""

from prelite_passes.ops.formulas import Exact, product, ratio
from prelite_passes.streaming.dependence import (
    Dependence,
    NotStreamable,
    NotStreamableError,
    PerStep,
    Summary,
)
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.windows import MAX_STATE_STEPS


def head(site: Site) -> Summary | NotStreamable:
    """Stream an op that reads all steps at once, by keeping the latest window in a ring buffer."""
    site.require_separate_time_axis()
    site.align()
    position, axis, timing = site.position, site.first.axis, site.first.timing
    length = site.shape[axis]
    if site.sizes.steps is None or not isinstance(length, int):
        raise NotStreamableError(
            "takes all the steps at once, and the model does not fix their number"
        )
    if boundary := timing.boundary_op:
        raise NotStreamableError(
            f"takes the whole window, but {boundary.op} '{boundary.name}' pads or starts from an "
            "initial state at the window's edge. That edge moves with each step, so earlier "
            "results cannot be reused"
        )
    if isinstance(last := site.last_step(), NotStreamable):
        return last
    site.prepend_past(position, length - 1)
    site.edits.append(lambda editor: editor.cut(position, axis, -length, 0))
    return Summary(slides=True, history=last.history + (length - 1) / timing.rate)


def reshape(site: Site, *, is_flatten: bool) -> Dependence:
    """Stream a Reshape that flattens the window, merges batch and time, or regroups steps."""
    site.align()
    node, sequence = site.node, site.first
    before, after = site.shape, site.sizes.shape(node.output)
    is_one_row = after == (before[0], product(before[1:]))
    if is_flatten and is_one_row and sequence.axis and sequence.merged_from is None:
        return head(site)
    result = _merge_with_batch(site, after) or _regroup(site, after)
    result_sizes = site.result_sizes(result.axis)
    site.edits.append(lambda editor: editor.set_input(1, result_sizes(editor)))
    return result


def _merge_with_batch(site: Site, after: tuple[Exact, ...]) -> PerStep | None:
    """Follow a reshape that merges the batch and time axes, keeps them merged or splits them.

    Return None if they are separate both before and after it.
    """
    sequence, before = site.first, site.shape
    if (source := sequence.merged_from) is None:
        merges = sequence.axis < 2 <= len(before) and len(after) > 1
        merges = merges and after[0] in [product(before[:n]) for n in range(2, len(before) + 1)]
        stays_separate = after[:2] == before[:2] or before[1 - sequence.axis :][:1] == (1,)
        if merges and not stays_separate:
            return PerStep(0, site.node.inputs[0], sequence.timing)
        return None
    leading = site.sizes.shape(source)[:2]
    if sequence.axis == 0 and after[:2] == leading:
        return PerStep(site.merged_axes[source], None, sequence.timing)
    if sequence.axis == 0 and after[:1] == before[:1]:
        return sequence
    raise NotStreamableError


def _regroup(site: Site, after: tuple[Exact, ...]) -> PerStep:
    """Follow a reshape that keeps the steps, joins several into one or splits one into several."""
    axis, before = site.first.axis, site.shape
    outer, steps = product(before[:axis]), before[axis]
    places = [at for at in range(len(after)) if product(after[:at]) == outer]
    if not places:
        raise NotStreamableError
    place = axis if steps == 1 and axis in places else places[-1]
    if (factor := ratio(after[place], steps)) is None:
        raise NotStreamableError("regroups the steps in a way that depends on the signal's length")
    if 1 not in (factor.numerator, factor.denominator) or factor.denominator > MAX_STATE_STEPS:
        raise NotStreamableError
    return site.change_rate(factor, place)
