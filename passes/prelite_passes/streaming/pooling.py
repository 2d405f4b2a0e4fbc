"""This is the streaming rule for pooling.

Pooling ignores its padding instead of reading it as zeros, so the stream has to mask those steps.
"""

from collections.abc import Sequence

from prelite_passes.ir import Node
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr
from prelite_passes.streaming import windows
from prelite_passes.streaming.dependence import NotStreamableError, PerStep
from prelite_passes.streaming.editor import NodeEditor, sliced
from prelite_passes.streaming.site import Site


def pool(site: Site) -> PerStep:
    """Stream a max or average pooling, by keeping the past steps that its window covers."""
    node, axis, rank = site.node, site.first.axis, site.rank
    if axis == 0:
        site.align()
        return site.first
    windows.require_channels_last(site)
    if node.attrs["padding"] == "EXPLICIT":
        raise NotStreamableError("has explicit padding")
    sizes, strides = node.attrs["ksize"], node.attrs["strides"]
    amounts, span, stride = windows.padding(site, sizes), sizes[axis], strides[axis]
    before, after = amounts.pop(axis)
    masks: list[Expr] = []
    if before:
        site.align()
        site.zero_warm_up()
        lag = site.first.timing.lag
        past = windows.past_steps(lag, span, stride, before)

        def mark_padding(editor: NodeEditor) -> None:
            is_valid = editor.valid_steps(editor.input(0), axis, lag, past)
            read = sliced(is_valid, 0, 0, max(0, span - stride) - past)
            masks.append(editor.along(read, axis, rank))

        site.edits.append(mark_padding)
    timing = windows.sliding_window(site, span, stride, before, after)

    def rebuild(editor: NodeEditor) -> None:
        b, steps = editor.builder, editor.input(0)
        axes = [axis] if masks or any(map(any, amounts)) else range(rank)
        pooled = _without_padding(b, node, axis, *masks) if masks else _pooled(b, node, steps, axes)
        rest = [at for at in range(rank) if at not in axes and max(sizes[at], strides[at]) > 1]
        if rest:
            pooled = _pooled(b, node, pooled, rest, node.attrs["padding"])
        editor.replace_node(pooled)

    if node.attrs["padding"] == "SAME":
        site.edits.append(rebuild)
    return site.with_timing(timing)


def _pooled(
    b: Builder, node: Node, value: Expr, axes: Sequence[int], padding: str = "VALID"
) -> Expr:
    """Apply the node's pooling to `value` along these axes only."""
    attrs = {
        key: tuple(size if at in axes else 1 for at, size in enumerate(node.attrs[key]))
        for key in ("ksize", "strides")
    }
    return b.op(node.op, value, padding=padding, **attrs)


def _without_padding(b: Builder, node: Node, axis: int, is_valid: Expr) -> Expr:
    """Pool along the time axis, and ignore the steps at which `is_valid` is false."""
    steps = b.wrap(node.inputs[0])
    if node.op.startswith("Max"):
        # Padding becomes the minimum, because minus infinity would ruin the quantized range.
        smallest = b.min(steps, axis, keep=True)
        return _pooled(b, node, b.where(is_valid, steps, smallest), [axis])
    valid_fraction = _pooled(b, node, b.cast(is_valid, steps.dtype), [axis])
    valid_fraction = b.maximum(valid_fraction, 1 / node.attrs["ksize"][axis])
    return _pooled(b, node, steps, [axis]) / valid_fraction
