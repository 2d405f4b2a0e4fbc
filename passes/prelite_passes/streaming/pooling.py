"""Pooling over time. Its padding is left out of each window, so zeros cannot stand for it."""

from collections.abc import Sequence

from prelite_passes.ir import Builder, DType, Node, Type, Value
from prelite_passes.streaming import windows
from prelite_passes.streaming.memory import Memory
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.timing import TangledError, Timed


def pool(site: Site) -> Timed:
    node, axis, rank = site.node, site.first.axis, len(site.shape)
    if axis == 0:
        site.align()
        return site.first
    windows.need_channels_last(site)
    if node.attrs["padding"] == "EXPLICIT":
        raise TangledError("has explicit padding")
    sizes, strides = node.attrs["ksize"], node.attrs["strides"]
    amounts, span, stride = windows.padding(site, sizes), sizes[axis], strides[axis]
    before, after = amounts.pop(axis)
    flags: list[Value] = []
    if before:
        site.align()
        site.silence_warm_up()
        lag = site.first.clock.lag
        past = windows.past_steps(lag, span, stride, before)

        def mark_padding(memory: Memory) -> None:
            is_real = memory.real_steps(node.inputs[0], axis, lag, past)
            read = memory.sliced(is_real, 0, 0, max(0, span - stride) - past)
            flags.append(memory.along(read, axis, rank))

        site.edits.append(mark_padding)
    clock = windows.slide(site, span, stride, before, after)

    def rebuild(memory: Memory) -> None:
        b, steps = memory.builder, node.inputs[0]
        axes = [axis] if flags or any(map(any, amounts)) else range(rank)
        pooled = _without_padding(b, node, axis, *flags) if flags else _pooled(b, node, steps, axes)
        rest = [at for at in range(rank) if at not in axes and max(sizes[at], strides[at]) > 1]
        if rest:
            pooled = _pooled(b, node, pooled, rest, node.attrs["padding"])
        memory.rewriter.replace(node, [pooled])

    if node.attrs["padding"] == "SAME":
        site.edits.append(rebuild)
    return site.with_clock(clock)


def _pooled(
    b: Builder, node: Node, value: Value, axes: Sequence[int], padding: str = "VALID"
) -> Value:
    attrs = {
        key: tuple(size if at in axes else 1 for at, size in enumerate(node.attrs[key]))
        for key in ("ksize", "strides")
    }
    return b.node(node.op, [value], [Type(value.type.dtype)], padding=padding, **attrs).output


def _without_padding(b: Builder, node: Node, axis: int, is_real: Value) -> Value:
    steps, dtype = node.inputs[0], node.output.type.dtype
    assert isinstance(dtype, DType)
    if node.op.startswith("Max"):
        # Unlike an infinity, the smallest step leaves a quantized range as it is.
        smallest = b.op("Min", steps, [axis], keep_dims=True)
        return _pooled(b, node, b.op("SelectV2", is_real, steps, smallest, to=dtype), [axis])
    share = _pooled(b, node, b.op("Cast", is_real, to=dtype), [axis])
    share = b.op("Maximum", share, 1 / node.attrs["ksize"][axis])
    return b.op("RealDiv", _pooled(b, node, steps, [axis]), share)
