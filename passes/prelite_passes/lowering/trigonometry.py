"""Trigonometric and hyperbolic functions."""

import math

import numpy as np

from prelite_passes.lowering.approximation import keeping_nan
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    floats,
    lowers,
)

_ANY, _UNIT = floats(4, 16), floats(4, 16, low=-1, high=1)
_LARGE = 1e4
"""From here on, 1 is lost beside the square."""


def _signed(b: Builder, x: Expr, size: Expr) -> Expr:
    return keeping_nan(b, x, b.where(x < 0.0, -size, size))


@lowers(
    "Tan", because=LACKING, examples=[example(floats(4, 16, low=-1e4, high=1e4), relative=1e-4)]
)
def tan(b: Builder, x: Expr) -> Expr:
    return b.sin(x) / b.cos(x)


@lowers("Asin", "Acos", because=LACKING, examples=[example(_UNIT), example(_ANY)])
def inverse_sine(b: Builder, x: Expr) -> Expr:
    other = b.sqrt((1.0 - x) * (1.0 + x))
    angle = b.atan2(x, other) if b.node.op == "Asin" else b.atan2(other, x)
    return b.where(b.abs(x) <= 1.0, angle, np.nan)


@lowers("Atan", because=LACKING, examples=[example(_ANY)])
def atan(b: Builder, x: Expr) -> Expr:
    return b.atan2(x, b.ones_like(x))


@lowers(
    "Atan2",
    because="LiteRT's does not broadcast",
    examples=[example(floats(4, 16), floats(16, batched=False))],
)
def atan2(b: Builder, y: Expr, x: Expr) -> Expr | None:
    is_alike = y.known_shape == x.known_shape and (
        y.fact.dims == x.fact.dims or None not in y.shape[1:]
    )
    return None if is_alike else b.final("Atan2", *b.broadcast(y, x))[0]


@lowers(
    "Sinh",
    "Cosh",
    because=LACKING,
    examples=[example(_ANY), example(floats(4, 16, low=85, high=89))],
)
def hyperbolic(b: Builder, x: Expr) -> Expr:
    root = b.exp(0.5 * b.abs(x))  # The whole power overflows before the result does.
    half = (0.5 * root) * root
    cosh = half + 0.25 / half
    return cosh * b.tanh(x) if b.node.op == "Sinh" else keeping_nan(b, x, cosh)


def _log_of_twice(b: Builder, x: Expr) -> Expr:
    return b.where(x > float(np.finfo(np.float32).max), x, b.log(x) + math.log(2))


@lowers("Asinh", because=LACKING, examples=[example(_ANY)])
def asinh(b: Builder, x: Expr) -> Expr:
    size = b.abs(x)
    square = b.square(size)
    near = b.log1p(size + square / (1.0 + b.sqrt(1.0 + square)))
    return _signed(b, x, b.where(size > _LARGE, _log_of_twice(b, size), near))


@lowers("Acosh", because=LACKING, examples=[example(_ANY), example(floats(4, 16, low=1, high=1.1))])
def acosh(b: Builder, x: Expr) -> Expr:
    over = x - 1.0
    near = b.log1p(over + b.sqrt(over * (x + 1.0)))
    return b.where(x >= 1.0, b.where(x > _LARGE, _log_of_twice(b, x), near), np.nan)


@lowers("Atanh", because=LACKING, examples=[example(_UNIT), example(_ANY)])
def atanh(b: Builder, x: Expr) -> Expr:
    size = b.abs(x)
    inside = b.where(size < 1.0, 0.5 * b.log1p(2.0 * size / (1.0 - size)), np.inf)
    return b.where(size <= 1.0, _signed(b, x, inside), np.nan)
