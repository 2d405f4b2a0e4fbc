"""The range that an op's result can have, given those of its operands."""

from collections.abc import Callable
from itertools import product

import numpy as np

from prelite_passes.ir import Node, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import COPYING, named
from prelite_passes.quantization.formulas import numpy_function
from prelite_passes.quantization.ranges import range_of

Interval = tuple[float, float]

_EXTREME_AT_THE_ENDS = named("add maximum minimum mul relu sub")


def ends_of(value: Value) -> Interval:
    """Return the value's least and largest number, or infinities if they are not known.

    Unlike in `range_of`, a constant's range need not include 0.
    """
    if (array := tensors.float_array(value)) is not None and array.size:
        return float(array.min()), float(array.max())
    low, high = range_of(value) or (np.nan, np.nan)
    if low <= 0 < high <= np.finfo(np.float32).tiny:  # The calibrator's maximum starts there.
        high = 0
    return (low, high) if low <= high else (-np.inf, np.inf)


def magnitude(value: Value) -> float:
    return max(map(abs, ends_of(value)))


def result_interval(node: Node, ends: Callable[[Value], Interval] = ends_of) -> Interval | None:
    """Return the range that the node's result can have, or None if there is no rule for its op."""
    operands = [ends(each) for each in node.inputs if tensors.is_float(each)]
    if node.op in _EXTREME_AT_THE_ENDS:
        found = numpy_function(node)(*np.array(list(product(*operands))).T)
    elif node.op in COPYING and operands:
        found = np.array([*operands, *[(0, 0)] * (node.op == "tfl.pad")])
    else:
        return None
    return None if np.isnan(found).any() else (float(found.min()), float(found.max()))
