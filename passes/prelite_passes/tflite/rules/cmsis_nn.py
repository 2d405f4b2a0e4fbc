"""Other forms of the quantized ops that CMSIS-NN refuses, gets wrong or is slow in."""

import math
from functools import partial
from typing import Any

import numpy as np

from prelite_passes.ir import Array, DType, Node, Quantization, Tensor, Type
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, require
from prelite_passes.targets import Target, cmsis_nn
from prelite_passes.targets.table import Support
from prelite_passes.tflite.lacking import lacked, legalizes

_INT16 = DType.named("int16")
_WIDENED_SIZES = range(8, 2049)
"""The tensor sizes for which computing in int16 pays.

Fewer values do not pay for two more ops, and more would take too much of the arena.
"""
_FINE_ENOUGH = 16
"""A mean in int16 may give up this factor of its resolution, which still leaves it 12 bits."""
_LONGEST_SUM = 2**16
"""The sum of more int16 values than this may overflow 32 bits."""

_INT8_SUMS: dict[str, Any] = {"quantize": "int8", "padding": "SAME", "absolute": 0.2}
"""The options of an int8 example. Two kernels may round a sum to neighbouring steps."""

_for_micro = partial(legalizes, runtime="micro")


def _weights(*shape: int) -> Array:
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _is_slow(target: Target, node: Node) -> bool:
    return target.table.verdict(node).support == Support.SLOW


def _own_type(b: TfliteBuilder) -> Type:
    return b.node.output.type.with_shape(None)


def _in_own_shape(b: TfliteBuilder, y: Expr) -> Expr:
    shape = tensors.default_shape(b.node.output)
    if y.known_shape == shape:
        return y
    is_open = None in (b.node.output.type.shape or ())
    return b.reshape(y, np.array([-1, *shape[1:]] if is_open else shape, np.int32))


def _quantized(b: TfliteBuilder, stored: Array, quantization: Quantization | None) -> Expr:
    tensor = Tensor.of(stored)
    type = Type(tensor.dtype, stored.shape, quantization=quantization)
    return b.unchecked(opcodes.QUANTIZED_CONSTANT, (), [type], value=tensor)[0]


def _stored_weights(weights: Expr) -> Array:
    stored = tensors.stored_array(weights.value)
    require(stored is not None and str(weights.dtype) == "int8", "its weights are not stored int8")
    assert stored is not None
    return stored


