"""Ops that change the size of a picture, whose batch, height or width is the time."""

from fractions import Fraction

from prelite_passes.ir import Value
from prelite_passes.streaming.memory import Memory
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.timing import TangledError, Timed
from prelite_passes.streaming.windows import need_channels_last


def resize(site: Site) -> Timed:
    node, axis = site.node, site.first.axis
    site.align()
    if axis == 0:
        return site.first
    need_channels_last(site)
    shape = site.probe.shape(node.output)
    factor, rest = divmod(shape[axis], site.shape[axis])
    repeats = node.op == "ResizeNearestNeighbor" and not node.attrs.get("align_corners")
    if rest or not (factor == 1 or repeats):
        raise TangledError("interpolates between steps")
    if site.probe.fixed(node.inputs[1])[axis - 1] and not site.probe.steps:
        raise TangledError("stretches the signal to a fixed length")

    def set_size(memory: Memory) -> None:
        b = memory.builder
        sizes: list[Value | int] = list(shape)
        sizes[axis] = b.op("Mul", memory.size(node.inputs[0], axis), factor, shape=())
        node.inputs[1] = b.vector(sizes[1:3])

    site.edits.append(set_size)
    return site.at_rate(Fraction(factor))


def shuffle_pixels(site: Site) -> Timed:
    site.align()
    if site.first.axis == 0:
        return site.first
    need_channels_last(site)
    block = Fraction(site.node.attrs["block_size"])
    return site.at_rate(block if site.node.op == "DepthToSpace" else 1 / block)
