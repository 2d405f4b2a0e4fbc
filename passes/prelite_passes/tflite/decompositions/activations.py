"""Activations whose kernels exist only for some types."""

from functools import partial

from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, lowers, usual

_LEAST_NORM = 1e-6
"""The float kernel of L2_NORMALIZATION never divides by less than this."""

_spelled_out = partial(
    lowers,
    because="some types have no such kernel",
    examples=[example(usual(3, 8, low=-9, high=9, least=1), absolute=1e-5)],
)


@_spelled_out("tfl.relu_n1_to_1")
def clipped_to_one(b: TfliteBuilder, x: Expr) -> Expr:
    return b.clip(x, -1.0, 1.0)


@_spelled_out("tfl.relu_0_to_1")
def clipped_from_zero_to_one(b: TfliteBuilder, x: Expr) -> Expr:
    return b.clip(x, 0.0, 1.0)


@_spelled_out("tfl.hard_swish")
def hard_swish(b: TfliteBuilder, x: Expr) -> Expr:
    return x * (b.op("tfl.add", x, 3.0, fused_activation_function="RELU6") * (1 / 6))


@_spelled_out("tfl.log_softmax")
def log_softmax(b: TfliteBuilder, x: Expr) -> Expr:
    shifted = x - b.max(x, -1, keep=True)
    return shifted - b.log(b.sum(b.exp(shifted), -1, keep=True))


@_spelled_out("tfl.l2_normalization")
def l2_normalization(b: TfliteBuilder, x: Expr) -> Expr:
    return x * b.op("tfl.rsqrt", b.maximum(b.sum(x * x, -1, keep=True), _LEAST_NORM**2))


@_spelled_out("tfl.prelu", examples=[example(usual(3, 4, least=1), [0.4, -0.1, 2.0, 0.0])])
def prelu(b: TfliteBuilder, x: Expr, slopes: Expr) -> Expr:
    return b.relu(x) + b.minimum(x, 0.0) * slopes
