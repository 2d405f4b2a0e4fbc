"""This is the streaming rule for pooling.

Pooling ignores its padding instead of reading it as zeros, so the stream has to mask those steps.
"""

from collections.abc import Sequence

from prelite_passes.ir import Builder, DType, Node, Type, Value
from prelite_passes.streaming import windows
from prelite_passes.streaming.dependence import NotStreamableError, PerStep
from prelite_passes.streaming.editor import NodeEditor
from prelite_passes.streaming.site import Site


def pool(site: Site) -> PerStep:
    """Stream a max or average pooling, by keeping the past steps that its window covers."""
    node, axis, rank = site.node, site.first.axis, len(site.shape)
    if axis == 0:
        site.align()
        return site.first
    windows.require_channels_last(site)
    if node.attrs["padding"] == "EXPLICIT":
        raise NotStreamableError("has explicit padding")
    sizes, strides = node.attrs["ksize"], node.attrs["strides"]
    amounts, span, stride = windows.padding(site, sizes), sizes[axis], strides[axis]
    before, after = amounts.pop(axis)
    masks: list[Value] = []
    if before:
        site.align()
        site.zero_warm_up()
        lag = site.first.timing.lag
        past = windows.past_steps(lag, span, stride, before)

        def mark_padding(editor: NodeEditor) -> None:
            is_valid = editor.valid_steps(node.inputs[0], axis, lag, past)
            read = editor.sliced(is_valid, 0, 0, max(0, span - stride) - past)
            masks.append(editor.along(read, axis, rank))

        site.edits.append(mark_padding)
    timing = windows.sliding_window(site, span, stride, before, after)

    def rebuild(editor: NodeEditor) -> None:
        b, steps = editor.builder, node.inputs[0]
        axes = [axis] if masks or any(map(any, amounts)) else range(rank)
        pooled = _without_padding(b, node, axis, *masks) if masks else _pooled(b, node, steps, axes)
        rest = [at for at in range(rank) if at not in axes and max(sizes[at], strides[at]) > 1]
        if rest:
            pooled = _pooled(b, node, pooled, rest, node.attrs["padding"])
        editor.rewriter.replace(node, [pooled])

    if node.attrs["padding"] == "SAME":
        site.edits.append(rebuild)
    return site.with_timing(timing)


def _pooled(
    b: Builder, node: Node, value: Value, axes: Sequence[int], padding: str = "VALID"
) -> Value:
    """Apply the node's pooling to `value` along these axes only."""
    attrs = {
        key: tuple(size if at in axes else 1 for at, size in enumerate(node.attrs[key]))
        for key in ("ksize", "strides")
    }
    return b.node(node.op, [value], [Type(value.type.dtype)], padding=padding, **attrs).output


def _without_padding(b: Builder, node: Node, axis: int, is_valid: Value) -> Value:
    """Pool along the time axis, and ignore the steps at which `is_valid` is false."""
    steps, dtype = node.inputs[0], node.output.type.dtype
    assert isinstance(dtype, DType)
    if node.op.startswith("Max"):
        # Padding becomes the minimum, because minus infinity would ruin the quantized range.
        smallest = b.op("Min", steps, [axis], keep_dims=True)
        return _pooled(b, node, b.op("SelectV2", is_valid, steps, smallest, to=dtype), [axis])
    valid_fraction = _pooled(b, node, b.op("Cast", is_valid, to=dtype), [axis])
    valid_fraction = b.op("Maximum", valid_fraction, 1 / node.attrs["ksize"][axis])
    return b.op("RealDiv", _pooled(b, node, steps, [axis]), valid_fraction)
