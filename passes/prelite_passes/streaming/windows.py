"""These are the streaming rules for convolutions, framing and padding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from prelite_passes.streaming.dependence import NotStreamableError, PerStep, Timing
from prelite_passes.streaming.editor import NodeEditor, sliced
from prelite_passes.streaming.frame_indices import index_strides
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.sizes import fixed

MAX_STATE_STEPS = 1 << 16
"""One state may hold at most this many steps."""
_NOT_FRAMES = "gathers steps that are not evenly spaced frames"


def pad(site: Site) -> PerStep:
    """Stream a Pad by omitting its zeros in time. The next window's initial state supplies them."""
    node, sizes = site.node, site.sizes
    numbers = fixed(sizes.listed(node.inputs[1]), "pads by an amount")
    amounts = np.reshape(numbers, (-1, 2)).tolist()
    before, after = amounts[site.first.axis]
    if before and (
        node.op == "MirrorPad" or any(v for x in node.inputs[2:] for v in sizes.listed(x))
    ):
        raise NotStreamableError("pads the signal's start with something other than zeros")
    if max(before, after) > MAX_STATE_STEPS:
        raise NotStreamableError(f"pads by more than {MAX_STATE_STEPS:,} steps")
    site.align()
    if before:
        site.require_separate_time_axis()
        site.zero_warm_up()
    amounts[site.first.axis] = [0, 0]
    site.set_input(1, amounts)
    timing = site.first.timing
    timing = replace(timing, lag=timing.lag - before, shortfall=timing.shortfall - before - after)
    return site.with_timing(timing.with_boundary_op(node) if before or after else timing)


def convolution(site: Site) -> PerStep:
    """Stream a convolution, by keeping the past steps that its kernel covers."""
    node, axis = site.node, site.first.axis
    if axis == 0:
        site.align()
        return site.first
    require_channels_last(site)
    sizes = (1, *_kernel_sizes(site), 1)
    dilations = node.attrs.get("dilations") or [1] * len(sizes)
    spans = [(size - 1) * each + 1 for size, each in zip(sizes, dilations, strict=True)]
    amounts = padding(site, spans)
    before, after = amounts[axis]
    if before:
        site.zero_warm_up()
    timing = sliding_window(site, spans[axis], node.attrs["strides"][axis], before, after)
    amounts[axis] = [0, 0]

    def drop_padding(editor: NodeEditor) -> None:
        if any(map(any, amounts)):
            editor.set_input(0, editor.builder.op("Pad", editor.input(0), amounts))
        node.attrs = node.attrs.without("explicit_paddings")
        node.attrs["padding"] = "VALID"

    if before or after or spans[axis] > 1:
        site.edits.append(drop_padding)
    return site.with_timing(timing)


def _kernel_sizes(site: Site) -> list[int]:
    return fixed(site.sizes.shape(site.node.inputs[1])[:-2], "has a kernel of a size")


def require_channels_last(site: Site) -> None:
    """Refuse the op unless its last axis holds the channels and is not the time axis."""
    layout = site.node.attrs.get("data_format", "NHWC")
    if site.first.axis == site.rank - 1 or layout not in ("NHWC", "NDHWC"):
        raise NotStreamableError("has the time axis as its channels, or has its channels first")


