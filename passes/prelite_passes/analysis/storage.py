"""How many bytes a constant takes: when it is stored, and when it is computed from smaller ones."""

import math
from collections.abc import Callable, Sequence

from prelite_passes.analysis.constants import source_of
from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import DType, Node, Value
from prelite_passes.ir.calls import named_functions
from prelite_passes.ops.families import FILLERS

LARGE_BYTES = 32 << 10
"""A smaller constant is always folded, since the ops that would compute it take space and time."""
_WIDEST_CAST = 4
"""A cast from 8 bits makes a constant this many times as large."""


def operands_of_constant(node: Node, analysis: Analysis) -> Sequence[Value] | None:
    """Return the constants from which the node computes its results, or None if it does more."""
    if node.op in FILLERS:
        return ()
    is_computed = node.inputs and not node.regions and not named_functions(node.attrs)
    return node.inputs if is_computed and all(analysis[v].constant for v in node.inputs) else None


def stored_bytes(value: Value, analysis: Analysis) -> int:
    """The size of a value with all its elements. It is 0 if that is not known."""
    dtype, sizes = value.type.dtype, analysis[value].sizes
    if not isinstance(dtype, DType) or sizes is None:
        return 0
    return math.prod(sizes) * (dtype.numpy.itemsize if dtype.numpy else 2)  # numpy lacks bfloat16.


class Storage:
    """The sizes of constants in a file that may compute the nodes for which `computes` holds."""

    def __init__(self, analysis: Analysis, computes: Callable[[Node], bool] = bool) -> None:
        self._analysis = analysis
        self._computes = computes
        self._least: dict[Value, int] = {}

    def stored(self, value: Value) -> int:
        return stored_bytes(value, self._analysis)

    def least(self, value: Value) -> int:
        """The smaller of the value's own size and that of the constants which it comes from."""
        value = source_of(value, self._analysis.module)
        if value not in self._least:
            self._least[value] = size = self.stored(value)
            operands = operands_of_constant(value.node, self._analysis)
            if operands is not None and self._computes(value.node):
                self._least[value] = min(size, sum(map(self.least, set(operands))))
        return self._least[value]

    def grows(self, value: Value) -> bool:
        """Whether storing the value would cost much more than a cast of its sources explains."""
        size = stored_bytes(value, self._analysis)
        return size >= LARGE_BYTES and size > _WIDEST_CAST * self.least(value)
