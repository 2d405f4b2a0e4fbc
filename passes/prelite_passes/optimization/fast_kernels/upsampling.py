"""Nearest upsampling, alone and before a convolution."""

from typing import Any

import numpy as np

from prelite_passes.ir import Array, Type
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.windows import STEPS
from prelite_passes.optimization.fast_kernels.transposed_convolutions import by_pixels
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.pattern import Pattern
from prelite_passes.rewrite.rules import (
    ANY,
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    floats,
    lowers,
    many,
    one_of,
    op,
    require,
    usual,
)

_RESIZE = "tfl.resize_nearest_neighbor"
_LEAST_CHANNELS, _LEAST_SIDE = 16, 4
"""Below these sizes, the new copies and the border cost about as much as the products saved."""
_MERGED_TAPS = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)
"""For each of the four results that a doubled pixel reaches, this marks the taps that read it."""


def _repeated(x: Pattern) -> Pattern:
    return op("tfl.tile", op(("tfl.reshape", "tfl.expand_dims"), x, ANY), constant()).unshared()


_ROWS = _repeated(capture("x")).named("rows")
_TWICE_REPEATED = _repeated(one_of(_ROWS, op("tfl.reshape", _ROWS, ANY))).named("columns")


def _tiled(rows: list[int], columns: list[int]) -> Example:
    x = example(example(floats(2, 3, 4, 2), 2, op="tfl.expand_dims"), rows, op="tfl.tile")
    x = example(example(x, [-1, 6, 4, 1, 2], op="tfl.reshape"), columns, op="tfl.tile")
    return example(x, [-1, 6, 12, 2], op="tfl.reshape")


@lowers(
    op("tfl.reshape", _TWICE_REPEATED, ANY),
    because="one resize copies each pixel once, where Keras 3 writes two TILE ops",
    examples=[_tiled([1, 1, 2, 1, 1], [1, 1, 1, 3, 1])],
    counter_examples=[
        _tiled([1, 2, 1, 1, 1], [1, 1, 1, 3, 1]),
        _tiled([1, 1, 2, 1, 1], [1, 1, 3, 1, 1]),
    ],
)
def upsampling_in_one_op(b: TfliteBuilder, x: Expr, rows: Expr, columns: Expr) -> Expr | None:
    if x.rank != 4 or (rows.rank, columns.rank) != (5, 5):
        return None
    height, width, channels = (x.need_size(axis, "a size") for axis in (1, 2, 3))
    down, across = rows.need_size(2, "a factor"), columns.need_size(3, "a factor")
    sizes = [height * down, width * across]
    steps = [
        (rows.operands_of("tfl.tile")[0], (height, 1, width, channels)),
        (rows, (height, down, width, channels)),
        (columns.operands_of("tfl.tile")[0], (sizes[0], width, 1, channels)),
        (columns, (sizes[0], width, across, channels)),
        (b.wrap(b.node.output), (*sizes, channels)),
    ]
    tiles = (each.operands_of("tfl.tile")[1].need_constant("a count") for each in (rows, columns))
    if any(each.shape[1:] != shape for each, shape in steps) or any(n[0] != 1 for n in tiles):
        return None
    return b.op(_RESIZE, x, sizes, half_pixel_centers=True)


def _upsampled(*sizes: int) -> Example:
    type = Type(FLOAT32, (None, *sizes, 16))
    return example(usual(2, 4, 5, 16, least=1), list(sizes), op=_RESIZE, to=type)


def _convolved(x: Example, channels: int = 16, **options: Any) -> Example:
    weights = np.random.default_rng(0).normal(size=(2, 3, 3, channels))
    options = {"op": "tfl.conv_2d", "padding": "SAME", "absolute": 1e-4, **options}
    return example(x, weights, [1.0, -2.0], **options)


_DOUBLED = op(_RESIZE, capture("x"), constant(), align_corners=False).unshared().named("doubled")
_OTHERS = many("others")
_JOINED = one_of(
    op("tfl.concatenation", _DOUBLED, _OTHERS).unshared(),
    op("tfl.concatenation", _OTHERS, _DOUBLED).unshared().named("as_last"),
)
_SKIP = usual(2, 8, 10, 3, least=1)


@lowers(
    op(
        "tfl.conv_2d",
        *(one_of(_DOUBLED, _JOINED), constant().named("weights"), capture("bias")),
        padding="SAME",
        **dict.fromkeys(STEPS, 1),
    ),
    because="a 3x3 window on doubled pixels covers only 2x2 of them, so 4 taps do the work of 9",
    examples=[
        _convolved(_upsampled(8, 10), fused_activation_function="RELU"),
        _convolved(example(_upsampled(8, 10), _SKIP, op="tfl.concatenation", axis=-1), 19),
        _convolved(
            example(_SKIP, _upsampled(8, 10), op="tfl.concatenation", axis=3),
            19,
            fused_activation_function="RELU",
        ),
    ],
    counter_examples=[_convolved(_upsampled(8, 15)), _convolved(_upsampled(8, 10), stride_h=2)],
)
def convolution_before_upsampling(
    b: TfliteBuilder,
    x: Expr,
    doubled: Expr,
    weights: Expr,
    bias: Expr | None,
    others: list[Expr] | None = None,
    as_last: Expr | None = None,
    *,
    fused_activation_function: str,
) -> Expr | None:
    """Fold an upsampling by 2 into the 3x3 convolution that follows it.

    Whatever is concatenated with the doubled picture, as in a U-Net, gets a convolution of its own.
    """
    height, width, channels = (x.need_size(axis, "a size") for axis in (1, 2, 3))
    sizes = doubled.operands_of(_RESIZE)[1].need_constant("its size").tolist()
    require(sizes == [2 * height, 2 * width], "it does not double the picture")
    require(channels >= _LEAST_CHANNELS and min(height, width) >= _LEAST_SIDE, "it is small")
    depth = channels + sum(each.need_size(3, "the channels") for each in others or ())
    kernel, offsets = (
        tensors.float_array(weights.value),
        tensors.float_array(None if bias is None else bias.value),
    )
    if kernel is None or offsets is None or kernel.shape[1:] != (3, 3, depth):
        return None
    if not others:
        return _on_doubled(b, x, kernel, offsets, fused_activation_function)
    if b.node.inputs[0].node.attrs.get("axis") not in (-1, 3):
        return None
    own, rest = np.split(kernel if as_last is None else np.roll(kernel, channels, 3), [channels], 3)
    y = _on_doubled(b, x, own, np.zeros_like(offsets), "NONE")
    (z,) = b.same_op(b.concat(others, 3), rest.copy(), bias, fused_activation_function="NONE")
    return b.op("tfl.add", y, z, fused_activation_function=fused_activation_function)


def _on_doubled(b: TfliteBuilder, x: Expr, kernel: Array, offsets: Array, activation: str) -> Expr:
    """Convolve the doubled `x`, as a transposed convolution of `x` with a 4x4 window."""
    merged = np.einsum("it,ju,ftuc->fijc", _MERGED_TAPS, _MERGED_TAPS, kernel, optimize=True)
    kept = [range(1, 1 + 2 * x.need_size(axis, "a size")) for axis in (1, 2)]
    return by_pixels(b, x, merged, offsets, 2, kept, activation)
