"""Convolutions in three dimensions as convolutions in two.

The depth moves into the batch, and the slices that one window covers lie side by side in the
channels. So one op sums the whole window, and no tensor but the ports has more than four axes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prelite_passes.ir import Array, Node
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import (
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    lowers,
    one_of,
    op,
    require,
    usual,
)
from prelite_passes.tflite.concatenation import joined

_OPTIONS = {
    key: capture(key)
    for axis in "dhw"
    for key in ("padding", f"stride_{axis}", f"dilation_{axis}_factor")
}
_X, _WEIGHTS = capture("x"), constant().named("weights")
_CONVOLUTION = one_of(
    op("tfl.conv_3d", _X, _WEIGHTS, None, **_OPTIONS).unshared(),
    op("tfl.conv_3d_transpose", constant(), _WEIGHTS, _X, None, **_OPTIONS).unshared(),
)

_VOLUME, _BIAS = usual(2, 5, 4, 3, 2, least=1), [0.5, -2.0, 1.0]
_FIXED = usual(2, 3, 2, 3, 3, batched=False)


def _weights(depth: int = 3) -> Array:
    return np.random.default_rng(0).normal(size=(depth, 2, 3, 2, 3))


def _forward(depth: int, **options: Any) -> Example:
    return example(_VOLUME, _weights(depth), _BIAS, op="tfl.conv_3d", absolute=1e-3, **options)


def _transposed(depth: int, shape: list[int], **options: Any) -> Example:
    operands = shape, _weights(depth), _FIXED, _BIAS[:2]
    return example(*operands, op="tfl.conv_3d_transpose", absolute=1e-3, **options)


@lowers(
    _CONVOLUTION.named("convolution") + constant().named("bias"),
    because="a convolution in two dimensions also adds the bias, and applies the activation",
    examples=[
        example(
            example(_VOLUME, _weights(), None, op="tfl.conv_3d", padding="SAME"),
            _BIAS,
            op="tfl.add",
            fused_activation_function="RELU",
            absolute=1e-3,
        )
    ],
)
def volume_convolution_with_bias(
    b: TfliteBuilder, convolution: Expr, bias: Expr, *, fused_activation_function: str
) -> Expr | None:
    """The converter leaves the bias of these ops in an ADD."""
    filters = convolution.shape[-1]
    if bias.shape != (filters,):
        return None
    return in_two_dimensions(b, convolution.value.node, bias, fused_activation_function)


@lowers(
    "tfl.conv_3d",
    "tfl.conv_3d_transpose",
    because="they have only float kernels, and Micro has none",
    last=True,
    examples=[
        _forward(2, padding="SAME", stride_d=2, stride_w=2),
        _forward(2, padding="VALID", stride_d=2, fused_activation_function="RELU"),
        _forward(2, padding="VALID", dilation_d_factor=3, dilation_h_factor=2),
        _forward(11, padding="SAME"),
        _transposed(3, [2, 6, 4, 3, 2], padding="SAME", stride_d=2, stride_h=2),
        _transposed(4, [2, 5, 2, 3, 2], padding="SAME", stride_d=2),
        _transposed(2, [2, 6, 3, 5, 2], padding="VALID", stride_d=2),
        _transposed(2, [2, 9, 3, 5, 2], padding="VALID", stride_d=3),
    ],
)
def volume_convolution(b: TfliteBuilder, *operands: Any, fused_activation_function: str) -> Expr:
    return in_two_dimensions(b, b.node, operands[-1], fused_activation_function)


def in_two_dimensions(b: TfliteBuilder, node: Node, bias: Expr | None, activation: str) -> Expr:
    is_transposed = node.op == "tfl.conv_3d_transpose"
    x, result = b.wrap(node.inputs[2 * is_transposed]), b.wrap(node.output)
    weights = b.wrap(node.inputs[1]).need_constant("its weights")
    depth, height, width, channels = (x.need_size(axis, "a size") for axis in range(1, 5))
    made = [result.need_size(axis, "a size of its result") for axis in range(1, 5)]
    stride, dilation = node.attrs["stride_d"], node.attrs.get("dilation_d_factor", 1)
    dilations = {f"dilation_{a}_factor": node.attrs.get(f"dilation_{a}_factor", 1) for a in "hw"}
    options = {key: node.attrs[key] for key in ("padding", "stride_h", "stride_w")}
    options["fused_activation_function"] = activation
    taps = [tap * dilation for tap in range(len(weights))]
    longer, shorter = (made[0], depth) if is_transposed else (depth, made[0])
    padding = max(0, (shorter - 1) * stride + taps[-1] + 1 - longer) // 2
    padding *= options["padding"] == "SAME"
    slices = b.reshape(x, [-1, depth, height * width, channels])
    offsets = np.zeros(made[-1], np.float32) if bias is None else bias

    def pictures(starts: Sequence[int], step: int, count: int) -> Expr:
        windows = _windows(b, slices, starts, step, count)
        return b.reshape(windows, [-1, height, width, len(starts) * channels])

    if not is_transposed:
        kernel = weights.transpose(4, 1, 2, 0, 3).reshape(made[-1], *weights.shape[1:3], -1)
        windows = pictures([tap - padding for tap in taps], stride, made[0])
        y = b.op("tfl.conv_2d", windows, kernel, offsets, **options, **dilations)
        return b.reshape(y, [-1, *made])
    require(set(dilations.values()) == {1}, "it is dilated in height or width")
    count, phases = -(-made[0] // stride), []
    shape = [b.product([x.size(0), count]), *made[1:]]
    for phase in range(padding, padding + stride):  # Each tap reaches only one slice in a stride.
        reaching = [n for n, tap in enumerate(taps) if (phase - tap) % stride == 0]
        kernel = weights[reaching] if reaching else np.zeros_like(weights[:1])
        kernel = kernel.transpose(3, 1, 2, 0, 4).reshape(made[-1], *weights.shape[1:3], -1)
        windows = pictures([(phase - taps[n]) // stride for n in reaching] or [0], 1, count)
        phases.append(b.op("tfl.transpose_conv", shape, kernel, windows, offsets, **options))
    y = joined(b, phases, 1)
    if count * stride > made[0]:
        y = b.reshape(y, [-1, count * stride, made[1] * made[2], made[3]])[:, : made[0], :, :]
    return b.reshape(y, [-1, *made])


def _windows(b: TfliteBuilder, slices: Expr, starts: Sequence[int], step: int, count: int) -> Expr:
    """Take `count` slices along axis 1 from each start, and join them in the channels.

    Positions outside the axis read as zeros.
    """
    depth, pixels, channels = (slices.need_size(axis, "a size") for axis in (1, 2, 3))
    before = max(0, -min(starts))
    groups = max((before + max(starts)) // step + count, -(-(before + depth) // step))
    padded = b.pad(slices, 1, before, groups * step - before - depth)
    # XNNPACK takes no slice with a step, so the slices of one step share an index.
    grouped = b.reshape(padded, [-1, groups, step * pixels, channels])

    def part(group: int, at: int) -> Expr:
        if (count, step) == (groups, 1):
            return grouped
        # Micro needs bounds for every axis.
        return grouped[:, group : group + count, at * pixels : (at + 1) * pixels, :]

    return joined(b, [part(*divmod(before + start, step)) for start in starts], 3)
