"""Gradients, for training on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prelite_passes.ir import DType
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.lowering.convolutions import by_groups
from prelite_passes.lowering.pooling import first_maxima
from prelite_passes.lowering.scatter import slice_masks
from prelite_passes.lowering.windows import (
    Window,
    patches,
    pixel_indices,
    spatial_windows,
    sum_patches,
)
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    Size,
    example,
    fixed,
    floats,
    integers,
    lowers,
    require,
    usual,
)

_X, _IMAGE = usual(3, 8), fixed(2, 5, 6, 2)
_CLOSE: dict[str, Any] = {"absolute": 2e-5}
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_POINTWISE_GRADIENTS: dict[str, Callable[[Builder, Expr, Expr], Expr]] = {
    "ReluGrad": lambda b, grad, x: b.where(x > 0.0, grad, 0.0),
    "Relu6Grad": lambda b, grad, x: b.where((x > 0.0) & (x < 6.0), grad, 0.0),
    "LeakyReluGrad": lambda b, grad, x: b.where(
        x > 0.0, grad, grad * b.node.attrs.get("alpha", 0.2)
    ),
    "EluGrad": lambda b, grad, y: b.where(y < 0.0, grad * (y + 1.0), grad),
    "SeluGrad": lambda b, grad, y: (
        grad * b.where(y < 0.0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE)
    ),
    "SoftplusGrad": lambda b, grad, x: grad * b.sigmoid(x),
    "SoftsignGrad": lambda b, grad, x: grad / b.square(1.0 + b.abs(x)),
    "SqrtGrad": lambda b, y, grad: 0.5 * grad / y,
    "RsqrtGrad": lambda b, y, grad: -0.5 * grad * y * b.square(y),
    "ReciprocalGrad": lambda b, y, grad: -grad * b.square(y),
}


@lowers(*_POINTWISE_GRADIENTS, because=LACKING, examples=[example(_X, _X, absolute=1e-6)])
def pointwise(b: Builder, first: Expr, second: Expr) -> Expr:
    return _POINTWISE_GRADIENTS[b.node.op](b, first, second)


def _windows(b: Builder, sizes: Sequence[Size]) -> list[Window]:
    attrs = b.node.attrs
    require(attrs.get("data_format", "NHWC") == "NHWC", "its data format is not NHWC")
    known = [each for each in sizes if isinstance(each, int)]
    require(len(known) == 2, "its window's size is open")
    return spatial_windows(
        known,
        attrs["strides"],
        attrs["padding"],
        attrs.get("dilations"),
        attrs.get("explicit_paddings"),
    )


_STRIDED: dict[str, Any] = {"strides": [1, 2, 2, 1], "padding": "SAME", **_CLOSE}
_POOLED = fixed(2, 3, 3, 2)


@lowers(
    "Conv2DBackpropFilter",
    "DepthwiseConv2dNativeBackpropFilter",
    because=LACKING,
    examples=[
        example(_IMAGE, [3, 2, 2, 4], fixed(2, 3, 3, 4), op="Conv2DBackpropFilter", **_STRIDED),
        example(
            fixed(2, 5, 6, 4),
            [3, 2, 2, 6],
            fixed(2, 3, 3, 6),
            op="Conv2DBackpropFilter",
            xla=True,
            **_STRIDED,
        ),
        example(
            _IMAGE,
            [3, 2, 2, 2],
            fixed(2, 3, 3, 4),
            op="DepthwiseConv2dNativeBackpropFilter",
            **_STRIDED,
        ),
    ],
)
def filter_gradient(b: Builder, x: Expr, filter_sizes: Expr, grad: Expr) -> Expr:
    """Multiplies the transposed patches of the input with the gradient of the output."""
    sizes = b.elements(filter_sizes, 4)
    input_patches = patches(b, x, _windows(b, sizes[:2]))
    positions, (pixels, channels) = b.product(grad.sizes[:3]), input_patches.sizes[3:]
    if b.node.op == "Conv2DBackpropFilter":

        def of_group(inputs: Expr, outputs: Expr) -> Expr:
            rows = b.reshape(inputs, [positions, b.product([pixels, sizes[2]])])
            columns = b.reshape(outputs, [positions, outputs.size(3)])
            return b.reshape(b.transpose(rows, [1, 0]) @ columns, [*sizes[:3], outputs.size(3)])

        groups = channels // sizes[2]
        return by_groups(b, groups if isinstance(groups, int) else 1, input_patches, grad, of_group)
    rows = b.transpose(b.reshape(input_patches, [positions, pixels, channels]), [2, 1, 0])
    columns = b.transpose(b.reshape(grad, [positions, channels, sizes[3]]), [1, 0, 2])
    return b.reshape(b.transpose(rows @ columns, [1, 0, 2]), sizes)


@lowers(
    "DepthwiseConv2dNativeBackpropInput",
    because=LACKING,
    examples=[example([2, 5, 6, 2], fixed(3, 2, 2, 2), fixed(2, 3, 3, 4), **_STRIDED)],
)
def depthwise_input_gradient(b: Builder, input_sizes: Expr, kernel: Expr, grad: Expr) -> Expr:
    *window, channels, multiplier = kernel.sizes
    positions, pixels = b.product(grad.sizes[:3]), b.product(window)
    products = b.reshape(grad, [positions, 1, channels, multiplier]) * b.reshape(
        kernel, [pixels, channels, multiplier]
    )
    values = b.reshape(b.sum(products, 3), [*grad.sizes[:3], pixels, channels])
    return sum_patches(b, values, b.elements(input_sizes, 4), _windows(b, window))


_SHARED_IMAGE = floats(2, 5, 6, 2, low=-2, high=2, batched=False, shared=True)
_POOL: dict[str, Any] = {"ksize": [1, 3, 2, 1], **_STRIDED}


@lowers(
    "MaxPoolGrad",
    because=LACKING,
    examples=[
        example(_SHARED_IMAGE, example(_SHARED_IMAGE, op="MaxPool", **_POOL), _POOLED, **_POOL)
    ],
)
def max_pool_gradient(
    b: Builder, x: Expr, pooled: Expr, grad: Expr, *, ksize: Sequence[int]
) -> Expr:
    """Sends each window's gradient to the first of its largest elements."""
    _, best = first_maxima(b, x, windows := _windows(b, ksize[1:3]))
    is_best = b.equal(b.expand(best, 3), np.arange(ksize[1] * ksize[2])[:, None])
    return sum_patches(b, b.cast(is_best, FLOAT32) * b.expand(grad, 3), x.sizes, windows)


