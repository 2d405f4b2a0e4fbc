"""Convolutions, as TensorFlow's plain, depthwise and transposed ones with channels last."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from prelite_passes.ir import Node
from prelite_passes.ops.windows import same_padding
from prelite_passes.rewrite.rules import Expr, require
from prelite_passes.stablehlo.layout import flipped
from prelite_passes.stablehlo.linear import ZERO, Linear
from prelite_passes.stablehlo.program import integers_of
from prelite_passes.stablehlo.slicing import dilated, padded
from prelite_passes.stablehlo.translator import Translated, Translator, dtype_of, translates


def is_same_padding(
    shape: Sequence[int | None],
    taps: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    lows: Sequence[Linear],
    highs: Sequence[Linear],
) -> bool:
    wanted = map(same_padding, shape, taps, strides, dilations)
    return list(wanted) == [(low.value, high.value) for low, high in zip(lows, highs, strict=True)]


@dataclass(frozen=True)
class _Steps:
    """The strides, dilations and padding of a convolution, with one entry for each spatial axis."""

    strides: list[int]
    spacing: list[int]
    """The spacing of the input's elements. Above 1, the convolution is a transposed one."""
    dilations: list[int]
    lows: list[Linear]
    highs: list[Linear]


@translates("convolution", "dynamic_conv")
def convolution(t: Translator, node: Node) -> Translated:
    b, attrs, dtype = t.b, node.attrs, dtype_of(node.output)
    require(attrs["batch_group_count"] == 1, "its 'convolution' has groups in the batch")
    require(dtype.is_floating, f"its 'convolution' is of type {dtype}")
    x, kernel = (b.cast(t.dense(value), dtype) for value in node.inputs[:2])
    require(3 <= x.rank <= 5, "its 'convolution' does not have 1 to 3 spatial axes")
    require(None not in kernel.shape, "the kernel of its 'convolution' has an open size")

    def channels_last(side: str) -> list[int]:
        spatial = integers_of(node, f"{side}_spatial_dimensions")
        return [attrs[f"{side}_batch_dimension"], *spatial, attrs[f"{side}_feature_dimension"]]

    x = t.transposed(x, channels_last("input"))
    features = (attrs[f"kernel_{side}_feature_dimension"] for side in ("input", "output"))
    kernel = t.transposed(kernel, [*integers_of(node, "kernel_spatial_dimensions"), *features])
    for axis in np.flatnonzero(integers_of(node, "window_reversal")):
        kernel = flipped(t, kernel, int(axis))
    is_dynamic = len(node.inputs) > 2
    amounts = t.integers(node.inputs[2]) if is_dynamic else t.parameter(node, "padding", 2)
    keys = "window_strides", "lhs_dilation", "rhs_dilation"
    strides, spacing, dilations = (integers_of(node, key) for key in keys)
    is_stated = all((strides, spacing, dilations, amounts))
    require(is_stated, "its 'convolution' leaves out its strides, dilations or padding")
    steps = _Steps(strides, spacing, dilations, amounts[::2], amounts[1::2])
    groups = attrs["feature_group_count"]
    if set(spacing) != {1} and groups == 1:
        y = _transposed(t, x, kernel, steps)
    else:
        y = _plain(t, dilated(t, x, [0, *(each - 1 for each in spacing), 0]), kernel, steps, groups)
    return t.transposed(y, np.argsort(channels_last("output")).tolist())


def _taps(kernel: Expr) -> list[int]:
    return [size or 0 for size in kernel.shape[:-2]]


def _plain(t: Translator, x: Expr, kernel: Expr, steps: _Steps, groups: int) -> Expr:
    b, strides, dilations = t.b, steps.strides, steps.dilations
    is_same = any(amount != ZERO for amount in steps.lows + steps.highs) and is_same_padding(
        x.shape[1:-1], _taps(kernel), strides, dilations, steps.lows, steps.highs
    )
    batch, *sizes, _ = t.sizes(x)
    axes = zip(sizes, steps.lows, steps.highs, _taps(kernel), strides, dilations, strict=True)
    counts = [
        size + low + high - (taps - 1) * dilation if stride == 1 else None
        for size, low, high, taps, stride, dilation in axes
    ]
    if not is_same:
        x = padded(t, x, [ZERO, *steps.lows, ZERO], [ZERO, *steps.highs, ZERO])
    op = "Conv3D" if x.rank == 5 else "Conv2D"
    # TensorFlow's depthwise kernel needs equal strides.
    is_depthwise = op == "Conv2D" and groups > 1 and kernel.shape[-2] == 1
    if is_depthwise and len(set(strides)) == 1:
        op, kernel = "DepthwiseConv2dNative", b.reshape(kernel, [*_taps(kernel), groups, -1])
    if is_1d := x.rank == 3:
        x, kernel, dilations = b.expand(x, 1), b.expand(kernel, 0), [1, *dilations]
        strides = [1, *strides] if op == "Conv2D" else strides * 2
    padding = "SAME" if is_same else "VALID"
    y = b.op(op, x, kernel, strides=[1, *strides, 1], dilations=[1, *dilations, 1], padding=padding)
    return t.with_sizes(b.squeeze(y, 1) if is_1d else y, [batch, *counts, None])


def _transposed(t: Translator, x: Expr, kernel: Expr, steps: _Steps) -> Expr:
    """Write a convolution of a spaced input as TensorFlow's transposed convolution.

    TensorFlow's VALID form equals a convolution whose padding is the kernel's size minus one.
    """
    b, count = t.b, x.rank - 2
    kernel = dilated(t, kernel, [*(each - 1 for each in steps.dilations), 0, 0])
    taps, (batch, *sizes, _) = _taps(kernel), t.sizes(x)
    for axis in range(count):
        kernel = flipped(t, kernel, axis)
    kernel = t.transposed(kernel, [*range(count), count + 1, count])
    steps = replace(
        steps,
        lows=[low - (n - 1) for low, n in zip(steps.lows, taps, strict=True)],
        highs=[high - (n - 1) for high, n in zip(steps.highs, taps, strict=True)],
    )
    spacing, cuts = steps.spacing, ([n * -1 for n in each] for each in (steps.lows, steps.highs))
    is_same = all(n >= step for n, step in zip(taps, spacing, strict=True))
    is_same &= is_same_padding(spacing, taps, spacing, [1] * count, *cuts)
    lengths = [
        size * step + (0 if is_same else n - step)
        for size, step, n in zip(sizes, spacing, taps, strict=True)
    ]
    shape = [*map(t.number, (batch, *lengths)), kernel.shape[-2]]
    if count == 1:
        x, kernel, spacing = b.expand(x, 1), b.expand(kernel, 0), [1, *spacing]
        shape.insert(1, 1)
    op = "Conv3DBackpropInputV2" if count == 3 else "Conv2DBackpropInput"
    y = b.op(op, shape, kernel, x, strides=[1, *spacing, 1], padding="SAME" if is_same else "VALID")
    y = t.with_sizes(b.squeeze(y, 1) if count == 1 else y, [batch, *lengths, t.sizes(kernel)[-2]])
    if not is_same:
        y = padded(t, y, [ZERO, *steps.lows, ZERO], [ZERO, *steps.highs, ZERO])
    if set(steps.strides) == {1}:
        return y
    return y[(slice(None), *(slice(None, None, step) for step in steps.strides))]
