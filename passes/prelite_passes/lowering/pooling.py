"""Pooling."""

import math
from collections.abc import Sequence

import numpy as np

from prelite_passes.ir.types import INT32
from prelite_passes.lowering.windows import Window, patches, pixel_indices, spatial_windows
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    floats,
    lowers,
    require,
    usual,
)

_LOWEST = float(np.finfo(np.float32).min)
_PADDINGS = "SAME", "VALID"


@lowers(
    "MaxPool3D",
    "AvgPool3D",
    because=LACKING,
    examples=[
        example(
            usual(2, 5, 4, 6, 2, least=1),
            ksize=[1, 3, 2, 3, 1],
            strides=[1, 2, 1, 2, 1],
            padding=each,
            absolute=1e-6,
        )
        for each in _PADDINGS
    ],
)
def pool_3d(
    b: Builder, x: Expr, *, ksize: Sequence[int], strides: Sequence[int], padding: str
) -> Expr:
    """Pools each depth slice in 2D, and then pools along the depth."""
    require(ksize[0] == ksize[4] == 1, "it pools over the batch or the channels")
    op, (batch, depth, height, width, channels) = b.node.op.removesuffix("3D"), x.sizes

    def pool(x: Expr, size: Sequence[int], stride: Sequence[int]) -> Expr:
        return b.op(op, x, ksize=[1, *size, 1], strides=[1, *stride, 1], padding=padding)

    x = pool(
        b.reshape(x, [b.product([batch, depth]), height, width, channels]), ksize[2:4], strides[2:4]
    )
    rows, columns = x.size(1), x.size(2)
    x = b.reshape(x, [batch, depth, b.product([rows, columns]), channels])
    x = x if ksize[1] == strides[1] == 1 else pool(x, [ksize[1], 1], [strides[1], 1])
    return b.reshape(x, [batch, x.size(1), rows, columns, channels])


@lowers(
    "MaxPool",
    because="LiteRT's kernel does not pool over channels, or take explicit padding",
    examples=[
        example(
            usual(2, 3, 3, 6, least=1), ksize=[1, 1, 1, 3], strides=[1, 1, 1, 3], padding="VALID"
        ),
        example(
            usual(2, 4, 4, 2, least=1),
            ksize=[1, 3, 2, 1],
            strides=[1, 2, 2, 1],
            padding="EXPLICIT",
            explicit_paddings=[0, 0, 1, 2, 0, 1, 0, 0],
        ),
    ],
)
def padded_or_channel_max_pool(
    b: Builder,
    x: Expr,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int],
    data_format: str,
) -> Expr | None:
    if padding == "EXPLICIT":
        padded = b.op("PadV2", x, np.reshape(explicit_paddings, (4, 2)), _LOWEST)
        return b.same_op(padded, padding="VALID", explicit_paddings=[])[0]
    if data_format != "NHWC" or ksize[3] == 1:
        return None
    require(strides[3] == ksize[3] == math.prod(ksize), "it pools over channels and pixels at once")
    return b.max(b.reshape(x, [*x.sizes[:3], x.size(3) // ksize[3], ksize[3]]), 4)


def first_maxima(b: Builder, x: Expr, windows: Sequence[Window]) -> tuple[Expr, Expr]:
    """Returns each window's pixels, and the position of the first maximum among them."""
    window_pixels = patches(b, x, windows, _LOWEST)
    return window_pixels, b.op("ArgMax", window_pixels, 3, output_type=INT32)


@lowers(
    "MaxPoolWithArgmax",
    because=LACKING,
    examples=[
        example(
            floats(2, 5, 4, 3, low=-2, high=2, least=1),
            ksize=[1, 3, 2, 1],
            strides=[1, 2, 2, 1],
            padding=each,
            include_batch_in_index=each == "SAME",
        )
        for each in _PADDINGS
    ],
)
def with_argmax(
    b: Builder,
    x: Expr,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    include_batch_in_index: bool,
) -> list[Expr]:
    (batch, height, width, channels), windows = (
        x.sizes,
        spatial_windows(ksize[1:3], strides, padding),
    )
    window_pixels, best = first_maxima(b, x, windows)
    numbers = pixel_indices(b, height, width, windows)
    rows, columns, pixels = numbers.sizes
    starts = b.reshape(b.range(b.product([rows, columns])) * pixels, [rows, columns, 1])
    pixel = b.gather(b.reshape(numbers, [-1]), best + starts)
    if include_batch_in_index:
        pixel = pixel + b.reshape(b.range(batch) * b.product([height, width]), [batch, 1, 1, 1])
    return [b.max(window_pixels, 3), b.cast(pixel * channels + b.range(channels), b.result_type(1))]