@lowers("AvgPoolGrad", because=LACKING, examples=[example([2, 5, 6, 2], _POOLED, **_POOL)])
def average_pool_gradient(
    b: Builder, input_sizes: Expr, grad: Expr, *, ksize: Sequence[int]
) -> Expr:
    """Divides each window's gradient evenly among its elements that are not padding."""
    sizes, windows = b.elements(input_sizes, 4), _windows(b, ksize[1:3])
    is_inside = b.cast(pixel_indices(b, sizes[1], sizes[2], windows) >= 0, FLOAT32)
    weights = is_inside / b.sum(is_inside, 2, keep=True)
    return sum_patches(b, b.expand(grad, 3) * b.expand(weights, 3), sizes, windows)


def _shape_of(*shape: int) -> Any:
    return example(usual(*shape), op="Shape")


@lowers(
    "ShapeN",
    because="other rules need to know each shape separately",
    examples=[example([usual(3, 2), fixed(4)])],
)
def shapes(b: Builder, *xs: Expr, out_type: DType) -> list[Expr]:
    return [b.shape(x, out_type=out_type) for x in xs]


@lowers(
    "BroadcastGradientArgs",
    because="the converter supports it only for static shapes",
    examples=[example(_shape_of(3, 1, 4), [2, 1]), example(_shape_of(3, 4, 1), _shape_of(3, 1, 2))],
)
def reduction_axes(b: Builder, first: Expr, second: Expr) -> list[Expr]:
    """Returns, for each of two shapes, the axes along which it is broadcast."""
    rank = max(lengths := [each.need_size(0, "a rank") for each in (first, second)])
    shapes = [
        b.concat([np.ones(rank - n, "i"), each], 0)
        for n, each in zip(lengths, (first, second), strict=True)
    ]
    differ = b.any(b.not_equal(*shapes), 0) | (lengths[0] != lengths[1])
    return [b.cast(b.indices(b.equal(each, 1) & differ), b.result_type()) for each in shapes]


