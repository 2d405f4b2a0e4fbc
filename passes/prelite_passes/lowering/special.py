"""Gamma and Bessel functions."""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from prelite_passes.lowering.approximation import approximate, keeping_nan, polynomial
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    floats,
    lowers,
    usual,
)

_SHIFT = 6
"""From this argument on, Stirling's series is accurate to float32 precision."""
_BESSEL_SPLIT = 6.0
_POSITIVE, _NEGATIVE = floats(4, 16, low=0), usual(4, 16, low=-9, high=0)
_CLOSE: dict[str, Any] = {"absolute": 1e-5, "relative": 2e-5}


def _reflected(b: Builder, x: Expr) -> tuple[Expr, Expr, Expr]:
    """Prepares the reflection formula.

    Returns where x is negative, the argument to use (1 - x there, and x elsewhere), and pi * x
    reduced to [-pi / 2, pi / 2].
    """
    return x < 0.0, b.where(x < 0.0, 1.0 - x, x), math.pi * (x - b.round(x))


@lowers(
    "Lgamma",
    because="the converter's formula fails at infinity, and with an open batch",
    examples=[example(_POSITIVE, **_CLOSE), example(_NEGATIVE, **_CLOSE)],
)
def lgamma(b: Builder, x: Expr) -> Expr:
    """Uses Stirling's series.

    A small z is first raised, by gamma(z + 1) = z * gamma(z). A negative x uses the reflection
    formula gamma(x) * gamma(1 - x) = pi / sin(pi * x).
    """
    is_negative, z, angle = _reflected(b, x)
    is_small = z < float(_SHIFT)
    rising_factorial = reduce(lambda product, n: product * (z + float(n)), range(1, _SHIFT), z)
    shifted = b.where(is_small, z + float(_SHIFT), z)
    series = polynomial(1.0 / b.square(shifted), [1 / 12, -1 / 360, 1 / 1260]) / shifted
    value = (shifted - 0.5) * (b.log(shifted) - 1.0) + (0.5 * math.log(2 * math.pi) - 0.5) + series
    value = value - b.where(is_small, b.log(rising_factorial), 0.0)
    value = b.where(is_negative, math.log(math.pi) - b.log(b.abs(b.sin(angle))) - value, value)
    is_pole = b.is_inf(x) | ((x <= 0.0) & b.equal(angle, 0.0))
    return keeping_nan(b, x, b.where(is_pole, np.inf, value))


@lowers(
    "Digamma",
    because=LACKING,
    examples=[
        example(floats(4, 16, low=1e-30, high=1e4), **_CLOSE),
        example(_NEGATIVE, relative=1e-4, absolute=1e-4),
    ],
)
def digamma(b: Builder, x: Expr) -> Expr:
    """Uses the asymptotic series.

    The argument is first raised, by digamma(z + 1) = digamma(z) + 1 / z. A negative x uses the
    reflection formula digamma(x) = digamma(1 - x) - pi / tan(pi * x).
    """
    is_negative, z, angle = _reflected(b, x)
    reciprocals = reduce(lambda total, n: total + 1.0 / (z + float(n)), range(1, _SHIFT), 1.0 / z)
    inverse = 1.0 / (z + float(_SHIFT))
    square = b.square(inverse)
    series = square * polynomial(square, [1 / 12, -1 / 120, 1 / 252])
    value = b.log(z + float(_SHIFT)) - 0.5 * inverse - series - reciprocals
    value = b.where(is_negative, value - math.pi * b.cos(angle) / b.sin(angle), value)
    value = b.where(x > float(np.finfo(np.float32).max), x, value)
    return keeping_nan(b, x, b.where((x <= 0.0) & b.equal(angle, 0.0), np.nan, value))


@cache
def _bessel(order: int) -> tuple[Callable[[float], float], Callable[[float], float]]:
    """Returns two smooth forms of f(x) = I(x) * exp(-x), for polynomials to approximate.

    For small x it is f(x) / x**order. For large x it is f(x) * sqrt(x), as a function of 1 / x.
    """
    angles = (np.arange(4096) + 0.5) * np.pi / 4096

    def scaled(x: float) -> float:
        return float(np.mean(np.exp(x * (np.cos(angles) - 1)) * np.cos(order * angles)))

    return lambda x: scaled(x) / x**order, lambda inverse: scaled(1 / inverse) / math.sqrt(inverse)


@lowers(
    *("BesselI0", "BesselI1", "BesselI0e", "BesselI1e"),
    because=LACKING,
    examples=[example(floats(4, 16, low=-80, high=80), relative=2e-5), example(usual(4, 16))],
)
def bessel(b: Builder, x: Expr) -> Expr:
    order, magnitude = int(b.node.op[7]), b.abs(x)
    small, large = _bessel(order)
    near = approximate(magnitude, small, 0, _BESSEL_SPLIT, 14)
    far = approximate(1.0 / magnitude, large, 0, 1 / _BESSEL_SPLIT, 6) / b.sqrt(magnitude)
    if order:
        near, far = near * x, b.where(x < 0.0, -far, far)
    scaled = b.where(magnitude < _BESSEL_SPLIT, near, far)
    return scaled if b.node.op.endswith("e") else scaled * b.exp(magnitude)