@_for_micro(
    "tfl.fully_connected",
    because="CMSIS-NN needs a batch axis in the result",
    only_if=lacked(cmsis_nn.gives_a_vector),
    examples=[
        example(fixed(4), _weights(3, 4), _weights(3), keep_num_dims=True, quantize="int8"),
    ],
)
def dense_of_a_vector(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> Expr:
    return _in_own_shape(b, b.same_op(x, weights, bias, keep_num_dims=False)[0])


@_for_micro(
    "tfl.fully_connected",
    because="CMSIS-NN takes a scale for each channel in int16 only in a convolution",
    only_if=lacked(cmsis_nn.has_channel_scales_or_int32_bias),
    examples=[
        example(fixed(2, 4), _weights(3, 4), _weights(3), quantize="int16x8", absolute=2e-4),
        example(
            fixed(2, 3, 5),
            _weights(6, 5),
            keep_num_dims=True,
            fused_activation_function="RELU",
            quantize="int16x8",
            absolute=3e-4,
        ),
    ],
)
def dense_as_convolution(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> Expr:
    stored, scales = _stored_weights(weights), weights.value.type.quantization
    assert scales and x.value.type.quantization
    units, depth = stored.shape
    if bias is None:  # LiteRT's convolution needs a bias.
        bias_scales = Quantization.symmetric(scales.scales * x.value.type.quantization.scales)
        bias = _quantized(b, np.zeros(units, np.int64), bias_scales)
    y = b.op(
        "tfl.conv_2d",
        b.reshape(x, [1, 1, -1, depth]),
        _quantized(b, stored.reshape(units, 1, 1, depth), scales),
        bias,
        padding="VALID",
        fused_activation_function=fused_activation_function,
        to=_own_type(b),
    )
    return _in_own_shape(b, y)


@_for_micro(
    "tfl.conv_2d",
    because="CMSIS-NN ignores groups in int16",
    only_if=lacked(cmsis_nn.has_groups),
    examples=[example(fixed(1, 4, 4, 6), _weights(9, 2, 2, 2), _weights(9), quantize="int16x8")],
)
def without_groups(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> Expr:
    """Write a grouped convolution as a plain one.

    Each filter gets zeros for the channels of the other groups.
    """
    stored = _stored_weights(weights)
    groups = x.need_size(3, "its channels") // stored.shape[3]
    is_own = np.eye(groups, dtype=np.int8).repeat(len(stored) // groups, 0)
    filled = np.tile(stored, groups) * is_own.repeat(stored.shape[3], 1)[:, None, None]
    return b.same_op(x, _quantized(b, filled, weights.value.type.quantization), bias)[0]


@_for_micro(
    "tfl.conv_2d",
    "tfl.depthwise_conv_2d",
    because="with Helium, CMSIS-NN's kernel for a single row goes wrong at the row's end",
    only_if=lacked(cmsis_nn.misreads_a_single_row),
    examples=[
        example(
            fixed(2, 1, 9, 4),
            _weights(3, 1, 4, 4),
            _weights(3),
            op="tfl.conv_2d",
            stride_w=2,
            **_INT8_SUMS,
        ),
        example(
            fixed(1, 1, 9, 1),
            _weights(1, 1, 3, 5),
            _weights(5),
            op="tfl.depthwise_conv_2d",
            dilation_w_factor=2,
            **_INT8_SUMS,
        ),
    ],
    counter_examples=[
        example(
            fixed(2, 1, 9, 4), _weights(3, 1, 4, 4), _weights(3), op="tfl.conv_2d", **_INT8_SUMS
        )
    ],
)
def row_as_column(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> Expr:
    names = "stride_{}", "dilation_{}_factor"
    swapped = {
        name.format(new): b.node.attrs.get(name.format(old), 1)
        for name in names
        for new, old in ("hw", "wh")
    }
    *_, width, depth = tensors.default_shape(x.value)
    filters = _quantized(
        b, _stored_weights(weights).swapaxes(1, 2), weights.value.type.quantization
    )
    (y,) = b.same_op(b.reshape(x, [-1, width, 1, depth]), filters, bias, **swapped)
    return _in_own_shape(b, y)


@_for_micro(
    "tfl.transpose_conv",
    because="CMSIS-NN is right only if no padding cuts into a stride, and no stride leaves a gap",
    only_if=lacked(cmsis_nn.overruns_its_rows),
    examples=[
        example(
            *([1, *made, 3], _weights(3, *window, 2), fixed(1, 3, 3, 2), _weights(3)),
            stride_h=2,
            stride_w=3,
            **_INT8_SUMS,
        )
        for made, window in [((6, 9), (4, 5)), ((5, 7), (1, 2))]
    ],
)
def whole_and_then_cropped(
    b: TfliteBuilder,
    _: Expr,
    weights: Expr,
    x: Expr,
    bias: Expr | None,
    *,
    fused_activation_function: str,
) -> Expr:
    """Compute the transposed convolution without padding, and then crop its result.

    Zeros widen the windows until they leave no gap, and cover the whole result.
    """
    axes, stored = cmsis_nn.transposed_axes(b.node), _stored_weights(weights)
    batch, *_sizes, channels = shape = tensors.default_shape(b.node.output)
    whole = [max(each.covered, each.stop) for each in axes]
    added = [
        (0, size - (each.size - 1) * each.stride - each.window)
        for size, each in zip(whole, axes, strict=True)
    ]
    filters = _quantized(
        b, np.pad(stored, [(0, 0), *added, (0, 0)]), weights.value.type.quantization
    )
    (y,) = b.same_op([batch, *whole, channels], filters, x, bias, padding="VALID")
    starts = [0, *(each.start for each in axes), 0]
    return y if y.known_shape == shape else b.op("tfl.slice", y, starts, list(shape))


@_for_micro(
    "tfl.transpose_conv",
    because="CMSIS-NN drops its fused activation",
    only_if=lacked(cmsis_nn.clips_by_its_activation),
    examples=[
        example(
            *([1, 4, 4, 3], _weights(3, 2, 2, 2), fixed(1, 3, 3, 2), _weights(3)),
            padding="VALID",
            fused_activation_function="RELU",
            quantize="int16x8",
        )
    ],
)
def activation_apart(
    b: TfliteBuilder, *operands: Expr | None, fused_activation_function: str
) -> Expr:
    (y,) = b.same_op(*operands, fused_activation_function="NONE")
    return b.activation(y, fused_activation_function)


@_for_micro(
    "tfl.transpose",
    because="CMSIS-NN's kernel for a matrix counts in 16 bits, and ignores the permutation",
    only_if=lacked(cmsis_nn.is_mistaken_for_a_matrix_transpose),
    examples=[
        example(fixed(2, 9400), [1, 0], quantize="int8", absolute=0.04),
        example(fixed(2, 3, 4, 5), [0, 1, 2, 3], quantize="int8"),
    ],
    counter_examples=[example(fixed(2, 3, 4, 5), [0, 1, 3, 2], quantize="int8")],
)
def transpose_with_three_axes(b: TfliteBuilder, x: Expr, order: Expr) -> Expr:
    *_, row_axis, column_axis = order.need_constant("its permutation")
    matrices = b.reshape(x, [-1, *tensors.default_shape(x.value)[-2:]])
    is_swapped = row_axis > column_axis
    return _in_own_shape(b, b.transpose(matrices, [0, 2, 1]) if is_swapped else matrices)


@_for_micro(
    "tfl.logistic",
    "tfl.tanh",
    because="on Micro it takes a third of the instructions through int16",
    only_if=_is_slow,
    examples=[example(fixed(4, 64, low=-9, high=9), quantize="int8", absolute=1 / 127)],
    counter_examples=[example(fixed(1, 4), quantize="int8"), example(fixed(4, 64))],
)
def through_int16(b: TfliteBuilder, x: Expr) -> Expr | None:
    """Compute an int8 LOGISTIC or TANH in int16.

    In steps of 1/4096, int16 reaches to 8, where both functions have long been flat in int8.
    """
    given = x.value.type.quantization
    size = math.prod(tensors.default_shape(x.value))
    if not given or size not in _WIDENED_SIZES or given.scales > 1:
        return None
    wide, result = (Type(_INT16, quantization=Quantization.per_tensor(2.0**-n)) for n in (12, 15))
    y = b.op(b.node.op, b.op(opcodes.QUANTIZE, x, to=wide), to=result)
    return b.op(opcodes.QUANTIZE, y, to=_own_type(b))


@_for_micro(
    "tfl.mean",
    because="CMSIS-NN has no kernel for it",
    only_if=_is_slow,
    examples=[
        example(fixed(1, 5, 4, 6), [1, 2], quantize="int8", absolute=0.01),
        example(fixed(2, 7, 3), [-2], keep_dims=True, quantize="int8", absolute=0.02),
        example(fixed(6, 9), [1], quantize="int8", absolute=0.02),
        example(fixed(2, 5, 4, 6), [2, 1], quantize="int16x8", absolute=3e-4),
    ],
    counter_examples=[example(fixed(3, 4, 5), [0, 2], quantize="int8")],
)
def mean_by_a_fast_kernel(b: TfliteBuilder, x: Expr, axes: Expr) -> Expr | None:
    """Write a quantized MEAN as an average pool, or as a product with a row of ones.

    Pooling rounds to its operand's scale, so it serves only where that is fine enough. The product
    rounds once, to the result's own scale, as MEAN does.
    """
    given, wanted = x.value.type.quantization, b.node.output.type.quantization
    if not (given and wanted) or axes.constant is None or None in x.shape:
        return None
    shape = tensors.default_shape(x.value)
    reduced = sorted({int(axis) % x.rank for axis in axes.constant.flat})
    if not reduced or reduced[-1] - reduced[0] >= len(reduced):
        return None
    start, stop = reduced[0], reduced[-1] + 1
    outer, count, inner = map(math.prod, (shape[:start], shape[start:stop], shape[stop:]))
    if not 1 < count <= _LONGEST_SUM or not outer * inner:
        return None
    if given == wanted or (x.dtype == _INT16 and given.scales <= _FINE_ENOUGH * wanted.scales):
        is_picture = x.rank == 4 and reduced == [1, 2]
        pictures = x if is_picture else b.reshape(x, [outer, count, 1, inner])
        window = dict(zip(("filter_height", "filter_width"), pictures.shape[1:3], strict=True))
        own = x.value.type.with_shape(None)
        y = b.op("tfl.average_pool_2d", pictures, padding="VALID", to=own, **window)
        return _in_own_shape(
            b, y if given == wanted else b.op(opcodes.QUANTIZE, y, to=_own_type(b))
        )
    if inner > 1 and outer == 1:
        x = b.transpose(b.reshape(x, [count, inner]), [1, 0])
    elif inner > 1:
        x = b.transpose(b.reshape(x, [outer, count, inner]), [0, 2, 1])
    ones = _quantized(b, np.ones((1, count), np.int8), Quantization.per_tensor(1 / count))
    return _in_own_shape(b, b.op("tfl.fully_connected", x, ones, None, to=_own_type(b)))