@lowers(
    "ConcatOffset",
    because="the converter supports it only for static shapes",
    examples=[example(1, [_shape_of(3, 4), _shape_of(3, 2), _shape_of(3, 1)])],
)
def concat_offsets(b: Builder, axis: Expr, *shapes: Expr) -> list[Expr]:
    rank = shapes[0].need_size(0, "a rank")
    along = np.arange(rank) == int(axis.need_constant("its axis")) % rank
    offsets = [b.zeros([rank], shapes[0].dtype)]
    for shape in shapes[:-1]:
        offsets.append(offsets[-1] + shape * along.astype("i"))
    return offsets


@lowers(
    "StridedSliceGrad",
    because=LACKING,
    examples=[example([3, 6], [1, 4], [2, 0], [1, -2], fixed(2), shrink_axis_mask=1)],
)
def slice_gradient(
    b: Builder, shape: Expr, begin: Expr, end: Expr, strides: Expr, grad: Expr
) -> Expr:
    zeros, masks = b.op("Fill", shape, b.expr(0, grad.dtype)), slice_masks(b)
    return b.op("TensorStridedSliceUpdate", zeros, begin, end, strides, grad, **masks)


_CHANNELS = fixed(2)
_MEAN = example(_SHARED_IMAGE, [0, 1, 2], op="Mean")
_VARIANCE = example(example(_SHARED_IMAGE, _MEAN, op="SquaredDifference"), [0, 1, 2], op="Mean")


@lowers(
    "FusedBatchNormGradV3",
    because=LACKING,
    examples=[
        example(
            _IMAGE,
            _SHARED_IMAGE,
            _CHANNELS,
            _MEAN,
            _VARIANCE,
            _CHANNELS,
            is_training=each,
            results=3,
            **_CLOSE,
        )
        for each in (False, True)
    ],
)
def batch_norm_gradient(
    b: Builder,
    grad: Expr,
    x: Expr,
    scale: Expr,
    mean: Expr,
    variance: Expr,
    reserve_space: Expr,
    *,
    epsilon: float,
    is_training: bool,
    data_format: str,
) -> list[Expr]:
    """Computes the gradients of x, the scale and the offset.

    With the normalized input n = (x - mean) / sqrt(variance + epsilon), the gradient of x is g *
    scale / sqrt(variance + epsilon). In inference g is `grad`, and in training it is grad -
    mean(grad) - n * mean(grad * n).
    """
    axes = [
        axis
        for axis in range(x.rank)
        if axis != (1 if data_format.startswith("NC") else x.rank - 1)
    ]
    channel_shape = [1 if axis in axes else -1 for axis in range(x.rank)]
    centered = x - (b.mean(x, axes, keep=True) if is_training else b.reshape(mean, channel_shape))
    used_variance = (
        b.mean(b.square(centered), axes, keep=True)
        if is_training
        else b.reshape(variance, channel_shape)
    )
    inverse_std = 1.0 / b.sqrt(used_variance + epsilon)
    weighted, adjusted_grad = grad * centered * inverse_std, grad
    if is_training:
        adjusted_grad = (
            grad
            - b.mean(grad, axes, keep=True)
            - centered * inverse_std * b.mean(weighted, axes, keep=True)
        )
    empty = b.zeros([0], FLOAT32)
    return [
        adjusted_grad * inverse_std * b.reshape(scale, channel_shape),
        b.sum(weighted, axes),
        b.sum(grad, axes),
        empty,
        empty,
    ]


@lowers(
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
    because="the converter supports them only for static shapes",
    examples=[
        example(
            usual(3, 5, least=1),
            usual(3, 5, low=0, high=1),
            op="SoftmaxCrossEntropyWithLogits",
            **_CLOSE,
        ),
        example(
            usual(3, 5, least=1),
            integers(3, high=5),
            op="SparseSoftmaxCrossEntropyWithLogits",
            **_CLOSE,
        ),
    ],
)
def cross_entropy(b: Builder, logits: Expr, labels: Expr) -> list[Expr]:
    """Returns the loss, and its gradient softmax(logits) - labels."""
    logs = b.op("LogSoftmax", logits)
    if not labels.dtype.is_integer:
        return [-b.sum(labels * logs, 1), b.op("Softmax", logits) - labels]
    is_true = b.equal(b.cast(labels, INT32)[:, None], b.range(logits.size(1)))
    return [
        -b.sum(b.where(is_true, logs, 0.0), 1),
        b.op("Softmax", logits) - b.cast(is_true, FLOAT32),
    ]
