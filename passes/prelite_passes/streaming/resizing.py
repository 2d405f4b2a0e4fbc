"""These are the streaming rules for image resizing, where time is the batch, height or width."""

from fractions import Fraction

from prelite_passes.rewrite.expr import Size
from prelite_passes.streaming.dependence import NotStreamableError, PerStep
from prelite_passes.streaming.editor import NodeEditor
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.windows import require_channels_last


def resize(site: Site) -> PerStep:
    """Stream a resize that keeps the number of steps, or repeats each step equally often."""
    node, axis = site.node, site.first.axis
    site.align()
    if axis == 0:
        return site.first
    require_channels_last(site)
    shape = site.probe.shape(node.output)
    factor, rest = divmod(shape[axis], site.shape[axis])
    repeats = node.op == "ResizeNearestNeighbor" and not node.attrs.get("align_corners")
    if rest or not (factor == 1 or repeats):
        raise NotStreamableError("interpolates between steps")
    if site.probe.fixed_values(node.inputs[1])[axis - 1] and not site.probe.steps:
        raise NotStreamableError("stretches the signal to a fixed length")

    def set_size(editor: NodeEditor) -> None:
        sizes: list[Size] = list(shape)
        sizes[axis] = editor.input(0).size(axis) * factor
        editor.set_input(1, sizes[1:3])

    site.edits.append(set_size)
    return site.change_rate(Fraction(factor))


def shuffle_pixels(site: Site) -> PerStep:
    """Stream DepthToSpace or SpaceToDepth, which scales the number of steps by its block size."""
    site.align()
    if site.first.axis == 0:
        return site.first
    require_channels_last(site)
    block = Fraction(site.node.attrs["block_size"])
    return site.change_rate(block if site.node.op == "DepthToSpace" else 1 / block)
