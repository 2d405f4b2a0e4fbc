"""Ops that the GPU gets wrong in any shape, as other ops that compute the same."""

import math
from typing import Any

import numpy as np

from prelite_passes.ir import Type
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.ops.tfl import ACTIVATION_RANGES
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, integers, require
from prelite_passes.rewrite.slicing import sliced, taken_from_constant
from prelite_passes.rewrite.views import (
    around,
    as_results,
    on_axis,
    result_sizes,
    sizes_of,
    view,
    with_rank,
)
from prelite_passes.targets import padded_channels
from prelite_passes.targets import wrong_forms as forms
from prelite_passes.targets.refused_forms import is_fixed
from prelite_passes.tflite.miscomputed import corrects
from prelite_passes.tflite.rules.layouts import MIRRORED

_LARGEST_MULTIPLIED_EXPONENT = 16

_RANDOM = np.random.default_rng(0)
_COUNTS = integers(2, 3, low=1, high=9, batched=False)
_BORDERED = example(fixed(1, 3, 3, 2), [[0, 0], [1, 1], [0, 1], [0, 0]], 1.5, op="tfl.padv2")
_LOGARITHM = example(fixed(1, 2, 2, 3, low=0.1), op="tfl.log")


def _computed(b: TfliteBuilder, constant: Expr, integers: Expr) -> Expr:
    """Turn a constant into a computed tensor, by adding one of `integers` clipped to 0."""
    flat = view(b, integers, [1, 1, math.prod(sizes_of(integers)), 1])
    zero = b.clip(b.max(flat, 2, keep=True), 0, 0)
    zero = b.cast(zero, FLOAT32) if forms.is_real(constant.value) else zero
    sizes, type = sizes_of(constant), constant.value.type
    values = tensors.real_array(constant.value) if type.quantization else constant
    total = zero + view(b, b.expr(values), with_rank(sizes))
    if type.quantization:
        total = b.op("tfl.quantize", total, to=type.with_shape(None))
    return view(b, total, sizes)


@corrects(
    forms.has_integer_activation,
    examples=[example(_COUNTS, 4, op="tfl.sub", fused_activation_function="RELU_N1_TO_1")],
    quantized=False,
)
def integers_clipped(b: TfliteBuilder, x: Expr, y: Expr, *, fused_activation_function: str) -> Expr:
    require(fused_activation_function in ACTIVATION_RANGES, "its fused activation does not clip")
    low, high = ACTIVATION_RANGES[fused_activation_function]
    result = b.maximum(b.op(b.node.op, x, y), low)
    return result if math.isinf(high) else b.minimum(result, high)


@corrects(
    forms.has_integer_constants_first,
    examples=[example([[7, -20, 9]], _COUNTS, op=op) for op in ("tfl.sub", "tfl.floor_div")],
    quantized=False,
)
def computed_first_operand(b: TfliteBuilder, first: Expr, second: Expr) -> list[Expr] | None:
    return None if b.node.op in MIRRORED else b.same_op(_computed(b, first, second), second)


@corrects(
    forms.has_constant_contents,
    examples=[
        example(fixed(1, 6, 3), np.ones((1, 2, 3)), integers(3, high=6, batched=False)),
        example(np.ones((1, 6)), fixed(1, 2), integers(2, high=6, batched=False), quantize="int8"),
    ],
)
def update_of_computed(b: TfliteBuilder, x: Expr, update: Expr, start: Expr) -> list[Expr]:
    parts = (_computed(b, each, start) if is_fixed(each.value) else each for each in (x, update))
    return b.same_op(*parts, start)


