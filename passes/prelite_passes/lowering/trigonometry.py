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
"""From this x on, x * x + 1 equals x * x in float32."""


def _with_sign_of(b: Builder, x: Expr, magnitude: Expr) -> Expr:
    """Gives the magnitude the sign of x."""
    return keeping_nan(b, x, b.where(x < 0.0, -magnitude, magnitude))


@lowers(
    "Tan", because=LACKING, examples=[example(floats(4, 16, low=-1e4, high=1e4), relative=1e-4)]
)
def tan(b: Builder, x: Expr) -> Expr:
    return b.sin(x) / b.cos(x)


@lowers("Asin", "Acos", because=LACKING, examples=[example(_UNIT), example(_ANY)])
def inverse_sine(b: Builder, x: Expr) -> Expr:
    """Computes asin(x) = atan2(x, sqrt(1 - x * x)), and acos(x) with the operands swapped."""
    other = b.sqrt((1.0 - x) * (1.0 + x))
    angle = b.atan2(x, other) if b.node.op == "Asin" else b.atan2(other, x)
    return b.where(b.abs(x) <= 1.0, angle, np.nan)


@lowers("Atan", because=LACKING, examples=[example(_ANY)])
def atan(b: Builder, x: Expr) -> Expr:
    return b.atan2(x, b.ones_like(x))


@lowers(
    "Atan2",
    because="LiteRT's kernel does not broadcast",
    examples=[example(floats(4, 16), floats(16, batched=False)), example(_ANY, _ANY)],
)
def atan2(b: Builder, y: Expr, x: Expr) -> Expr | None:
    return None if y.has_shape_of(x) else b.final("Atan2", *b.broadcast(y, x))[0]


@lowers(
    "Sinh",
    "Cosh",
    because=LACKING,
    examples=[example(_ANY), example(floats(4, 16, low=85, high=89))],
)
def hyperbolic(b: Builder, x: Expr) -> Expr:
    """Computes cosh(x) = (exp(|x|) + exp(-|x|)) / 2, and sinh(x) = cosh(x) * tanh(x)."""
    root = b.exp(0.5 * b.abs(x))  # exp(|x|) itself would overflow before the result does.
    half = (0.5 * root) * root
    cosh = half + 0.25 / half
    return cosh * b.tanh(x) if b.node.op == "Sinh" else keeping_nan(b, x, cosh)


def _log_of_twice(b: Builder, x: Expr) -> Expr:
    return b.where(x > float(np.finfo(np.float32).max), x, b.log(x) + math.log(2))


@lowers("Asinh", because=LACKING, examples=[example(_ANY)])
def asinh(b: Builder, x: Expr) -> Expr:
    """Computes log1p(x + x * x / (1 + sqrt(1 + x * x))) on |x|, or log(2 * x) if x is large."""
    magnitude = b.abs(x)
    square = b.square(magnitude)
    near = b.log1p(magnitude + square / (1.0 + b.sqrt(1.0 + square)))
    return _with_sign_of(b, x, b.where(magnitude > _LARGE, _log_of_twice(b, magnitude), near))


@lowers("Acosh", because=LACKING, examples=[example(_ANY), example(floats(4, 16, low=1, high=1.1))])
def acosh(b: Builder, x: Expr) -> Expr:
    """Computes log1p(x - 1 + sqrt((x - 1) * (x + 1))), or log(2 * x) if x is large."""
    excess = x - 1.0
    near = b.log1p(excess + b.sqrt(excess * (x + 1.0)))
    return b.where(x >= 1.0, b.where(x > _LARGE, _log_of_twice(b, x), near), np.nan)


@lowers("Atanh", because=LACKING, examples=[example(_UNIT), example(_ANY)])
def atanh(b: Builder, x: Expr) -> Expr:
    """Computes log1p(2 * x / (1 - x)) / 2 on |x|."""
    magnitude = b.abs(x)
    inside = b.where(magnitude < 1.0, 0.5 * b.log1p(2.0 * magnitude / (1.0 - magnitude)), np.inf)
    return b.where(magnitude <= 1.0, _with_sign_of(b, x, inside), np.nan)
