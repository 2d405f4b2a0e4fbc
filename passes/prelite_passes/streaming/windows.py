"""Ops that read several steps at once: convolutions, framing, and their padding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from prelite_passes.ir import Array, Node, Value
from prelite_passes.streaming.memory import Memory
from prelite_passes.streaming.probe import Probe
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.timing import Clock, TangledError, Timed

MOST_STEPS = 1 << 16
"""That one state may hold."""


def pad(site: Site) -> Timed:
    """Its zeros are left to the next window, whose state starts as zeros."""
    node, probe = site.node, site.probe
    amounts = np.reshape(probe.listed(node.inputs[1]), (-1, 2)).tolist()
    before, after = amounts[site.first.axis]
    if before and (
        node.op == "MirrorPad" or any(v for x in node.inputs[2:] for v in probe.listed(x))
    ):
        raise TangledError("pads the signal's start with something other than zeros")
    fixed = probe.fixed(node.inputs[1])
    fixed[2 * site.first.axis + 1] = after  # The stream never gets as far as the end.
    if max(before, after) > MOST_STEPS or [n or 0 for n in fixed] != np.ravel(amounts).tolist():
        raise TangledError("pads by an amount that depends on the signal's length")
    site.align()
    if before:
        site.need_own_axis()
        site.silence_warm_up()
    amounts[site.first.axis] = [0, 0]
    site.set_input(1, amounts)
    clock = site.first.clock
    clock = replace(clock, lag=clock.lag - before, short=clock.short - before - after)
    return site.with_clock(clock.anchored_at(node) if before or after else clock)


def convolution(site: Site) -> Timed:
    node, axis = site.node, site.first.axis
    if axis == 0:
        site.align()
        return site.first
    need_channels_last(site)
    sizes = (1, *site.probe.shape(node.inputs[1])[:-2], 1)
    dilations = node.attrs.get("dilations") or [1] * len(sizes)
    spans = [(size - 1) * each + 1 for size, each in zip(sizes, dilations, strict=True)]
    amounts = padding(site, spans)
    before, after = amounts[axis]
    if before:
        site.silence_warm_up()
    clock = slide(site, spans[axis], node.attrs["strides"][axis], before, after)
    amounts[axis] = [0, 0]

    def drop_padding(memory: Memory) -> None:
        if any(map(any, amounts)):
            node.inputs[0] = memory.builder.op("Pad", node.inputs[0], np.array(amounts, np.int32))
        node.attrs = node.attrs.without("explicit_paddings")
        node.attrs["padding"] = "VALID"

    if before or after or spans[axis] > 1:
        site.edits.append(drop_padding)
    return site.with_clock(clock)


def need_channels_last(site: Site) -> None:
    layout = site.node.attrs.get("data_format", "NHWC")
    if site.first.axis == len(site.shape) - 1 or layout not in ("NHWC", "NDHWC"):
        raise TangledError("takes the steps as its channels, or has its channels first")


def padding(site: Site, spans: Sequence[int]) -> list[list[int]]:
    attrs = site.node.attrs
    if attrs["padding"] == "EXPLICIT":
        return list(np.reshape(attrs["explicit_paddings"], (-1, 2)).tolist())
    totals = (
        max(0, span - (size % stride or stride)) * (attrs["padding"] == "SAME")
        for size, span, stride in zip(site.shape, spans, attrs["strides"], strict=True)
    )
    return [[total // 2, total - total // 2] for total in totals]


def past_steps(lag: int, span: int, stride: int, before: int) -> int:
    """The fewest with which each call's first window is one of the model's."""
    past = max(0, span - stride, before - lag)
    return past + (before - lag - past) % stride


def slide(site: Site, span: int, stride: int, before: int = 0, after: int = 0) -> Clock:
    position, axis, clock = site.position, site.first.axis, site.first.clock
    past = past_steps(clock.lag, span, stride, before)
    if past:
        site.need_own_axis()
        site.edits.append(lambda memory: memory.with_past(position, axis, past))
    if unread := past - max(0, span - stride):
        site.edits.append(lambda memory: memory.cut(position, axis, 0, -unread))
    return Clock(
        clock.rate / stride,
        (past + clock.lag - before) // stride,
        -((before + after - span - clock.short) // stride + 1),
        clock.history + past / clock.rate,
        (clock.anchored_at(site.node) if before or after else clock).anchor,
    )


def frames(site: Site) -> Timed:
    """A gather of evenly spaced runs of steps, as `tf.signal.frame` writes it."""
    node, axis = site.node, site.first.axis
    indices = _evaluate(node.inputs[1], site.probe)
    if indices.ndim != 2 or not indices.size or node.attrs.get("batch_dims"):
        raise TangledError("picks steps by their position")
    count, span = indices.shape
    hop = int(indices[1, 0]) if count > 1 else 1
    expected = np.arange(count)[:, None] * hop + np.arange(span)
    if (
        hop < 1
        or not np.array_equal(indices, expected)
        or count != (site.shape[axis] - span) // hop + 1
    ):
        raise TangledError("picks steps by their position")
    clock = slide(site, span, hop)

    def select(memory: Memory) -> None:
        b = memory.builder
        end = b.op("Sub", memory.size(node.inputs[0], axis), span - 1, shape=())
        starts = b.op("ExpandDims", b.op("Range", 0, end, hop), 1)
        node.inputs[1] = b.op("AddV2", starts, np.arange(span, dtype=np.int32))

    site.edits.append(select)
    return site.with_clock(clock)


def _evaluate(value: Value, probe: Probe) -> Array:
    """The analysis follows only short vectors, and a table of frames is long."""
    if (known := probe.facts[value].array) is not None:
        return known
    op = value.node.op
    if op not in ("Range", "Reshape", "Mul", "AddV2"):
        raise TangledError("picks steps by their position")
    operands = [_evaluate(each, probe) for each in value.node.inputs]
    if op == "Range":
        return np.arange(*map(int, operands))
    left, right = operands
    return np.asarray({"Reshape": np.reshape, "Mul": np.multiply, "AddV2": np.add}[op](left, right))  # type: ignore[operator]


def transposed_convolution(site: Site) -> Timed:
    """The past steps give again what they add to the new outputs."""
    node, axis, probe = site.node, site.first.axis, site.probe
    if axis == 0:
        site.align()
        site.edits.append(lambda memory: _size_for_batch(node, probe, memory))
        return site.first
    is_plain = node.attrs["padding"] != "EXPLICIT" and max(node.attrs.get("dilations") or [1]) == 1
    if site.position != 2 or axis not in (1, 2) or not is_plain:
        raise TangledError
    span, stride = probe.shape(node.inputs[1])[axis - 1], node.attrs["strides"][axis]
    overlap, is_same = max(0, span - stride), node.attrs["padding"] == "SAME"
    tail, crop = (0, overlap // 2) if is_same else (overlap, 0)
    shape = probe.shape(node.output)
    if shape[axis] != site.shape[axis] * stride + tail:
        raise TangledError("pads its output")
    site.need_own_axis()
    site.align()
    if overlap:
        site.silence_warm_up()
    past = math.ceil(overlap / stride)

    def rebuild(memory: Memory) -> None:
        memory.with_past(2, axis, past)
        b, steps = memory.builder, node.inputs[2]
        length = b.op("AddV2", b.op("Mul", memory.size(steps, axis), stride), tail, shape=())
        sizes: list[Value | int] = [memory.size(steps, 0), *shape[1:]]
        sizes[axis] = length
        attrs = {key: node.attrs[key] for key in ("strides", "padding")}
        operands = b.vector(sizes), node.inputs[1], steps
        whole = b.node(node.op, operands, [steps.type.with_shape(None)], **attrs).output
        new = memory.sliced(whole, axis, past * stride - crop, -(tail + crop))
        memory.rewriter.replace(node, [new])

    site.edits.append(rebuild)
    clock = site.first.clock
    clock = replace(clock, history=clock.history + past / clock.rate).scaled(Fraction(stride))
    clock = replace(clock, lag=clock.lag + crop, short=clock.short - tail)
    return site.with_clock(clock.anchored_at(node) if overlap else clock)


def _size_for_batch(node: Node, probe: Probe, memory: Memory) -> None:
    rows = memory.size(node.inputs[2], 0)
    node.inputs[0] = memory.builder.vector([rows, *probe.shape(node.output)[1:]])
