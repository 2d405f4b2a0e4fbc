"""The outputs that the GPU back end leaves unwritten.

It merges some ops with the only op that reads them, also if the tensor between them is an output.
"""

from prelite_passes.ir import Function, Node, Uses, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import is_plain, named
from prelite_passes.targets.refused_forms import is_fixed
from prelite_passes.targets.wrong_forms import layout

_WEIGHTED = named("conv_2d depthwise_conv_2d fully_connected transpose_conv")
_TAKING_A_PAD = _WEIGHTED | named("add average_pool_2d max_pool_2d")


def lost_outputs(function: Function) -> list[Value]:
    uses = Uses(function)

    def is_merged(first: Node, value: Value) -> bool:
        if len(readers := uses.readers(value)) != 1:
            return False
        (second,) = readers
        if _keeps_layout(second):
            return second.op != "tfl.reshape" or is_merged(first, second.output)
        if first.op in named("pad padv2"):
            return second.op in _TAKING_A_PAD
        return is_plain(first) and any(
            one.op in _WEIGHTED and _scales_or_shifts_channels(other)
            for one, other in ((first, second), (second, first))
        )

    return [value for value in function.body.results if is_merged(value.node, value)]


def _keeps_layout(node: Node) -> bool:
    """Whether the node is a reshape or a slice that the back end drops, as it keeps the layout."""
    if node.op not in named("reshape slice strided_slice"):
        return False
    return len({layout(tensors.default_shape(x)) for x in (node.inputs[0], node.output)}) == 1


def _scales_or_shifts_channels(node: Node) -> bool:
    shapes = (tensors.default_shape(value) for value in node.inputs if is_fixed(value))
    return node.op in named("add mul") and any(set(shape[:-1]) <= {1} for shape in shapes)
