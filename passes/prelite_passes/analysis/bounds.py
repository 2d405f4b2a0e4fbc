"""The least and the largest value that an integer tensor can hold."""

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import DType, Value
from prelite_passes.ir.types import BOOL

Bounds = tuple[int, int]

_MAX_STEPS = 256
_SELECTIONS = (
    *("Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Tile", "BroadcastTo", "Cast"),
    *("Slice", "StridedSlice", "GatherV2", "GatherNd", "EnsureShape", "ReverseV2", "Unpack"),
)
"""The ops whose results hold only values of their first operand."""
_COMBINATIONS = "Add", "AddV2", "Sub", "Maximum", "Minimum", "FloorMod", "Select", "SelectV2"


def integer_bounds(value: Value, analysis: Analysis) -> Bounds | None:
    """Return the least and the largest value that the tensor can hold, both included.

    The result is None for a tensor that holds neither integers nor Booleans.
    """
    return _Search(analysis).bounds(value)


class _Search:
    """A search for bounds that visits a limited number of nodes.

    Beyond that limit, only a value's type bounds it.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._steps = 0

    def bounds(self, value: Value) -> Bounds | None:
        dtype = value.type.dtype
        if dtype == BOOL:
            return 0, 1
        if not isinstance(dtype, DType) or not dtype.is_integer or dtype.numpy is None:
            return None
        limits = np.iinfo(dtype.numpy)
        self._steps += 1
        is_searched = self._steps <= _MAX_STEPS and value not in self._analysis.module.feeds
        found = self._by_op(value) if is_searched else None
        if found and limits.min <= found[0] <= found[1] <= limits.max:  # Nothing wraps around.
            return found
        return int(limits.min), int(limits.max)

    def _by_op(self, value: Value) -> Bounds | None:
        node, analysis = value.node, self._analysis
        if (array := analysis[value].array) is not None:
            return (int(array.min()), int(array.max())) if array.size else (0, 0)
        if node.op in _SELECTIONS:
            return self.bounds(node.inputs[0])
        if node.op == "Bucketize":
            return 0, len(node.attrs["boundaries"])
        if node.op in ("ArgMax", "ArgMin") or (node.op == "TopKV2" and value.index == 1):
            shape = analysis[node.inputs[0]].shape
            axis = -1 if node.op == "TopKV2" else analysis[node.inputs[1]].scalar()
            if not (shape and isinstance(axis, int) and -len(shape) <= axis < len(shape)):
                return None
            return (0, size - 1) if (size := shape[axis]) else None
        if node.op in _COMBINATIONS:
            x, y = map(self.bounds, node.inputs[-2:])
            return _combined(node.op, x, y) if x and y else None
        return None


def _combined(op: str, x: Bounds, y: Bounds) -> Bounds | None:
    match op:
        case "Add" | "AddV2":
            return x[0] + y[0], x[1] + y[1]
        case "Sub":
            return x[0] - y[1], x[1] - y[0]
        case "Maximum":
            return max(x[0], y[0]), max(x[1], y[1])
        case "Minimum":
            return min(x[0], y[0]), min(x[1], y[1])
        case "FloorMod":
            return (0, y[1] - 1) if y[0] > 0 else None
    return min(x[0], y[0]), max(x[1], y[1])