@corrects(
    forms.may_have_negative_base,
    examples=[
        *(example(fixed(2, 4), exponent) for exponent in (-3.0, 0.0, 4.0, 17.0)),
        example(fixed(2, 4), [-1.0, 2.0, 3.0, 4.0]),
        example(fixed(2, 4), fixed(2, 4, adjust=np.round)),
    ],
    quantized=False,
)
def signed_power(b: TfliteBuilder, x: Expr, exponent: Expr) -> list[Expr] | Expr:
    known = exponent.constant
    if known is not None and known.size == 1 and abs(known.item()) <= _LARGEST_MULTIPLIED_EXPONENT:
        return as_results(b, _whole_power(b, x, int(known.item())))
    if known is None:
        remainder = exponent % 2.0
        is_whole, is_odd = b.equal(b.floor(remainder), remainder), b.equal(remainder, 1.0)
        sign_if_negative = 1.0 - 2.0 * b.cast(is_odd, FLOAT32)
    else:
        is_whole, sign_if_negative = b.expr(known % 1 == 0), b.expr(np.where(known % 2, -1.0, 1.0))
    power = b.op(b.node.op, b.where(is_whole, b.abs(x), x), exponent)
    return power * b.where(x < 0.0, sign_if_negative, 1.0)


@corrects(forms.has_base_two_or_three, examples=[example(2.0, fixed(2, 3))], quantized=False)
def power_of_reciprocal(b: TfliteBuilder, base: Expr, exponent: Expr) -> list[Expr]:
    return b.same_op(1 / base.need_constant("its base"), -exponent)


