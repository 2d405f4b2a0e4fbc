"""`reduce_window`: pooling, and cumulative sums and products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from prelite_passes.ir import Node
from prelite_passes.rewrite.rules import Expr, require
from prelite_passes.stablehlo.convolution import is_same_padding
from prelite_passes.stablehlo.elementwise import combined
from prelite_passes.stablehlo.linear import ONE, ZERO, Linear
from prelite_passes.stablehlo.reductions import is_neutral, reducer_of
from prelite_passes.stablehlo.slicing import dilated, padded, unless_zero
from prelite_passes.stablehlo.translator import Translated, Translator, known, translates

MAX_TAPS = 256
"""The most taps, along one axis, of a window that is added or multiplied slice by slice."""
_CUMULATIVE = {"add": "Cumsum", "multiply": "Cumprod"}


@translates("reduce_window", "dynamic_reduce_window")
def reduce_window(t: Translator, node: Node) -> Translated:
    require(len(node.outputs) == 1, "the StableHLO op 'reduce_window' has several results")
    b, (x, start) = t.b, map(t.dense, node.inputs[:2])
    name, lengths = reducer_of(node, x.dtype), t.parameter(node, "window_dimensions", 2)
    strides, spacing, dilations = (
        known(t.parameter(node, key, position), "a window's stride or dilation")
        for position, key in enumerate(("window_strides", "base_dilations", "window_dilations"), 3)
    )
    amounts = t.parameter(node, "padding", 6)
    is_stated = all((strides, spacing, dilations, amounts)) or not x.rank
    require(is_stated, "its 'reduce_window' leaves out its strides, dilations or padding")
    lows, highs, is_plain = amounts[::2], amounts[1::2], is_neutral(name, start)
    x = dilated(t, x, [each - 1 for each in spacing], unless_zero(start))
    long = [axis for axis in range(x.rank) if (lengths[axis], lows[axis], highs[axis]) != _UNIT]
    if name in _CUMULATIVE and is_plain and len(long) == 1 and {*strides, *dilations} == {1}:
        (axis,), size = long, t.sizes(x)[long[0]]
        if lengths[axis] == size and {lows[axis], highs[axis]} == {ZERO, size - 1}:
            return b.op(_CUMULATIVE[name], x, axis, reverse=lows[axis] == ZERO)
    taps = known(lengths, "the length of a window")
    is_pool = is_plain and x.dtype.is_floating and name != "multiply" and set(dilations) == {1}
    if is_pool and (layout := _pool_layout(taps, strides)) is not None:
        if name == "minimum":
            return -_pooled(t, "maximum", -x, layout, taps, strides, lows, highs)
        return _pooled(t, name, x, layout, taps, strides, lows, highs)
    x = padded(t, x, lows, highs, unless_zero(start))
    for axis, steps in enumerate(zip(taps, strides, dilations, strict=True)):
        x = _by_slices(t, name, x, axis, *steps)
    return x if is_plain else combined(b, name, x, start)


_UNIT = ONE, ZERO, ZERO


def _pool_layout(taps: Sequence[int], strides: Sequence[int]) -> list[int | None] | None:
    """The tensor's axis for the batch, each spatial axis, and the channels. None is a new axis."""
    moves = [steps != (1, 1) for steps in zip(taps, strides, strict=True)]
    layout: list[int | None] = list(range(len(taps)))
    if not any(moves):
        return None
    if moves[-1] and len(moves) > 2 and not any(moves[:2]):
        layout.append(layout.pop(1))
    elif moves[-1]:
        layout.append(None)
    if moves[0]:
        layout.insert(0, None)
    if len(layout) == 3:
        layout.insert(1, None)
    return layout if len(layout) <= 5 else None


def _pooled(
    t: Translator,
    name: str,
    x: Expr,
    layout: Sequence[int | None],
    taps: Sequence[int],
    strides: Sequence[int],
    lows: Sequence[Linear],
    highs: Sequence[Linear],
) -> Expr:
    """Write a windowed maximum or sum as a pooling op.

    A sum is a mean times the number of elements, which SAME counts without the padding.
    """
    b, shape = t.b, x.shape
    is_same = any(amount != ZERO for amount in (*lows, *highs))
    is_same &= is_same_padding(shape, taps, strides, [1] * x.rank, lows, highs)
    counts: Any = math.prod(taps)
    if is_same and name == "add":
        is_same = all(size is not None for size, n in zip(shape, taps, strict=True) if n > 1)
        counts = _counts(shape, taps, strides, lows) if is_same else counts
    if not is_same:
        x = padded(
            t, x, lows, highs, b.cast(b.expr(-np.inf), x.dtype) if name == "maximum" else None
        )
    order = [axis for axis in layout if axis is not None]
    added = [at for at, axis in enumerate(layout) if axis is None]
    x = t.transposed(x, order)
    for at in added:
        x = b.expand(x, at)
    op = ("MaxPool" if name == "maximum" else "AvgPool") + ("3D" if x.rank == 5 else "")
    size, steps = ([1 if a is None else each[a] for a in layout] for each in (taps, strides))
    y = b.op(op, x, ksize=size, strides=steps, padding="SAME" if is_same else "VALID")
    y = t.with_sizes(y, [t.sizes(x)[0], *[None] * (x.rank - 1)])
    y = t.transposed(b.squeeze(y, *added) if added else y, np.argsort(order).tolist())
    return y * b.cast(b.expr(np.float32(counts)), y.dtype) if name == "add" else y


def _counts(
    shape: Sequence[int | None], taps: Sequence[int], strides: Sequence[int], lows: Sequence[Linear]
) -> Any:
    counts = np.ones((), np.float32)
    for size, length, stride, low in zip(shape, taps, strides, lows, strict=True):
        starts = np.arange(0, size or 0, stride) - low.offset
        inside = np.minimum(starts + length, size or 0) - np.maximum(starts, 0)
        counts = np.multiply.outer(counts, inside if length > 1 else [1])
    return counts


def _by_slices(
    t: Translator, name: str, x: Expr, axis: int, taps: int, stride: int, dilation: int
) -> Expr:
    def part(x: Expr, before: int, after: int) -> Expr:
        return x.along(axis, slice(before * dilation, -after * dilation or None))

    if name in _CUMULATIVE and taps > 1:
        require(taps <= MAX_TAPS, f"it adds or multiplies windows of over {MAX_TAPS} elements")
        x, *parts = (part(x, tap, taps - 1 - tap) for tap in range(taps))
        for each in parts:
            x = combined(t.b, name, x, each)
    else:
        covered = 1
        while step := min(covered, taps - covered):  # An extreme may count an element twice.
            x, covered = combined(t.b, name, part(x, 0, step), part(x, step, 0)), covered + step
    return x if stride == 1 else x.along(axis, slice(None, None, stride))
