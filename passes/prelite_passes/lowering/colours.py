"""Colour spaces and colour adjustments."""

from typing import Any

import numpy as np

from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    floats,
    lowers,
    usual,
)

_IMAGE = floats(2, 3, 4, 3, low=0, high=1)
_CLOSE: dict[str, Any] = {"absolute": 2e-6}


def _to_hsv(b: Builder, rgb: Expr) -> list[Expr]:
    red, green, blue = b.split(rgb, 3, -1)
    value = b.max(rgb, -1, keep=True)
    chroma = value - b.min(rgb, -1, keep=True)
    sixths = b.where(
        b.equal(green, value), (blue - red) / chroma + 2.0, (red - green) / chroma + 4.0
    )
    hue = b.where(
        chroma > 0.0, b.where(b.equal(red, value), (green - blue) / chroma, sixths) / 6.0, 0.0
    )
    return [b.where(hue < 0.0, hue + 1.0, hue), b.where(value > 0.0, chroma / value, 0.0), value]


def _hue_to_rgb(b: Builder, hue: Expr) -> Expr:
    """Returns the RGB colour that has this hue, with saturation and value 1."""
    distances = b.abs(hue * 6.0 - np.array([3, 2, 4], np.float32))
    return b.clip(
        distances * np.array([1, -1, -1], np.float32) + np.array([-1, 2, 2], np.float32), 0.0, 1.0
    )


def _to_rgb(b: Builder, hue: Expr, saturation: Expr, value: Expr) -> Expr:
    return (1.0 - saturation + saturation * _hue_to_rgb(b, hue)) * value


@lowers("RGBToHSV", because=LACKING, examples=[example(_IMAGE, **_CLOSE)])
def rgb_to_hsv(b: Builder, rgb: Expr) -> Expr:
    return b.concat(_to_hsv(b, rgb), -1)


@lowers("HSVToRGB", because=LACKING, examples=[example(_IMAGE, **_CLOSE)])
def hsv_to_rgb(b: Builder, hsv: Expr) -> Expr:
    return _to_rgb(b, *b.split(hsv, 3, -1))


@lowers("AdjustHue", because=LACKING, examples=[example(_IMAGE, usual(low=-1, high=1), **_CLOSE)])
def adjust_hue(b: Builder, rgb: Expr, delta: Expr) -> Expr:
    hue, _, value = _to_hsv(b, rgb)
    minimum = b.min(rgb, -1, keep=True)
    return minimum + (value - minimum) * _hue_to_rgb(b, (hue + delta) % 1.0)


@lowers(
    "AdjustSaturation",
    because=LACKING,
    examples=[example(_IMAGE, usual(low=0, high=3), **_CLOSE)],
)
def adjust_saturation(b: Builder, rgb: Expr, factor: Expr) -> Expr:
    hue, saturation, value = _to_hsv(b, rgb)
    return _to_rgb(b, hue, b.clip(saturation * factor, 0.0, 1.0), value)


@lowers(
    "AdjustContrastv2",
    because=LACKING,
    examples=[example(usual(2, 3, 4, 3, least=1), usual(), **_CLOSE)],
)
def adjust_contrast(b: Builder, images: Expr, factor: Expr) -> Expr:
    mean = b.mean(images, [-3, -2], keep=True)
    return (images - mean) * factor + mean
