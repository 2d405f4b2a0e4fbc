"""What an op tells about the values that make sense for its operands."""

from prelite_passes.ir import Node
from prelite_passes.ir.opcodes import IDENTITIES

KEEP_VALUES = IDENTITIES | {
    *("Cast", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "Slice", "Transpose"),
    *("Unpack", "Pack", "ConcatV2", "Split", "SplitV", "Select", "SelectV2", "EnsureShape"),
    *("ReverseV2", "TensorListFromTensor", "TensorListGetItem"),
}
"""Their results hold their operands' values, so what suits the one suits the other."""


def index_operand(node: Node) -> int:
    """Where an op that picks from a table has its indices."""
    return 0 if node.op == "OneHot" else 1
