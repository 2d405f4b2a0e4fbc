"""Polynomials that stand in for smooth functions. They are fitted here, not copied from tables."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from prelite_passes.rewrite.rules import Builder, Expr


def fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients, lowest power first. Interpolating at Chebyshev's points is nearly the best."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(map(float, series.convert(kind=Polynomial).coef))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    *lower, second, highest = coefficients
    total = x * highest + second
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def approximate(
    x: Expr, function: Callable[[float], float], low: float, high: float, degree: int
) -> Expr:
    """The range is moved to [-1, 1] first, where high powers cost no digits."""
    middle, radius = (low + high) / 2, (high - low) / 2
    return polynomial((x - middle) * (1 / radius), _fitted(function, middle, radius, degree))


@cache
def _fitted(
    function: Callable[[float], float], middle: float, radius: float, degree: int
) -> list[float]:
    return fit(lambda unit: function(middle + radius * unit), -1, 1, degree)


def keeping_nan(b: Builder, x: Expr, result: Expr) -> Expr:
    """XNNPACK's minimum, maximum and `exp` drop a NaN."""
    return result if b.target.integers else b.where(b.not_equal(x, x), x, result)
