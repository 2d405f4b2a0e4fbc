"""What an op tells about the values that make sense for its operands."""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.ir import Node, Shape
from prelite_passes.ir.opcodes import IDENTITIES, IFS
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ops.facts import Dim, Fact
from prelite_passes.ops.tfl import named, tensorflow_op, with_counterparts

_KEEP_VALUES = IDENTITIES | {
    *("Cast", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "Slice", "Transpose"),
    *("Unpack", "Pack", "ConcatV2", "Split", "SplitV", "Select", "SelectV2", "EnsureShape"),
    *("ReverseV2", "TensorListFromTensor", "TensorListGetItem", "Tile", "BroadcastTo"),
}
KEEP_VALUES = frozenset({*with_counterparts(_KEEP_VALUES), opcodes.QUANTIZE, opcodes.DEQUANTIZE})
"""The ops whose results hold their operands' values, so that the same values suit both."""


_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Dilation2D")
_POOLS = ("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D", "MaxPoolWithArgmax")
_RESIZES = ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea")
_ON_PICTURES = {*_RESIZES, "LRN", "SpaceToDepth", "DepthToSpace", "CropAndResize"} | named(
    "average_pool_2d max_pool_2d resize_bilinear resize_nearest_neighbor"
)
_SCATTERS_INTO_OPERAND = ("TensorScatter", "ResourceScatterNd")


@dataclass(frozen=True)
class Window:
    size: int
    stride: int
    shrinks: bool
    """Whether the op has no padding, so that its result is shorter than its operand."""


@dataclass(frozen=True)
class IndexRange:
    """The valid values are those from `low` to `size - less`."""

    size: Dim
    less: Dim = 1
    low: int = 0


def index_ranges(node: Node, position: int, facts: Sequence[Fact]) -> list[IndexRange | None]:
    """The values that an operand may have, if it is an index, a start or a length.

    An operand that holds one value for each of several axes gets one entry for each.
    """
    op, attrs = tensorflow_op(node), node.attrs
    dims = (facts[0].target or facts[0]).dims or ()

    def along(axis: object, less: int = 1, low: int = 0) -> list[IndexRange | None]:
        if isinstance(axis, int) and -len(dims) <= axis < len(dims):
            return [IndexRange(dims[axis], less, low)]
        return []

    def up_to(sizes: Sequence[Dim | None] | None) -> list[IndexRange | None]:
        return [None if size is None else IndexRange(size) for size in sizes or ()]

    def leaving(sizes: Sequence[Dim | None] | None) -> list[IndexRange | None]:
        pairs = zip(dims, sizes or [None] * len(dims), strict=False)
        return [IndexRange(dim, 1 if size in (None, -1) else size or 0) for dim, size in pairs]

    depth = (facts[position].shape or (None,))[-1] or 0
    match op, position:
        case "GatherV2", 1:
            return along(facts[2].scalar() if len(facts) > 2 else attrs.get("axis", 0))
        case ("ResourceGather" | "Gather", 1):
            return along(attrs.get("batch_dims", 0))
        case ("ResourceScatterUpdate" | "ResourceScatterAdd", 1):
            return along(0)
        case "tfl.embedding_lookup", 0:
            return up_to((facts[1].dims or ())[:1])
        case "OneHot", 0:
            return up_to([facts[1].scalar()])
        case _, 1 if op.startswith(("UnsortedSegment", "tfl.unsorted_segment")):
            return up_to([facts[2].scalar()])
        case ("TensorListGetItem" | "TensorListSetItem", 1):
            return up_to([facts[0].items.length if facts[0].items else None])
        case _, 1 if op.endswith("GatherNd") or op.startswith(_SCATTERS_INTO_OPERAND):
            return up_to(dims[:depth])
        case "ScatterNd", 0:
            return up_to((facts[2].listed() or ())[:depth])
        case ("XlaDynamicUpdateSlice" | "tfl.dynamic_update_slice", 2):
            return leaving(facts[1].dims)
        case ("Slice" | "XlaDynamicSlice", 1):
            return leaving(facts[2].listed())
        case "Slice", 2:
            starts = zip(dims, facts[1].listed() or (), strict=False)
            return [IndexRange(dim, start or 0, low=1) for dim, start in starts]
        case "StridedSlice", 1 | 2:
            ignored = attrs.get("begin_mask" if position == 1 else "end_mask", 0)
            less, low = (1, 0) if position == 1 else (0, 1)
            return [
                None if axis is None or ignored >> entry & 1 else IndexRange(dims[axis], less, low)
                for entry, axis in enumerate(sliced_axes(node, depth, len(dims)))
            ]
        case ("ReverseSequence" | "tfl.reverse_sequence", 1):
            return along(attrs.get("seq_dim", 0), less=0, low=1)
        case ("TopKV2" | "tfl.topk_v2", 1):
            return along(-1, less=0, low=1)
    return []


