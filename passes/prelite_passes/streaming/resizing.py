"""These are the streaming rules for image resizing, where time is the batch, height or width."""

from fractions import Fraction

from prelite_passes.ops.formulas import ratio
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
    length = site.sizes.shape(node.output)[axis]
    if isinstance(length, int) and not site.sizes.steps:
        raise NotStreamableError("stretches the signal to a fixed length")
    factor = ratio(length, site.shape[axis])
    repeats = node.op == "ResizeNearestNeighbor" and not node.attrs.get("align_corners")
    if factor is None or factor.denominator > 1 or not (factor == 1 or repeats):
        raise NotStreamableError("interpolates between steps")
    result_sizes = site.result_sizes(axis)

    def set_size(editor: NodeEditor) -> None:
        sizes = result_sizes(editor)
        sizes[axis] = editor.input(0).size(axis) * factor.numerator
        editor.set_input(1, sizes[1:3])

    site.edits.append(set_size)
    return site.change_rate(factor)


def shuffle_pixels(site: Site) -> PerStep:
    """Stream DepthToSpace or SpaceToDepth, which scales the number of steps by its block size."""
    site.align()
    if site.first.axis == 0:
        return site.first
    require_channels_last(site)
    block = Fraction(site.node.attrs["block_size"])
    return site.change_rate(block if site.node.op == "DepthToSpace" else 1 / block)
