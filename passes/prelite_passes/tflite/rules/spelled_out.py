"""Ops that the target lacks, as formulas of ops that it has."""

import math
import operator
from functools import partial, reduce
from typing import Any

import numpy as np

from prelite_passes.ir import Type
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, integers
from prelite_passes.rewrite.views import as_results, sizes_of, view, with_rank
from prelite_passes.targets import refused_forms as forms
from prelite_passes.tflite.lacking import lacked, legalizes

_spelled_out = partial(
    legalizes, because="the runtime has no such kernel", only_if=lacked(), quantized=False
)
_PICTURE, _COUNTS = fixed(1, 4, 4, 5), integers(3, 4, low=-99, high=99, batched=False)


@_spelled_out(
    "tfl.arg_min",
    examples=[example(fixed(3, 4), 1, output_type=INT32), example(_COUNTS, 0, output_type=INT32)],
)
def index_of_the_least(b: TfliteBuilder, x: Expr, axis: Expr) -> Expr | None:
    """Write ARG_MIN as ARG_MAX of the negation.

    For integers, -1 - x reverses the order and cannot overflow.
    """
    if x.dtype not in (FLOAT32, INT32) or b.target.lacks("tfl.arg_max", x.dtype):
        return None
    reverse = -x if x.dtype == FLOAT32 else -1 - x
    return b.op("tfl.arg_max", reverse, axis, output_type=b.result_type())


@_spelled_out("tfl.squared_difference", examples=[example(_COUNTS, 7)])
def squared_difference_of_integers(b: TfliteBuilder, x: Expr, y: Expr) -> Expr | None:
    if x.dtype != INT32:
        return None
    difference = x - y
    return difference * difference


@_spelled_out("tfl.pow", examples=[example(_COUNTS, 3)])
def power_of_integers(b: TfliteBuilder, x: Expr, exponent: Expr) -> Expr | None:
    """Write a power with a constant exponent below 32 as repeated multiplication.

    Any base other than -1, 0 and 1 overflows at an exponent of 32.
    """
    count = exponent.fact.scalar() if x.dtype == INT32 and not exponent.rank else None
    return reduce(operator.mul, [x] * count) if isinstance(count, int) and 0 < count < 32 else None


@_spelled_out(
    "tfl.bucketize",
    examples=[example(fixed(3, 4), boundaries=[-0.5, 0.0, 1.0], to=Type(INT32, (3, 4)))],
)
def bucket_by_counting(b: TfliteBuilder, x: Expr, *, boundaries: Any) -> list[Expr] | None:
    """Counts the boundaries above each value, so that NaN falls into the last bucket."""
    if x.dtype != FLOAT32 or not (count := len(boundaries or ())):
        return None
    column = b.tile(view(b, x, with_rank([math.prod(sizes_of(x)), 1])), with_rank([count]))
    is_below = column < np.reshape(boundaries, with_rank([count]))
    return as_results(b, count - b.sum(b.cast(is_below, INT32), -1, keep=True))


@_spelled_out(
    "tfl.softmax",
    only_if=lacked(forms.has_beta),
    examples=[example(fixed(3, 4), beta=2.0, absolute=1e-6)],
)
def softmax_of_a_product(b: TfliteBuilder, x: Expr, *, beta: float) -> Expr:
    return b.op("tfl.softmax", x * beta)


_WINDOW: dict[str, Any] = {"filter_height": 2, "filter_width": 3, "padding": "SAME"}


@_spelled_out("tfl.l2_pool_2d", examples=[example(_PICTURE, **_WINDOW, absolute=1e-5)])
def root_of_the_mean_square(b: TfliteBuilder, x: Expr, *, fused_activation_function: str) -> Expr:
    options = {key: b.node.attrs[key] for key in (*_WINDOW, "stride_h", "stride_w")}
    mean = b.op("tfl.average_pool_2d", x * x, **options)
    return b.activation(b.sqrt(mean), fused_activation_function)


@_spelled_out(
    "tfl.local_response_normalization",
    examples=[
        example(
            _PICTURE, radius=1, bias=2.0, alpha=0.3, beta=0.75, to=Type(FLOAT32, _PICTURE.shape)
        )
    ],
)
def local_response(
    b: TfliteBuilder, x: Expr, *, radius: int, bias: float, alpha: float, beta: float
) -> Expr | None:
    """Compute the normalization with a dense layer, whose weights are a band matrix.

    The layer sums the squares of the neighbouring channels.
    """
    if b.target.lacks("tfl.pow"):
        return None
    channels = np.arange(x.need_size(-1, "its channels"))
    band = alpha * (abs(channels[:, None] - channels) <= radius)
    offsets = np.full(len(channels), float(bias))
    sums = b.op("tfl.fully_connected", x * x, band, offsets, keep_num_dims=True)
    return x * b.op("tfl.pow", sums, -beta)
