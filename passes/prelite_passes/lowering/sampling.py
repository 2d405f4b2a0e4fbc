"""Sampling images at computed coordinates."""

from itertools import product
from typing import Any

import numpy as np

from prelite_passes.ir.types import FLOAT32, INT32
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

_CLOSE: dict[str, Any] = {"absolute": 2e-5}


def _float(b: Builder, size: Size) -> Expr:
    return b.cast(b.expr(size), FLOAT32)


def _pixels(b: Builder, x: Expr) -> Expr:
    """Flattens the images into a table with one row of floats for each pixel."""
    return b.reshape(b.cast(x, FLOAT32), [b.product(x.sizes[:3]), x.size(3)])


def _neighbours(b: Builder, position: Expr) -> list[tuple[Expr, Expr]]:
    """Returns the whole coordinates on either side, with their weights for linear interpolation."""
    low = b.floor(position)
    return [(low, 1.0 - (position - low)), (low + 1.0, position - low)]


@lowers(
    "CropAndResize",
    because=LACKING,
    needs="a constant crop size",
    examples=[
        example(
            fixed(2, 6, 7, 3),
            usual(4, 4, low=-0.2, high=1.2),
            integers(4, high=2),
            size,
            method=method,
            extrapolation_value=0.5,
            **_CLOSE,
        )
        for size, method in [([3, 4], "bilinear"), ([1, 3], "nearest")]
    ]
    + [
        example(
            fixed(1, 64, 50, 1),
            usual(40, 4, low=0, high=1, adjust=lambda x: x * [1, 1, 0, 0] + [0, 0, 0, 1]),
            integers(40, high=1),
            [14, 14],
            absolute=1e-4,
        ),
        *(
            example(
                fixed(1, size, size, 1, hidden=True), [[0.0, 0.0, 1.0, 1.0]], [0], [7, 7], **_CLOSE
            )
            for size in (8, 15)
        ),
    ],
)
def crop_and_resize(
    b: Builder,
    images: Expr,
    boxes: Expr,
    image_indices: Expr,
    size: Expr,
    *,
    method: str,
    extrapolation_value: float,
) -> Expr:
    table, (_, height, width, _) = _pixels(b, images), images.sizes
    ends, positions = [_float(b, each) - 1.0 for each in (height, width)], []
    for axis, count in enumerate(size.need_constant("the size of its crops").tolist()):
        start, stop = boxes[:, axis, None], boxes[:, axis + 2, None]
        # Rounding decides whether an edge is inside, so the converter must not fold this divisor.
        # The zero that hides it is computed unless both the box and the image's size are constant.
        span = (stop - start) * ends[axis]
        step = span / (b.cast(span < span, FLOAT32) + max(1.0, count - 1.0))
        along = start * ends[axis] + np.arange(count, dtype="f") * step
        positions.append(along if count > 1 else 0.5 * (start + stop) * ends[axis])
    y, x = positions[0][:, :, None], positions[1][:, None, :]

    is_inside = b.cast((y >= 0.0) & (y <= ends[0]), FLOAT32) * b.cast(
        (x >= 0.0) & (x <= ends[1]), FLOAT32
    )

    def read(row: Expr, column: Expr, weight: Expr) -> Expr:
        row, column = (
            b.cast(b.clip(v, 0.0, end), INT32) for v, end in zip((row, column), ends, strict=True)
        )
        found = b.gather(table, (image_indices[:, None, None] * height + row) * width + column)
        return found * (weight * is_inside)[..., None]

    if method == "bilinear":
        # The weights have no channel axis, so multiplying them together first saves work.
        rows, columns = (_neighbours(b, each) for each in (y, x))
        terms = [
            read(row, column, row_weight * column_weight)
            for (row, row_weight), (column, column_weight) in product(rows, columns)
        ]
        values = (terms[0] + terms[1]) + (terms[2] + terms[3])
    else:
        values = read(b.floor(y + 0.5), b.floor(x + 0.5), is_inside)
    return (
        values + (1.0 - is_inside[..., None]) * extrapolation_value
        if extrapolation_value
        else values
    )


def _apply_fill_mode(b: Builder, position: Expr, length: Expr, mode: str) -> Expr:
    """Maps a coordinate outside the image to the one inside that the fill mode reads."""
    last = length - 1.0
    if mode == "REFLECT":
        in_period = position % (2.0 * length)
        beyond = b.where(in_period >= length, 2.0 * length - in_period - 1.0, in_period)
        mirrored = -position % (2.0 * length)
        before = b.where(mirrored > length, 2.0 * length - mirrored, mirrored - 1.0)
        position = b.where(position < 0.0, before, b.where(position > last, beyond, position))
    if mode == "WRAP":
        period = b.maximum(last, 1.0)
        before = position + length * (b.floor(-position / period) + 1.0)
        position = b.where(
            position < 0.0,
            before,
            b.where(position > last, position - length * b.floor(position / period), position),
        )
    return position if mode == "CONSTANT" else b.clip(position, 0.0, last)


_TRANSFORM = np.array([[0.9, 0.3, -2.2, -0.4, 1.1, 1.7, 0.01, -0.02]], np.float32)


@lowers(
    "ImageProjectiveTransformV2",
    "ImageProjectiveTransformV3",
    because=LACKING,
    examples=[
        example(
            usual(2, 5, 6, 2, least=1),
            _TRANSFORM,
            [7, 8],
            0.5,
            op="ImageProjectiveTransformV3",
            interpolation=how,
            fill_mode=mode,
            **_CLOSE,
        )
        for how in ("BILINEAR", "NEAREST")
        for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
    ],
)
def projective(
    b: Builder,
    images: Expr,
    transforms: Expr,
    size: Expr,
    fill: Expr | None = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Expr:
    """Samples the input at ((a0 x + a1 y + a2) / k, (a3 x + a4 y + a5) / k).

    Here (x, y) is the output pixel, a0 to a7 are the transform, and k = a6 x + a7 y + 1.
    """
    table, (batch, height, width, _) = _pixels(b, images), images.sizes
    rows, columns = (b.cast(b.range(count), FLOAT32) for count in b.elements(size, 2))
    factors = [transforms[:, n, None, None] for n in range(8)]
    divisor = factors[6] * columns + factors[7] * rows[:, None] + 1.0
    x, y = (
        (factors[n] * columns + factors[n + 1] * rows[:, None] + factors[n + 2]) / divisor
        for n in (0, 3)
    )
    lengths = _float(b, height), _float(b, width)
    y, x = (
        _apply_fill_mode(b, y, lengths[0], fill_mode),
        _apply_fill_mode(b, x, lengths[1], fill_mode),
    )

    def read(row: Expr, column: Expr) -> Expr:
        is_inside = (row >= 0.0) & (row < lengths[0]) & (column >= 0.0) & (column < lengths[1])
        row, column = (b.cast(b.where(is_inside, each, 0.0), INT32) for each in (row, column))
        found = b.gather(table, (b.range(batch)[:, None, None] * height + row) * width + column)
        return b.where(is_inside[..., None], found, 0.0 if fill is None else fill)

    if interpolation == "BILINEAR":
        corners = product(_neighbours(b, y), _neighbours(b, x))
        terms = [
            read(row, column) * (row_weight * column_weight)[..., None]
            for (row, row_weight), (column, column_weight) in corners
        ]
        return b.cast((terms[0] + terms[1]) + (terms[2] + terms[3]), images.dtype)
    return b.cast(
        read(*(b.sign(each) * b.floor(b.abs(each) + 0.5) for each in (y, x))), images.dtype
    )