def sliced_axes(node: Node, entries: int, rank: int) -> list[int | None]:
    """The operand's axis that each entry of a StridedSlice's bounds applies to."""
    added, ellipsis = (node.attrs.get(key, 0) for key in ("new_axis_mask", "ellipsis_mask"))
    axes: list[int | None] = []
    axis = 0
    for entry in range(entries):
        if ellipsis >> entry & 1:
            axis = rank - sum(not added >> later & 1 for later in range(entry + 1, entries))
        takes_axis = not (added | ellipsis) >> entry & 1 and 0 <= axis < rank
        axes.append(axis if takes_axis else None)
        axis += takes_axis
    return axes


def needed_shape(node: Node, position: int, facts: Sequence[Fact]) -> Shape:
    """What the op requires of this operand's shape, or None if any rank will do."""
    op, attrs = tensorflow_op(node), node.attrs
    if position:
        return None
    if node.op in IFS or node.op == opcodes.IF:
        return ()
    other = (facts[1].shape or ()) if len(facts) > 1 else ()
    if op in ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3") and len(other) > 1:
        depth = other[-1 if attrs.get("transpose_b") or attrs.get("adj_y") else -2]
        is_transposed = attrs.get("transpose_a") or attrs.get("adj_x")
        return *other[:-2], *((depth, None) if is_transposed else (None, depth))
    if op == "tfl.fully_connected" and other and other[-1] != 1:
        return None, other[-1]
    if op in ("Transpose", "Pad", "PadV2", "MirrorPad") and other and other[0]:
        return (None,) * other[0]
    if op in _CONVOLUTIONS and len(other) > 2:
        channels = other[-1 if op == "Dilation2D" else -2]
    elif op in ("tfl.conv_2d", "tfl.depthwise_conv_2d") and other:
        channels = other[-1] if op == "tfl.conv_2d" else None
    elif op.startswith("FusedBatchNorm") and other:
        channels = other[0]
    elif op in _POOLS or op in _ON_PICTURES:
        channels = None
    else:
        return None
    sizes = (None,) * (3 if "3D" in op else 2)
    is_channels_first = str(attrs.get("data_format", "")).startswith("NC")
    return (None, channels, *sizes) if is_channels_first else (None, *sizes, channels)


def window(node: Node, shapes: Sequence[Shape]) -> Window | None:
    """How an op slides along its first operand, in the axis where it reaches furthest."""
    attrs = node.attrs
    if "stride_w" in attrs and node.op != "tfl.transpose_conv":
        return _tflite_window(node, shapes)
    if node.op in _CONVOLUTIONS and shapes[1]:
        size = max(each or 1 for each in shapes[1][:-2])
        size = (size - 1) * max(attrs.get("dilations") or attrs.get("rates") or (1,)) + 1
    elif node.op in _POOLS and attrs.get("ksize"):
        size = max(attrs["ksize"])
    elif node.op in ("SpaceToDepth", "tfl.space_to_depth") and attrs.get("block_size"):
        return Window(attrs["block_size"], attrs["block_size"], shrinks=False)
    else:
        return None
    return Window(size, max(attrs.get("strides") or (1,)), attrs.get("padding") != "SAME")


def _tflite_window(node: Node, shapes: Sequence[Shape]) -> Window:
    attrs, weights = node.attrs, shapes[1] if len(shapes) > 1 else None
    sizes = (weights or ())[1:3] or (attrs.get("filter_height"), attrs.get("filter_width"))
    dilation = max(attrs.get(f"dilation_{axis}_factor", 1) for axis in "hw")
    stride = max(1, *(attrs.get(f"stride_{axis}", 1) for axis in "hw"))
    size = (max(each or 1 for each in sizes) - 1) * dilation + 1
    return Window(size, stride, attrs.get("padding") != "SAME")
