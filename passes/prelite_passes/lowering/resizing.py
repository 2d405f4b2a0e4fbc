"""Resizing images."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    Size,
    example,
    fixed,
    integers,
    lowers,
    usual,
)

_IMAGE = usual(2, 6, 7, 2, least=1)
_CLOSE: dict[str, Any] = {"absolute": 1e-5}
_FEW_TAPS = 4
_TABLE_STEPS = 1024.0
"""TensorFlow looks its cubic weights up in a table with this many steps."""

Taps = tuple[Expr, Expr]
"""The input pixels that make up each output pixel, and their weights. Both are [outputs, taps]."""


def _resample(b: Builder, x: Expr, taps: Callable[[int], Taps]) -> Expr:
    """Resamples one axis after the other.

    Rows are cheaper to gather than columns, so they come last if the image grows.
    """
    x, (_, before, *_), taps_by_axis = (
        b.cast(x, FLOAT32),
        x.shape,
        {axis: taps(axis) for axis in (1, 2)},
    )
    for axis in (2, 1) if (taps_by_axis[1][0].shape[0] or 0) > (before or 0) else (1, 2):
        positions, weights = taps_by_axis[axis]
        positions = b.clip(b.cast(positions, INT32), 0, x.size(axis) - 1)
        count, trailing_ones = positions.need_size(1, "the number of taps"), [1] * (3 - axis)
        if count > _FEW_TAPS:
            x = b.sum(
                b.gather(x, positions, axis) * b.reshape(weights, [*weights.sizes, *trailing_ones]),
                axis + 1,
            )
            continue
        terms = (
            b.gather(x, positions[:, n], axis)
            * b.reshape(weights[:, n], [weights.size(0), *trailing_ones])
            for n in range(count)
        )
        x = reduce(lambda total, term: total + term, list(terms))
    return x


def _range_column(b: Builder, count: Size) -> Expr:
    return b.cast(b.range(count), FLOAT32)[:, None]


def _scale(b: Builder, before: Size, after: Size, align_corners: bool) -> Expr:
    old, new = (b.cast(b.expr(each), FLOAT32) for each in (before, after))
    return b.where(new > 1.0, (old - 1.0) / (new - 1.0), old / new) if align_corners else old / new


def _normalized_weights(b: Builder, positions: Expr, length: Size, weights: Expr) -> Expr:
    """Zeroes the weights of taps outside the image, and scales the others to sum to one."""
    weights = b.where(
        (positions >= 0.0) & (positions < b.cast(b.expr(length), FLOAT32)), weights, 0.0
    )
    total = b.sum(weights, 1, keep=True)
    return weights / b.where(b.abs(total) > 1e-30, total, 1.0)


def _cubic(b: Builder, x: Expr, slope: float) -> Expr:
    """Evaluates Keys' cubic kernel at the distance x. `slope` is its slope at distance 1."""
    near = ((slope + 2) * x - (slope + 3)) * x * x + 1.0
    far = ((slope * x - 5 * slope) * x + 8 * slope) * x - 4 * slope
    return b.where(x <= 1.0, near, b.where(x < 2.0, far, 0.0))


@lowers(
    "ResizeBicubic",
    because=LACKING,
    examples=[
        example(_IMAGE, [9, 4], half_pixel_centers=True, **_CLOSE),
        example(_IMAGE, [4, 11], align_corners=True, **_CLOSE),
        example(
            fixed(2, 6, 7, 2, hidden=True),
            integers(2, low=2, high=9, batched=False, edges=False),
            **_CLOSE,
        ),
    ],
)
def bicubic(
    b: Builder, x: Expr, size: Expr, *, align_corners: bool, half_pixel_centers: bool
) -> Expr:
    def taps(axis: int) -> Taps:
        after, shift = b.elements(size, 2)[axis - 1], 0.5 * half_pixel_centers
        centers = (_range_column(b, after) + shift) * _scale(
            b, x.size(axis), after, align_corners
        ) - shift
        whole, offsets = b.floor(centers), np.array([-1, 0, 1, 2], np.float32)
        distances = b.abs(b.round((centers - whole) * _TABLE_STEPS) / _TABLE_STEPS - offsets)
        positions, weights = (
            whole + offsets,
            _cubic(b, distances, -0.5 if half_pixel_centers else -0.75),
        )
        return positions, _normalized_weights(
            b, positions, x.size(axis), weights
        ) if half_pixel_centers else weights

    return _resample(b, x, taps)