def padding(site: Site, spans: Sequence[int]) -> list[list[int]]:
    """Return the op's padding before and after each axis, for windows of these spans."""
    attrs = site.node.attrs
    if attrs["padding"] == "EXPLICIT":
        return list(np.reshape(attrs["explicit_paddings"], (-1, 2)).tolist())
    if attrs["padding"] == "VALID":
        return [[0, 0] for _ in spans]
    strides = attrs["strides"]
    remainders = (size % stride for size, stride in zip(site.shape, strides, strict=True))
    axes = zip(fixed(remainders, "pads by an amount"), spans, strides, strict=True)
    totals = (max(0, span - (remainder or stride)) for remainder, span, stride in axes)
    return [[total // 2, total - total // 2] for total in totals]


def past_steps(lag: int, span: int, stride: int, before: int) -> int:
    """Return the fewest past steps with which a chunk's first window is one of the model's."""
    past = max(0, span - stride, before - lag)
    return past + (before - lag - past) % stride


def sliding_window(site: Site, span: int, stride: int, before: int = 0, after: int = 0) -> Timing:
    """Prepend the past steps that a sliding window needs, and return its result's timing.

    `before` and `after` are the model's padding along the time axis.
    """
    position, axis, timing = site.position, site.first.axis, site.first.timing
    past = past_steps(timing.lag, span, stride, before)
    if past:
        site.require_separate_time_axis()
        site.prepend_past(position, past)
    if unread := past - max(0, span - stride):
        site.edits.append(lambda editor: editor.cut(position, axis, 0, -unread))
    return Timing(
        rate=timing.rate / stride,
        lag=(past + timing.lag - before) // stride,
        shortfall=-((before + after - span - timing.shortfall) // stride + 1),
        history=timing.history + past / timing.rate,
        boundary_op=(timing.with_boundary_op(site.node) if before or after else timing).boundary_op,
    )


def frames(site: Site) -> PerStep:
    """Stream a gather of evenly spaced runs of steps, which is how `tf.signal.frame` is written."""
    node, axis = site.node, site.first.axis
    strides, shape = index_strides(node.inputs[1], site.sizes), site.sizes.shape(node.inputs[1])
    if strides is None or len(shape) != 2 or node.attrs.get("batch_dims"):
        raise NotStreamableError(_NOT_FRAMES)
    count, (span,) = shape[0], fixed(shape[1:], "gathers frames of a size")
    hop = 1 if count == 1 else strides[0]
    is_contiguous = span == 1 or strides[1] == 1
    if hop < 1 or not is_contiguous or count != (site.shape[axis] - span) // hop + 1:
        raise NotStreamableError(_NOT_FRAMES)
    timing = sliding_window(site, span, hop)

    def select(editor: NodeEditor) -> None:
        b = editor.builder
        starts = b.op("Range", 0, editor.input(0).size(axis) - (span - 1), hop)
        editor.set_input(1, b.expand(starts, 1) + np.arange(span))

    site.edits.append(select)
    return site.with_timing(timing)


def transposed_convolution(site: Site) -> PerStep:
    """Stream a transposed convolution, by recomputing what past steps add to the new outputs."""
    node, axis = site.node, site.first.axis
    result_sizes = site.result_sizes(axis)

    def set_batch_size(editor: NodeEditor) -> None:
        editor.set_input(0, [editor.input(2).size(0), *result_sizes(editor)[1:]])

    if axis == 0:
        site.align()
        site.edits.append(set_batch_size)
        return site.first
    is_plain = node.attrs["padding"] != "EXPLICIT" and max(node.attrs.get("dilations") or [1]) == 1
    if site.position != 2 or axis not in (1, 2) or not is_plain:
        raise NotStreamableError
    span, stride = _kernel_sizes(site)[axis - 1], node.attrs["strides"][axis]
    overlap, is_same = max(0, span - stride), node.attrs["padding"] == "SAME"
    tail, crop = (0, overlap // 2) if is_same else (overlap, 0)
    if site.sizes.shape(node.output)[axis] != site.shape[axis] * stride + tail:
        raise NotStreamableError("pads its output")
    site.require_separate_time_axis()
    site.align()
    if overlap:
        site.zero_warm_up()
    past = math.ceil(overlap / stride)
    site.prepend_past(2, past)

    def rebuild(editor: NodeEditor) -> None:
        steps = editor.input(2)
        sizes = [steps.size(0), *result_sizes(editor)[1:]]
        sizes[axis] = steps.size(axis) * stride + tail
        attrs = {key: node.attrs[key] for key in ("strides", "padding")}
        whole = editor.builder.op(node.op, sizes, editor.input(1), steps, **attrs)
        editor.replace_node(sliced(whole, axis, past * stride - crop, -(tail + crop)))

    site.edits.append(rebuild)
    timing = site.first.timing
    timing = replace(timing, history=timing.history + past / timing.rate).scaled(Fraction(stride))
    timing = replace(timing, lag=timing.lag + crop, shortfall=timing.shortfall - tail)
    return site.with_timing(timing.with_boundary_op(node) if overlap else timing)
