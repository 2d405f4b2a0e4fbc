"""What an op tells about the values that make sense for its operands."""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.ir import Node, Shape
from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ops.tfl import tensorflow_op, with_counterparts

_KEEP_VALUES = IDENTITIES | {
    *("Cast", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "Slice", "Transpose"),
    *("Unpack", "Pack", "ConcatV2", "Split", "SplitV", "Select", "SelectV2", "EnsureShape"),
    *("ReverseV2", "TensorListFromTensor", "TensorListGetItem"),
}
KEEP_VALUES = frozenset({*with_counterparts(_KEEP_VALUES), opcodes.QUANTIZE, opcodes.DEQUANTIZE})
"""Their results hold their operands' values, so what suits the one suits the other."""


_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Dilation2D")
_POOLS = ("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D", "MaxPoolWithArgmax")


@dataclass(frozen=True)
class Window:
    size: int
    stride: int
    shrinks: bool
    """It has no padding."""


def index_operand(node: Node) -> int:
    """Where an op that picks from a table has its indices."""
    return 0 if tensorflow_op(node) in ("OneHot", "tfl.embedding_lookup") else 1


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
