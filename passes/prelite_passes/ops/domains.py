"""What an op tells about the values that make sense for its operands."""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.ir import Node, Shape
from prelite_passes.ir.opcodes import IDENTITIES

KEEP_VALUES = IDENTITIES | {
    *("Cast", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "Slice", "Transpose"),
    *("Unpack", "Pack", "ConcatV2", "Split", "SplitV", "Select", "SelectV2", "EnsureShape"),
    *("ReverseV2", "TensorListFromTensor", "TensorListGetItem"),
}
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
    return 0 if node.op == "OneHot" else 1


def window(node: Node, shapes: Sequence[Shape]) -> Window | None:
    """How an op slides along its first operand, in the axis where it reaches furthest."""
    attrs = node.attrs
    if node.op in _CONVOLUTIONS and shapes[1]:
        size = max(each or 1 for each in shapes[1][:-2])
        size = (size - 1) * max(attrs.get("dilations") or attrs.get("rates") or (1,)) + 1
    elif node.op in _POOLS and attrs.get("ksize"):
        size = max(attrs["ksize"])
    elif node.op == "SpaceToDepth":
        return Window(attrs["block_size"], attrs["block_size"], shrinks=False)
    else:
        return None
    return Window(size, max(attrs.get("strides") or (1,)), attrs.get("padding") != "SAME")
