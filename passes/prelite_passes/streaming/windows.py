"""These are the streaming rules for convolutions, framing and padding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from prelite_passes.ir import Array, Node, Value
from prelite_passes.rewrite.expr import Size
from prelite_passes.streaming.dependence import NotStreamableError, PerStep, Timing
from prelite_passes.streaming.editor import NodeEditor, sliced
from prelite_passes.streaming.probe import Probe
from prelite_passes.streaming.site import Site

MAX_STATE_STEPS = 1 << 16
"""One state may hold at most this many steps."""


def pad(site: Site) -> PerStep:
    """Stream a Pad by omitting its zeros in time. The next window's initial state supplies them."""
    node, probe = site.node, site.probe
    amounts = np.reshape(probe.listed(node.inputs[1]), (-1, 2)).tolist()
    before, after = amounts[site.first.axis]
    if before and (
        node.op == "MirrorPad" or any(v for x in node.inputs[2:] for v in probe.listed(x))
    ):
        raise NotStreamableError("pads the signal's start with something other than zeros")
    fixed = probe.fixed_values(node.inputs[1])
    fixed[2 * site.first.axis + 1] = after  # A stream never reaches the trailing padding.
    if (
        max(before, after) > MAX_STATE_STEPS
        or [n or 0 for n in fixed] != np.ravel(amounts).tolist()
    ):
        raise NotStreamableError("pads by an amount that depends on the signal's length")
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
    sizes = (1, *site.probe.shape(node.inputs[1])[:-2], 1)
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


def require_channels_last(site: Site) -> None:
    """Refuse the op unless its last axis holds the channels and is not the time axis."""
    layout = site.node.attrs.get("data_format", "NHWC")
    if site.first.axis == len(site.shape) - 1 or layout not in ("NHWC", "NDHWC"):
        raise NotStreamableError("has the time axis as its channels, or has its channels first")


def padding(site: Site, spans: Sequence[int]) -> list[list[int]]:
    """Return the op's padding before and after each axis, for windows of these spans."""
    attrs = site.node.attrs
    if attrs["padding"] == "EXPLICIT":
        return list(np.reshape(attrs["explicit_paddings"], (-1, 2)).tolist())
    totals = (
        max(0, span - (size % stride or stride)) * (attrs["padding"] == "SAME")
        for size, span, stride in zip(site.shape, spans, attrs["strides"], strict=True)
    )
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
        site.edits.append(lambda editor: editor.prepend_past(position, axis, past))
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
    indices = _evaluate(node.inputs[1], site.probe)
    if indices.ndim != 2 or not indices.size or node.attrs.get("batch_dims"):
        raise NotStreamableError("gathers steps that are not evenly spaced frames")
    count, span = indices.shape
    hop = int(indices[1, 0]) if count > 1 else 1
    expected = np.arange(count)[:, None] * hop + np.arange(span)
    if (
        hop < 1
        or not np.array_equal(indices, expected)
        or count != (site.shape[axis] - span) // hop + 1
    ):
        raise NotStreamableError("gathers steps that are not evenly spaced frames")
    timing = sliding_window(site, span, hop)

    def select(editor: NodeEditor) -> None:
        b = editor.builder
        starts = b.op("Range", 0, editor.input(0).size(axis) - (span - 1), hop)
        editor.set_input(1, b.expand(starts, 1) + np.arange(span))

    site.edits.append(select)
    return site.with_timing(timing)


def _evaluate(value: Value, probe: Probe) -> Array:
    """Compute the table of frame indices, which is too long for the analysis to follow."""
    if (known := probe.facts[value].array) is not None:
        return known
    op = value.node.op
    if op not in ("Range", "Reshape", "Mul", "AddV2"):
        raise NotStreamableError("gathers steps that are not evenly spaced frames")
    operands = [_evaluate(each, probe) for each in value.node.inputs]
    if op == "Range":
        return np.arange(*map(int, operands))
    left, right = operands
    return np.asarray({"Reshape": np.reshape, "Mul": np.multiply, "AddV2": np.add}[op](left, right))  # type: ignore[operator]


def transposed_convolution(site: Site) -> PerStep:
    """Stream a transposed convolution, by recomputing what past steps add to the new outputs."""
    node, axis, probe = site.node, site.first.axis, site.probe
    if axis == 0:
        site.align()
        site.edits.append(lambda editor: _size_for_batch(node, probe, editor))
        return site.first
    is_plain = node.attrs["padding"] != "EXPLICIT" and max(node.attrs.get("dilations") or [1]) == 1
    if site.position != 2 or axis not in (1, 2) or not is_plain:
        raise NotStreamableError
    span, stride = probe.shape(node.inputs[1])[axis - 1], node.attrs["strides"][axis]
    overlap, is_same = max(0, span - stride), node.attrs["padding"] == "SAME"
    tail, crop = (0, overlap // 2) if is_same else (overlap, 0)
    shape = probe.shape(node.output)
    if shape[axis] != site.shape[axis] * stride + tail:
        raise NotStreamableError("pads its output")
    site.require_separate_time_axis()
    site.align()
    if overlap:
        site.zero_warm_up()
    past = math.ceil(overlap / stride)

    def rebuild(editor: NodeEditor) -> None:
        editor.prepend_past(2, axis, past)
        steps = editor.input(2)
        sizes: list[Size] = [steps.size(0), *shape[1:]]
        sizes[axis] = steps.size(axis) * stride + tail
        attrs = {key: node.attrs[key] for key in ("strides", "padding")}
        whole = editor.builder.op(node.op, sizes, editor.input(1), steps, **attrs)
        editor.replace_node(sliced(whole, axis, past * stride - crop, -(tail + crop)))

    site.edits.append(rebuild)
    timing = site.first.timing
    timing = replace(timing, history=timing.history + past / timing.rate).scaled(Fraction(stride))
    timing = replace(timing, lag=timing.lag + crop, shortfall=timing.shortfall - tail)
    return site.with_timing(timing.with_boundary_op(node) if overlap else timing)


def _size_for_batch(node: Node, probe: Probe, editor: NodeEditor) -> None:
    """Take the result's batch size from the operand, since the batch is the time axis."""
    editor.set_input(0, [editor.input(2).size(0), *probe.shape(node.output)[1:]])
