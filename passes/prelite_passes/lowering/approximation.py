"""Polynomial approximations of smooth functions. The coefficients are computed here."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from prelite_passes.rewrite.rules import Builder, Expr


def fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Returns the coefficients of a polynomial close to `function`, lowest power first.

    It interpolates at the Chebyshev points, which nearly minimizes the largest error.
    """
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(map(float, series.convert(kind=Polynomial).coef))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluates a polynomial by Horner's method. The lowest power's coefficient comes first."""
    *lower, second, highest = coefficients
    total = x * highest + second
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def approximate(
    x: Expr, function: Callable[[float], float], low: float, high: float, degree: int
) -> Expr:
    """Approximates `function(x)` by a polynomial, for x between `low` and `high`.

    The range is first mapped to [-1, 1], where high powers lose no precision.
    """
    middle, radius = (low + high) / 2, (high - low) / 2
    return polynomial((x - middle) * (1 / radius), _fitted(function, middle, radius, degree))


@cache
def _fitted(
    function: Callable[[float], float], middle: float, radius: float, degree: int
) -> list[float]:
    return fit(lambda unit: function(middle + radius * unit), -1, 1, degree)


def keeping_nan(b: Builder, x: Expr, result: Expr) -> Expr:
    """Returns NaN where x is NaN, since XNNPACK's minimum, maximum and `exp` lose a NaN."""
    return result if b.target.integers else b.where(b.not_equal(x, x), x, result)
