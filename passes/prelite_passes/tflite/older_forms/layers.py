"""Layers with weights, in forms that older releases have."""

from functools import partial

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, lowers, usual

_newer = partial(lowers, because="older releases lack this form")


def _weights(*shape: int) -> Array:
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@_newer(
    "tfl.fully_connected",
    examples=[
        example(usual(2, 3, 4, least=1), _weights(5, 4), keep_num_dims=True, absolute=1e-5),
        example(
            fixed(2, 3, 4), _weights(5, 4), _weights(5), keep_num_dims=True, quantize="int16x8"
        ),
    ],
    counter_examples=[example(fixed(2, 4), _weights(5, 4), keep_num_dims=True)],
    quantized=True,
)
def dense_that_gives_a_matrix(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> Expr | None:
    if not b.node.attrs.get("keep_num_dims") or x.rank == 2:
        return None
    (rows,) = b.same_op(x, weights, bias, keep_num_dims=False)
    sizes = x.sizes[:-1]
    if x.shape[:-1].count(None) == 1:
        sizes = [-1 if isinstance(size, Expr) else size for size in sizes]
    return b.reshape(rows, [*sizes, weights.size(0)])


@_newer(
    "tfl.transpose_conv",
    examples=[
        example(
            *([1, 4, 4, 3], _weights(3, 2, 2, 2), fixed(1, 3, 3, 2), _weights(3)),
            padding="VALID",
            fused_activation_function="RELU",
            absolute=1e-5,
        )
    ],
)
def activation_as_an_op(
    b: TfliteBuilder, *operands: Expr | None, fused_activation_function: str
) -> Expr | None:
    if fused_activation_function == "NONE":
        return None
    (y,) = b.same_op(*operands, fused_activation_function="NONE")
    return b.activation(y, fused_activation_function)


@_newer(
    "tfl.conv_2d",
    examples=[
        example(
            *(usual(2, 4, 4, 6, least=1), _weights(9, 2, 2, 2), _weights(9)),
            fused_activation_function="RELU",
            absolute=1e-5,
        )
    ],
    counter_examples=[example(fixed(1, 4, 4, 2), _weights(9, 2, 2, 2), _weights(9))],
)
def one_convolution_for_each_group(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr, *, fused_activation_function: str
) -> Expr | None:
    groups = x.need_size(3, "its channels") // weights.need_size(3, "its channels")
    if groups < 2:
        return None
    filters = np.split(weights.need_constant("its weights"), groups)
    biases = np.split(bias.need_constant("its bias"), groups)
    operands = zip(b.split(x, groups, 3), filters, biases, strict=True)
    return b.concat([b.same_op(*each)[0] for each in operands], 3)
