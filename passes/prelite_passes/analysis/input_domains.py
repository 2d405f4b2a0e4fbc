"""Which values make sense for an input, going by what the graph does with it."""

from dataclasses import dataclass

import numpy as np

from prelite_passes.analysis.flow import Readers
from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.interfaces import is_padded_nms
from prelite_passes.ir import Array, Function, Node, Uses, Value
from prelite_passes.ir.calls import callee_name
from prelite_passes.ops.domains import KEEP_VALUES, index_operand
from prelite_passes.ops.tfl import tensorflow_op


@dataclass(frozen=True)
class Domain:
    index_limit: int | None
    """The values index a table of this many rows."""
    mask_value: float | None
    """The graph compares the values with this one, as it does to find padding."""
    holds_boxes: bool = False


@dataclass(frozen=True)
class Scale:
    """The values that a graph's first ops bring to about the range of a standard normal."""

    center: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
    """Each is one number, or one for each channel."""
    is_picture: bool = False
    """The values are from 0 to 255."""


_PICTURE_DIVISORS = (255, 256, 127.5, 128)
_AFFINE = ("Add", "AddV2", "Sub", "Mul", "RealDiv", "BiasAdd")


def domain_of(function: Function, value: Value, analysis: Analysis, readers: Readers) -> Domain:
    uses = list(filter(None, readers.of(function, value, KEEP_VALUES)))
    limits = [
        rows for node, at in uses if at == index_operand(node) and (rows := _rows(node, analysis))
    ]
    masks = [
        other.array
        for node, at in uses
        if tensorflow_op(node) in ("NotEqual", "Equal")
        and at < 2
        and (other := analysis[node.inputs[1 - at]]).sizes == ()
    ]
    numbers = [float(mask) for mask in masks if mask is not None and mask.dtype.kind in "fiu"]
    holds_boxes = any(at == 0 and _suppresses(node, analysis) for node, at in uses)
    return Domain(min(limits, default=None), next(iter(numbers), None), holds_boxes)


def _suppresses(node: Node, analysis: Analysis) -> bool:
    callee = analysis.module.functions.get(callee_name(node) or "")
    is_named = "nonmaxsuppression" in node.op.replace("_", "").lower()
    return is_named or (callee is not None and is_padded_nms(callee))


def scale_of(value: Value, analysis: Analysis, uses: Uses) -> Scale:
    """Follows the input as far as it is only multiplied by constants and added to them."""
    channels = (value.type.shape or (None,))[-1]
    factor, offset = np.ones(1), np.zeros(1)
    while len(readers := {n for n in uses.readers(value) if tensorflow_op(n) != "Shape"}) == 1:
        op = tensorflow_op(node := readers.pop())
        if op in _AFFINE:
            is_first = node.inputs[0] is value
            other = _per_channel(analysis[node.inputs[is_first]].array, channels)
            if other is None or not (is_first or op in ("Add", "AddV2", "Mul")):
                break
            if op in ("Mul", "RealDiv") and not other.all():
                break
            if op in ("Mul", "RealDiv"):
                other = other if op == "Mul" else 1 / other
                factor, offset = factor * other, offset * other
            else:
                offset = offset - other if op == "Sub" else offset + other
        elif node.op not in KEEP_VALUES or op.startswith("Select"):
            break
        if np.isclose(1 / factor[:, None], _PICTURE_DIVISORS, rtol=1e-3).any():
            return Scale((127.5,), (64.0,), is_picture=True)
        value = node.output
    center, deviation = -offset / factor, np.abs(1 / factor)
    if (np.abs(np.log2(deviation)) < 3).all() and (np.abs(center) < 3 * deviation).all():
        return Scale()
    return Scale(tuple(center.tolist()), tuple(deviation.tolist()))


def _per_channel(array: Array | None, channels: int | None) -> Array | None:
    if array is None or not array.size or array.dtype.kind != "f" or not np.isfinite(array).all():
        return None
    if array.size == 1 or array.shape[-1] == array.size == channels:
        return array.astype(float).ravel()
    return None


def _rows(node: Node, analysis: Analysis) -> int | None:
    callee = analysis.module.functions.get(callee_name(node) or "")
    is_lookup = callee is not None and callee.attrs.get("_implements") == "embedding_matmul"
    size = axis = None
    if node.op == "tfl.gather":
        axis = node.attrs.get("axis", 0)
    elif node.op == "tfl.embedding_lookup":
        size = (analysis[node.inputs[1]].dims or (None,))[0]
    elif tensorflow_op(node) == "OneHot":
        size = analysis[node.inputs[1]].scalar()
    elif node.op == "GatherV2":
        axis = analysis[node.inputs[2]].scalar()
    elif node.op in ("ResourceGather", "Gather") or is_lookup:
        axis = node.attrs.get("batch_dims", 0)
    if isinstance(axis, int):
        table = analysis[node.inputs[0]]
        dims = (table.target or table).dims or ()
        size = dims[axis] if -len(dims) <= axis < len(dims) else None
    return size if isinstance(size, int) else None
