"""A transposed convolution as a plain one, whose channels are the pixels of one stride."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prelite_passes.ir import Array, Type
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.tfl import ACTIVATIONS
from prelite_passes.ops.windows import same_padding
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, lowers, require

LEAST_FILTERS = 8
"""XNNPACK's float kernels compute at least this many filters at once."""
LEAST_CHANNELS = 8
"""With fewer channels, the new copies cost more than the products."""


def _example(taps: int, stride: int, made: list[int], filters: int = 2, **options: Any) -> Example:
    random = np.random.default_rng(0)
    weights, bias = random.normal(size=(filters, taps, taps, 8)), random.normal(size=filters)
    options = {"padding": "SAME", "stride_h": stride, "stride_w": stride, **options}
    return example([2, *made, filters], weights, fixed(2, 3, 4, 8), bias, absolute=1e-4, **options)


@lowers(
    "tfl.transpose_conv",
    because="XNNPACK takes no TRANSPOSE_CONV with an open batch, and computes at least 8 filters "
    "at once, on Arm too, which the pixels of one stride can fill",
    examples=[
        _example(4, 2, [6, 8], fused_activation_function="RELU"),
        _example(3, 2, [5, 8]),
        _example(7, 2, [6, 7]),
        _example(2, 3, [9, 11], padding="VALID"),
    ],
    counter_examples=[
        _example(4, 2, [6, 8], filters=8),
        _example(3, 1, [3, 4]),
        _example(3, 2, [6, 4], stride_w=1),
    ],
)
def transposed_convolution_by_pixels(
    b: TfliteBuilder,
    sizes: Expr,
    weights: Expr,
    x: Expr,
    bias: Expr | None,
    *,
    padding: str,
    stride_h: int,
    stride_w: int,
    fused_activation_function: str,
) -> Expr | None:
    kernel = tensors.float_array(weights.value)
    if kernel is None or not stride_h == stride_w > 1:
        return None
    filters, *window, channels = kernel.shape
    require(filters < LEAST_FILTERS or sizes.constant is None, "it is fast as it is")
    require(channels >= LEAST_CHANNELS, "it has few channels")
    require(fused_activation_function in ("NONE", *ACTIVATIONS), "kernels differ on its activation")
    kept = []
    for axis, taps in enumerate(window, 1):
        made, size = b.wrap(b.node.output).need_size(axis, "a size"), x.need_size(axis, "a size")
        before, after = (padding == "SAME" and same_padding(made, taps, stride_h, 1)) or (0, 0)
        require(size == (before + made + after - taps) // stride_h + 1, "its sizes do not fit")
        kept.append(range(before, before + made))
    offsets = np.zeros(filters) if bias is None else bias.need_constant("its bias")
    return by_pixels(b, x, kernel, offsets, stride_h, kept, fused_activation_function)


def by_pixels(
    b: TfliteBuilder,
    x: Expr,
    kernel: Array,
    bias: Array,
    stride: int,
    kept: Sequence[range],
    activation: str,
) -> Expr:
    """Compute a transposed convolution as a CONV_2D and a DEPTH_TO_SPACE.

    `kept` gives the rows and the columns of the uncropped result to return.
    """
    filters, *window, channels = kernel.shape
    rows, columns = steps = [-(-taps // stride) for taps in window]
    filled = np.pad(kernel, [(0, 0), *((0, -taps % stride) for taps in window), (0, 0)])
    split = filled.reshape(filters, rows, stride, columns, stride, channels)[:, ::-1, :, ::-1]
    weights = split.transpose(2, 4, 0, 1, 3, 5).reshape(-1, rows, columns, channels)
    amounts = [
        (
            count - 1 - part[0] // stride,
            max(0, part[-1] // stride + 1 - x.need_size(axis, "a size")),
        )
        for axis, count, part in zip((1, 2), steps, kept, strict=True)
    ]
    y = b.op(
        "tfl.conv_2d",
        b.op("tfl.pad", x, [(0, 0), *amounts, (0, 0)]) if np.any(amounts) else x,
        np.ascontiguousarray(weights),
        np.tile(bias, stride**2),
        padding="VALID",
        fused_activation_function=activation,
    )
    sides = [stride * y.need_size(axis, "a size") for axis in (1, 2)]
    type = Type(FLOAT32, (y.shape[0], *sides, filters))
    y = b.op("tfl.depth_to_space", y, block_size=stride, to=type)
    down, across = (slice(part[0] % stride, part[0] % stride + len(part)) for part in kept)
    return y if sides == list(map(len, kept)) else y[:, down, across, :]
