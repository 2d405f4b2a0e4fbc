"""Taking a product that stands before a loop into the loop's cell, as its kernel."""

from dataclasses import replace

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Array, Value
from prelite_passes.recurrent.recurrence import Recurrence


def with_own_kernel(layer: Recurrence, analysis: Analysis) -> Recurrence:
    """Return the layer with the matrix product before its loop folded into its kernel.

    Keras on JAX multiplies all steps by the kernel first, so the cell only picks columns.
    """
    cell, steps, time_major = layer.cell, layer.input, layer.time_major
    if (np.count_nonzero(cell.kernel, axis=0) > 1).any():
        return layer

    def operands(value: Value, op: str) -> list[Value]:
        is_plain = not value.node.controls and value not in analysis.module.feeds
        return value.node.inputs if is_plain and value.node.op == op else []

    def weights(value: Value, rank: int) -> Array | None:
        shape = analysis[value].shape or ()
        array = analysis[value].array if shape[rank - 1 :] == (cell.features,) else None
        return array if array is not None and np.isfinite(array).all() else None

    if (moved := operands(steps, "Transpose")) and analysis[moved[1]].listed() == [1, 0, 2]:
        steps, time_major = moved[0], not time_major
    bias = cell.bias
    if (terms := operands(steps, "AddV2")) and (added := weights(terms[1], 1)) is not None:
        steps, bias = terms[0], bias + added @ cell.kernel
    factors = operands(steps, "BatchMatMulV2")
    if not factors or steps.node.attrs.get("adj_x") or steps.node.attrs.get("adj_y"):
        return layer
    kernel, shape = weights(factors[1], 2), analysis[factors[0]].shape or ()
    if kernel is None or shape[2:] != kernel.shape[:1]:
        return layer
    cell = replace(cell, kernel=kernel @ cell.kernel, bias=bias)
    return replace(layer, cell=cell, input=factors[0], time_major=time_major)
