"""Estimating the spread and the mean of a tensor's channels from the norm that computes it."""

from typing import NamedTuple

import numpy as np

from prelite_passes.ir import Array, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import activation_of, named

_MOVES = named("expand_dims gather reshape slice squeeze strided_slice")
_ARITHMETIC = named("add div mul sub")
_MOST_STEPS = 8
"""How many ops are traced back.

A norm's gain lies 3 ops before its end, and slices, reshapes and a factor may follow.
"""


class Affine(NamedTuple):
    """`gain * z + offset` along the last axis, where z has a mean of 0 and a spread of 1."""

    gain: Array
    offset: Array


def gain_and_offset(value: Value, depth: int) -> Affine:
    """Estimate the gain and the offset of each of the value's `depth` channels.

    What no norm explains gets a gain of 1 and an offset of 0. No result may depend on the estimate
    being right.
    """
    with np.errstate(all="ignore"):
        found = _traced(value, depth, _MOST_STEPS)
    is_usable = np.isfinite(found).all() and found.gain.any()
    return found if is_usable else _unknown(depth)


def _unknown(depth: int) -> Affine:
    return Affine(np.ones(depth), np.zeros(depth))


def _traced(value: Value, depth: int, steps: int) -> Affine:
    node, array = value.node, tensors.float_array(value)
    if array is not None and (array.size == 1 or array.shape[-1:] == (array.size,) == (depth,)):
        return Affine(np.zeros(depth), np.zeros(depth) + array.ravel())
    is_plain = activation_of(node) == "NONE"
    if not (steps and is_plain and node.op in _MOVES | _ARITHMETIC):
        return _unknown(depth)
    x = _traced(node.inputs[0], depth, steps - 1)
    if node.op in _MOVES:
        return x
    y = _traced(node.inputs[1], depth, steps - 1)
    if node.op in ("tfl.add", "tfl.sub"):  # A norm's two terms have the same gain.
        offset = x.offset + y.offset if node.op == "tfl.add" else x.offset - y.offset
        return Affine(np.maximum(x.gain, y.gain), offset)
    if node.op == "tfl.div":
        y = _unknown(depth) if y.gain.any() else Affine(y.gain, 1 / y.offset)
    if x.gain.any() and y.gain.any():  # One of them normalizes the other.
        return Affine(x.gain * y.gain, np.zeros(depth))
    return Affine(x.gain * np.abs(y.offset) + y.gain * np.abs(x.offset), x.offset * y.offset)
