"""Convolutions in three dimensions, with their bias, batch norm and activation."""

from typing import Any

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import ACTIVATIONS, full_operands
from prelite_passes.optimization.fast_kernels.transposed_convolutions import (
    LEAST_CHANNELS,
    LEAST_FILTERS,
)
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import (
    ANY,
    Expr,
    TfliteBuilder,
    constant,
    example,
    fixed,
    lowers,
    one_of,
    op,
    require,
    usual,
)
from prelite_passes.rewrite.views import sizes_of
from prelite_passes.tflite.decompositions.volumes import in_two_dimensions

_FORWARD, _TRANSPOSED = "tfl.conv_3d", "tfl.conv_3d_transpose"
_LEAST_IN_PATCHES = 16
"""With fewer channels, joining the slices pixel by pixel is slower than copying each patch."""
_FUSED = {op: name for name, op in ACTIVATIONS.items()}
_CONVOLUTION = (
    one_of(op(_FORWARD, ANY, ANY, ANY), op(_TRANSPOSED, ANY, ANY, ANY, ANY))
    .unshared()
    .named("convolution")
)

_WEIGHTS = np.random.default_rng(0).normal(size=(3, 2, 3, 8, 8))
_NUMBERS = np.linspace(-2, 1.5, 8)
_VOLUME = usual(2, 5, 4, 3, 8, least=1)
_CLOSE: dict[str, Any] = {"absolute": 1e-4}


def _forward(x: Any = _VOLUME, **options: Any) -> Example:
    return example(x, _WEIGHTS, _NUMBERS, op=_FORWARD, padding="SAME", **_CLOSE, **options)


def _transposed(bias: Array | None = None, **options: Any) -> Example:
    operands = [1, 5, 4, 3, 8], _WEIGHTS, fixed(1, 3, 2, 3, 8), bias
    strides: dict[str, Any] = {"stride_d": 2, "stride_h": 2}
    return example(*operands, op=_TRANSPOSED, padding="SAME", **strides, **_CLOSE, **options)


@lowers(
    op(("tfl.add", "tfl.mul"), _CONVOLUTION, constant().named("numbers")),
    op(tuple(_FUSED), _CONVOLUTION),
    because="the converter leaves the bias, the batch norm and the activation of a Conv3D in ops "
    "of their own",
    when=lambda node: len(node.outputs[0].type.shape or ()) == 5,
    examples=[
        example(_NUMBERS, _forward(), op="tfl.mul", fused_activation_function="RELU", **_CLOSE),
        example(_transposed(_NUMBERS), _NUMBERS, op="tfl.mul", **_CLOSE),
        example(_transposed(), 0.5, op="tfl.add", fused_activation_function="RELU6", **_CLOSE),
        example(_transposed(), op="tfl.relu", **_CLOSE),
    ],
    counter_examples=[
        example(_forward(fused_activation_function="RELU"), _NUMBERS, op="tfl.add"),
        example(_forward(), [[1.0], [2.0], [3.0]], op="tfl.mul"),
    ],
)
def folded_into_conv3d(
    b: TfliteBuilder,
    convolution: Expr,
    numbers: Expr | None = None,
    *,
    fused_activation_function: str | None,
) -> Expr | None:
    node, filters = convolution.value.node, convolution.need_size(-1, "the filters")
    operands: list[Any] = [None if tensors.is_absent(v) else v for v in full_operands(node)]
    weights = tensors.float_array(operands[1])
    bias = tensors.float_array(operands[-1]) if operands[-1] else np.zeros(filters, np.float32)
    if weights is None or bias is None:
        return None
    if numbers is not None:
        array = numbers.need_constant("its numbers")
        if (
            array.ndim > 5
            or any(n != 1 for n in array.shape[:-1])
            or array.size not in (1, filters)
        ):
            return None
        require(np.isfinite(array).all(), "its numbers are not finite")
        if b.node.op == "tfl.add":
            bias = bias + array.ravel()
        else:
            bias = bias * array.ravel()
            operands[1] = weights * array.reshape((-1, 1) if node.op == _TRANSPOSED else -1)
    options = {key: node.attrs[key] for key in node.attrs if not key.startswith("tfl.")}
    options["fused_activation_function"] = fused_activation_function or _FUSED[b.node.op]
    type = convolution.value.type
    return b.unchecked(node.op, [*operands[:-1], bias], [type], **options)[0]


@lowers(
    _FORWARD,
    _TRANSPOSED,
    because="XNNPACK has no convolution in three dimensions, and the plain kernel copies the "
    "input once for each tap of the whole window",
    last=True,
    examples=[
        _forward(stride_d=2, stride_w=2, fused_activation_function="RELU"),
        _transposed(_NUMBERS, fused_activation_function="RELU"),
    ],
    counter_examples=[
        _forward(fixed(1, 3, 3, 3, 8, hidden=True)),
        _forward(stride_h=2, stride_w=3),
    ],
)
def conv3d_as_conv2d(b: TfliteBuilder, *operands: Any, fused_activation_function: str) -> Expr:
    down, across = b.node.attrs["stride_h"], b.node.attrs["stride_w"]
    if b.node.op == _TRANSPOSED:
        *_, filters, channels = sizes_of(operands[1])
        is_fast = operands[0].constant is not None and filters >= LEAST_FILTERS
        goes_by_pixels = down == across > 1 and channels >= LEAST_CHANNELS
        require(is_fast or goes_by_pixels, "TRANSPOSE_CONV would be no faster")
    else:
        depth, height, width, channels, _ = sizes_of(operands[1])
        overlaps = height * width > down * across
        require(overlaps or depth == 1 or channels >= _LEAST_IN_PATCHES, "it cuts out thin patches")
    return in_two_dimensions(b, b.node, operands[-1], fused_activation_function)