@lowers(
    "ResizeArea",
    because=LACKING,
    needs="static sizes",
    examples=[
        example(_IMAGE, [4, 9], **_CLOSE),
        example(_IMAGE, [1, 3], align_corners=True, **_CLOSE),
    ],
)
def area(b: Builder, x: Expr, size: Expr, *, align_corners: bool) -> Expr:
    """Weights each input pixel by how much of the output pixel's area it covers."""

    def taps(axis: int) -> Taps:
        after = int(size.need_constant("the new size")[axis - 1])
        scale = _scale(b, x.need_size(axis, "the picture's size"), after, align_corners)
        start, end = _range_column(b, after) * scale, (_range_column(b, after) + 1.0) * scale
        positions = b.floor(start) + np.arange(
            math.ceil(scale.need_constant("its scale")) + 1, dtype="f"
        )
        return positions, b.relu(
            b.minimum(positions + 1.0, end) - b.maximum(positions, start)
        ) / scale

    return _resample(b, x, taps)


def _lanczos(radius: int) -> tuple[float, Callable[[Builder, Expr], Expr]]:
    """Returns the radius and the kernel sinc(x) * sinc(x / radius)."""

    def kernel(b: Builder, x: Expr) -> Expr:
        angle = math.pi * x
        wave = radius * b.sin(angle) * b.sin(angle / float(radius)) / b.square(angle)
        return b.where(x > float(radius), 0.0, b.where(x <= 1e-3, 1.0, wave))

    return radius, kernel


def _mitchell(b: Builder, x: Expr) -> Expr:
    """Evaluates the Mitchell-Netravali kernel with B = C = 1/3."""
    near = (7 / 6 * x - 2.0) * x * x + 8 / 9
    return b.where(
        x < 1.0, near, b.where(x < 2.0, ((-7 / 18 * x + 2.0) * x - 10 / 3) * x + 16 / 9, 0.0)
    )


_KERNELS: dict[str, tuple[float, Callable[[Builder, Expr], Expr]]] = {
    **{f"lanczos{radius}": _lanczos(radius) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda b, x: b.where(x < 1.5, b.exp(-2.0 * x * x), 0.0)),
    "box": (1, lambda b, x: 0.5 * (b.cast(x < 0.5, FLOAT32) + b.cast(x <= 0.5, FLOAT32))),
    "triangle": (1, lambda b, x: b.relu(1.0 - x)),
    "keyscubic": (2, lambda b, x: _cubic(b, x, -0.5)),
    "mitchellcubic": (2, _mitchell),
}


@lowers(
    "ScaleAndTranslate",
    because=LACKING,
    needs="static sizes, with `antialias`",
    examples=[
        example(
            _IMAGE,
            [4, 9],
            [0.6, 1.3],
            [0.2, -1.0],
            kernel_type=name,
            antialias=bool(n % 2),
            **_CLOSE,
        )
        for n, name in enumerate(_KERNELS)
    ],
)
def scale_and_translate(
    b: Builder, x: Expr, size: Expr, scale: Expr, shift: Expr, *, kernel_type: str, antialias: bool
) -> Expr:
    radius, kernel = _KERNELS[kernel_type.lower()]

    def taps(axis: int) -> Taps:
        width, step = 1.0, 1.0 / scale[axis - 1]
        if antialias:
            x.need_size(axis, "the picture's size")
            width = max(1.0, float(step.need_constant("its scale")))
        centers = (_range_column(b, b.elements(size, 2)[axis - 1]) + 0.5) * step - step * shift[
            axis - 1
        ]
        offsets = np.arange(math.floor(2 * radius * width) + 1, dtype="f")
        positions = b.ceil(centers - (radius * width + 0.5)) + offsets
        weights = kernel(b, b.abs(positions + 0.5 - centers) * (1 / width))
        is_inside = (centers >= 0.0) & (centers <= b.cast(b.expr(x.size(axis)), FLOAT32))
        return positions, b.where(
            is_inside, _normalized_weights(b, positions, x.size(axis), weights), 0.0
        )

    return _resample(b, x, taps)


_PIXELS = integers(2, 6, 7, 2, high=256, dtype="uint8", least=1)


@lowers(
    "ResizeBilinear",
    because="LiteRT's kernel returns its input's type, where TensorFlow returns float32",
    examples=[example(_PIXELS, [4, 9], half_pixel_centers=True, absolute=1e-3)],
)
def bilinear_of_integers(b: Builder, x: Expr, size: Expr) -> Expr | None:
    return None if x.dtype == FLOAT32 else b.same_op(b.cast(x, FLOAT32), size)[0]


@lowers(
    "ResizeNearestNeighbor",
    because="LiteRT's kernel does not take int32 or int64",
    examples=[example(integers(2, 6, 7, 1, high=2**31, least=1), [9, 4], half_pixel_centers=True)],
)
def nearest_of_integers(b: Builder, x: Expr, size: Expr) -> Expr | None:
    """Resizes the positions along each axis as floats, and gathers the integers from there."""
    if x.dtype not in (INT32, INT64):
        return None
    for axis, after in enumerate(b.elements(size, 2), 1):
        positions = b.reshape(_range_column(b, x.size(axis)), [1, x.size(axis), 1, 1])
        (picked,) = b.same_op(positions, b.expr([after, 1]))
        x = b.gather(x, b.cast(b.reshape(picked, [after]), INT32), axis)
    return x
