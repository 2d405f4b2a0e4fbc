"""Polynomials that stand in for smooth functions. They are fitted here, not copied from tables."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from prelite_passes.rewrite.rules import Expr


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
