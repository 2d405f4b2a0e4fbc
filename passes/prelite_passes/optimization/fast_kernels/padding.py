"""Padding that a convolution can do itself, and padding that XNNPACK has no op for."""

from typing import Any

import numpy as np

from prelite_passes.ops.windows import STEPS, same_padding
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import (
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    floats,
    lowers,
    op,
    usual,
)
from prelite_passes.tflite.concatenation import joined

_WIDEST_MIRROR = 4
"""The widest mirror padding that is rewritten, since each mirrored row takes an op."""

_PADDED = op("tfl.pad", capture("x"), constant().named("amounts")).unshared()


def _padded_convolution(rows: list[int], columns: list[int], **options: Any) -> Example:
    padded = example(usual(2, 5, 6, 2, least=1), [[0, 0], rows, columns, [0, 0]], op="tfl.pad")
    weights = np.random.default_rng(0).normal(size=(1, 3, 3, 2))
    options = {"op": "tfl.depthwise_conv_2d", "padding": "VALID", "absolute": 1e-5, **options}
    return example(padded, weights, [0.5, -1.0], **options)


@lowers(
    op(
        ("tfl.conv_2d", "tfl.depthwise_conv_2d"),
        *(_PADDED, capture("weights"), capture("bias")),
        padding="VALID",
    ),
    because="a convolution with SAME padding reads the zeros without a padded copy",
    quantized=True,
    examples=[
        _padded_convolution([1, 1], [2, 2], dilation_w_factor=2, fused_activation_function="RELU"),
        _padded_convolution([1, 1], [0, 1], stride_h=2, stride_w=2, quantize="int8"),
    ],
    counter_examples=[
        _padded_convolution([1, 1], [1, 1], stride_h=2, stride_w=2),
        _padded_convolution([2, 0], [1, 1]),
    ],
)
def padding_in_convolution(
    b: TfliteBuilder,
    x: Expr,
    amounts: Expr,
    weights: Expr,
    bias: Expr | None,
    *,
    fused_activation_function: str,
) -> list[Expr] | None:
    steps = [b.node.attrs.get(key, 1) for key in STEPS]
    same = [
        same_padding(x.shape[1 + at], weights.need_size(1 + at, "its window"), *steps[at::2])
        for at in range(2)
    ]
    given = list(map(tuple, amounts.need_constant("its padding").tolist()))
    has_one_scale = x.value.type.quantization == b.node.inputs[0].type.quantization
    if given != [(0, 0), *same, (0, 0)] or not has_one_scale:
        return None
    return b.same_op(x, weights, bias, padding="SAME")


@lowers(
    "tfl.mirror_pad",
    because="XNNPACK has no MIRROR_PAD, and the plain kernel finds each element's source alone",
    quantized=True,
    examples=[
        example(floats(2, 4, 5, 2, least=1), [[0, 0], [1, 1], [3, 4], [0, 0]], mode="REFLECT"),
        example(
            usual(3, 4, 8, least=2), [[1, 0], [0, 2], [0, 0]], mode="SYMMETRIC", quantize="int8"
        ),
    ],
    counter_examples=[example(floats(2, 9), [[0, 0], [5, 5]], mode="REFLECT")],
)
def mirror_padding_by_slices(b: TfliteBuilder, x: Expr, amounts: Expr, *, mode: str) -> Expr | None:
    listed = amounts.need_constant("its padding")
    is_taken = str(x.dtype) == "float32" or (x.value.type.quantization and str(x.dtype) == "int8")
    if not is_taken or not 0 < listed.max(initial=0) <= _WIDEST_MIRROR:
        return None
    edge = int(mode == "REFLECT")
    for axis, (before, after) in reversed(list(enumerate(listed.tolist()))):
        first = [_row(x, axis, edge + n) for n in reversed(range(before))]
        last = [_row(x, axis, -1 - edge - n) for n in range(after)]
        x = joined(b, [*first, x, *last], axis)
    return x


def _row(x: Expr, axis: int, at: int) -> Expr:
    """Slice one row out of `x`. Every axis gets bounds, because XNNPACK needs them."""
    one = slice(at, at + 1 or None)
    return x[tuple(one if each == axis else slice(None) for each in range(x.rank))]