def _whole_power(b: TfliteBuilder, x: Expr, exponent: int) -> Expr:
    if exponent < 0:
        return _whole_power(b, 1.0 / x, -exponent)
    if exponent == 0:
        return b.clip(x, 1.0, 1.0)
    if exponent == 1:
        return x
    even = b.square(_whole_power(b, x, exponent // 2))
    return even * x if exponent % 2 else even


@corrects(
    forms.has_slope_outside_zero_to_one,
    examples=[example(fixed(2, 3), alpha=-0.5), example(fixed(2, 3), alpha=2.0)],
    quantized=False,
)
def leaky_relu_in_parts(b: TfliteBuilder, x: Expr, *, alpha: float) -> Expr:
    return b.relu(x) + b.minimum(x, 0.0) * alpha


@corrects(
    forms.pads_batch_of_one,
    examples=[
        example(fixed(1, 2, 2, 3), [[1, 2], [0, 1], [0, 0], [1, 0]], op="tfl.pad", quantize="int8"),
        example(fixed(1, 2, 2, 3), [[1, 0], [0, 0], [0, 0], [0, 0]], 1.5, op="tfl.padv2"),
    ],
)
def batch_padded_as_height(b: TfliteBuilder, x: Expr, amounts: Expr, *value: Expr) -> list[Expr]:
    first, *others = amounts.need_constant("its padding").tolist()
    if np.any(others):
        (x,) = b.same_op(x, [[0, 0], *others], *value)
    _, height, width, channels = sizes_of(x)
    row = view(b, x, [1, 1, height * width, channels])
    return as_results(b, *b.same_op(row, on_axis(1, first, [0, 0]), *value))


@corrects(
    forms.reduces_sum_of_two,
    examples=[example(example(fixed(8, 3), fixed(8, 3), op="tfl.add"), [1], keep_dims=True)],
    quantized=False,
)
def extreme_of_negated(b: TfliteBuilder, x: Expr, axes: Expr, *, keep_dims: bool) -> Expr:
    opposite = "tfl.reduce_min" if b.node.op == "tfl.reduce_max" else "tfl.reduce_max"
    return -b.op(opposite, -x, axes, keep_dims=keep_dims)


@corrects(
    forms.merges_padding,
    examples=[
        example(_BORDERED, op="tfl.max_pool_2d", filter_height=2, filter_width=2, padding="VALID"),
        example(
            _BORDERED,
            np.ones((1, 2, 2, 2)),
            [0.0],
            op="tfl.conv_2d",
            padding="VALID",
            absolute=1e-5,
        ),
    ],
    quantized=False,
)
def apart_from_padding(
    b: TfliteBuilder, *operands: Expr | None, fused_activation_function: str
) -> list[Expr]:
    """Put two negations between a PAD and its reader, so that the GPU does not merge the two.

    The back end computes the negations within the PAD.
    """
    return b.same_op(
        *(
            b.op("tfl.neg", -x) if x is not None and forms.is_merged_wrongly(b.node, at) else x
            for at, x in enumerate(operands)
        )
    )


@corrects(
    forms.sorts_padded_channels,
    examples=[example(fixed(2, 5), 3, to=[Type(FLOAT32, (2, 3)), Type(INT32, (2, 3))])],
    quantized=False,
)
def top_of_whole_groups(b: TfliteBuilder, x: Expr, count: Expr) -> list[Expr]:
    """Pad the last axis of a TOPK_V2's operand to a multiple of 4.

    The padding repeats each row's least value, and loses a tie since it comes last.
    """
    *rest, size = sizes_of(x)
    rows = view(b, x, [1, 1, math.prod(rest), size])
    padded = b.concat([rows, *[b.min(rows, 3, keep=True)] * (-size % forms.LANES)], 3)
    shape = 1, 1, math.prod(rest), result_sizes(b)[-1]
    types = [value.type.with_shape(shape) for value in b.node.outputs]
    return as_results(b, *b.results(b.node.op, padded, count, to=types))


@corrects(
    forms.reverses_padded_channels,
    examples=[example(fixed(2, 3, 5), [-1]), example(fixed(2, 10), [1], quantize="int8")],
)
def reverse_by_gather(b: TfliteBuilder, x: Expr, axes: Expr) -> Expr:
    for axis in forms.axes_of(b.node):
        x = _reversed(b, x, axis)
    return x


def _reversed(b: TfliteBuilder, x: Expr, axis: int) -> Expr:
    return b.gather(x, np.arange(x.need_size(axis, "its length"))[::-1], axis)


@corrects(
    forms.is_exclusive_or_reversed,
    examples=[
        example(fixed(2, 5), -1, exclusive=True, absolute=1e-6),
        example(fixed(3, 2), 0, exclusive=True, reverse=True, absolute=1e-6),
    ],
    quantized=False,
)
def plain_cumsum(
    b: TfliteBuilder, x: Expr, axis: Expr, *, exclusive: bool, reverse: bool
) -> list[Expr]:
    x, at = around(b, x, axis.need_constant("its axis").item())
    sums = b.op(b.node.op, _reversed(b, x, at) if reverse else x, at)
    if exclusive:
        sums = b.op("tfl.slice", b.pad(sums, at, 1, 0), on_axis(at, 0, 0), sizes_of(x))
    return as_results(b, _reversed(b, sums, at) if reverse else sums)


@corrects(
    forms.has_computed_weights_and_bias,
    examples=[
        example(
            fixed(2, 3), fixed(2, 3), [1.0, -1.0], fused_activation_function="RELU", absolute=1e-6
        )
    ],
    quantized=False,
)
def bias_on_its_own(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr, *, fused_activation_function: str
) -> Expr:
    (product,) = b.same_op(x, weights, None, fused_activation_function="NONE")
    return b.activation(product + bias, fused_activation_function)


def _pointwise(depth: int, mode: str, **options: Any) -> Example:
    """Return an example of a 1x1 convolution, with enough weights for `dynamic` to quantize."""
    weights, bias = _RANDOM.normal(0, 0.05, (66, 1, 1, depth)), _RANDOM.normal(size=66)
    return example(fixed(2, 5, 4, 48), weights, bias, quantize=mode, absolute=0.05, **options)


@corrects(
    forms.strides_quantized_pointwise,
    examples=[
        _pointwise(48, "int8", stride_h=2, stride_w=3, fused_activation_function="RELU"),
        _pointwise(48, "dynamic", stride_w=2, dilation_w_factor=2, padding="VALID"),
        _pointwise(24, "int8", stride_h=5),
    ],
)
def strides_as_slice(
    b: TfliteBuilder, x: Expr, *others: Expr | None, fused_activation_function: str
) -> list[Expr]:
    """Replace the strides of a 1x1 convolution by a slice of its input.

    Such a window is never padded, so it reads the same positions with either padding.
    """
    steps = 1, b.node.attrs["stride_h"], b.node.attrs["stride_w"], 1
    ranges = [range(0, size, step) for size, step in zip(sizes_of(x), steps, strict=True)]
    return b.same_op(sliced(b, x, ranges), *others, stride_h=1, stride_w=1)


@corrects(
    forms.has_computed_groups,
    forms.groups_quantized_pointwise,
    examples=[
        example(fixed(1, 3, 3, 4), fixed(6, 2, 2, 2), np.arange(6.0), absolute=1e-5),
        _pointwise(16, "int8", fused_activation_function="RELU"),
        _pointwise(24, "dynamic"),
    ],
)
def group_by_group(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> Expr:
    filters, *_, depth = sizes_of(weights)
    count = sizes_of(x)[3] // depth
    size = filters // count

    def share(whole: Expr | None, group: int) -> Expr | None:
        if whole is not None and tensors.is_constant(whole.value):
            return taken_from_constant(b, whole, {0: range(group * size, (group + 1) * size)})
        return None if whole is None else b.slice(whole, 0, group * size, size)

    parts = (
        b.same_op(b.slice(x, 3, group * depth, depth), share(weights, group), share(bias, group))[0]
        for group in range(count)
    )
    return b.concat(list(parts), 3)


@corrects(
    forms.misreads_multiplier,
    examples=[
        example(fixed(1, 2, 2, 3), fixed(1, 2, 2, 6), np.arange(6.0), absolute=1e-5),
        example(fixed(1, 2, 2, 2), _RANDOM.normal(size=(1, 1, 1, 6)), np.ones(6), quantize="int8"),
    ],
)
def channels_repeated(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> list[Expr]:
    given, made = sizes_of(x)[3], sizes_of(weights)[3]
    repeated = b.gather(x, np.arange(made) // (made // given), 3)
    return b.same_op(repeated, weights, bias, depth_multiplier=1)


@corrects(
    forms.crops_elsewhere,
    examples=[
        example(
            [1, 7, 6, 2],
            _RANDOM.normal(size=(2, 3, 3, 4)),
            fixed(1, 4, 3, 4),
            padding="SAME",
            stride_h=2,
            stride_w=2,
            absolute=0.1 if mode else 1e-5,
            quantize=mode,
        )
        for mode in (None, "int8")
    ],
)
def transposed_and_cropped(
    b: TfliteBuilder,
    _: Expr,
    weights: Expr,
    x: Expr,
    bias: Expr | None,
    *,
    stride_h: int,
    stride_w: int,
) -> Expr:
    sizes, start = result_sizes(b), [0, *forms.transposed_crops(b.node), 0]
    whole = list(sizes)
    for axis, stride in (1, stride_h), (2, stride_w):
        reach = (sizes_of(x)[axis] - 1) * stride + sizes_of(weights)[axis]
        whole[axis] = max(reach, sizes[axis])
    (uncropped,) = b.same_op(whole, weights, x, *[bias] * (bias is not None), padding="VALID")
    return b.op("tfl.slice", uncropped, start, sizes)


@corrects(
    padded_channels.sums_unused_channels,
    examples=[
        example(_LOGARITHM, [3], op="tfl.sum", absolute=1e-5),
        example(
            _LOGARITHM,
            np.eye(3),
            None,
            op="tfl.fully_connected",
            keep_num_dims=True,
            quantize="int8",
            absolute=0.03,
        ),
    ],
)
def unused_channels_cleared(
    b: TfliteBuilder, *operands: Expr | None, fused_activation_function: str | None
) -> list[Expr]:
    """Set the unused channels of the operands to zero.

    A PAD writes zeros into them, and a SLICE makes them unused again.
    """
    cleared = list(operands)
    for at in padded_channels.spoilt_operands(b.node):
        x = b.wrap(b.node.inputs[at])
        sizes = list(forms.layout(tuple(sizes_of(x))))
        padded = b.pad(view(b, x, sizes), 3, 0, -sizes[3] % forms.LANES)
        cleared[at] = view(b, b.op("tfl.slice", padded, [0] * len(sizes), sizes), sizes_of(x))
    return b.same_op(*cleared)
