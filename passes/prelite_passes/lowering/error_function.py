"""The error function, its inverse, and GELU."""

import math
from statistics import NormalDist

import numpy as np

from prelite_passes.ir.types import FLOAT32
from prelite_passes.lowering.approximation import approximate, keeping_nan
from prelite_passes.lowering.precision import precision_of
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    floats,
    lowers,
    usual,
)

_ANY = floats(4, 16)
_X = usual(4, 16, shared=True)
_SATURATED = 4.0
"""From this x on, erf(x) is 1 in float32."""
_SQRT_HALF = math.sqrt(0.5)
_TAIL = 5.0
"""The value of -log(1 - x * x) at which erfinv changes from one polynomial to the other."""


def _atanh_erf_over_x(square: float) -> float:
    """Returns atanh(erf(x)) / x, given x * x. It is nearly a polynomial in that square."""
    complement = math.erfc(x := math.sqrt(square))
    return 0.5 * math.log((2 - complement) / complement) / x


def _scaled_erfc(t: float) -> float:
    """Returns erfc(x) * exp(x * x) / t, where t = 2 / (2 + x)."""
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def _erfinv_over_x(w: float) -> float:
    """Returns erfinv(x) / x, where w = -log(1 - x * x)."""
    x = math.sqrt(-math.expm1(-w))
    return -NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) * _SQRT_HALF / x


def _erfinv_over_x_in_tail(root: float) -> float:
    """Returns erfinv(x) / x, given the square root of -log(1 - x * x)."""
    return _erfinv_over_x(root * root)


def _factors(x: Expr) -> tuple[float, list[Expr]]:
    """Splits a product, however it is grouped, into one number and the other factors."""
    number, others, pending = 1.0, list[Expr](), [x]
    while pending and len(pending) + len(others) < 8:
        each = pending.pop()
        is_number = each.fact.sizes == () and each.constant is not None
        quotient = each.operands_of("RealDiv")
        if is_number:
            number *= float(each.need_constant("a factor"))
        elif quotient and not (divisor := _factors(quotient[1]))[1] and divisor[0]:
            number, pending = number / divisor[0], [*pending, quotient[0]]
        elif negated := each.operands_of("Neg"):
            number, pending = -number, [*pending, *negated]
        elif product := each.operands_of("Mul"):
            pending += product
        else:
            others.append(each)
    return number, [*others, *pending]


def _gelu_input(factor: Expr, tolerance: float) -> Expr | None:
    """Returns the x for which the factor equals 1 + erf(x / sqrt(2)), or None if there is none."""
    terms = factor.operands_of("AddV2", "Add")
    ones = [each for each in terms if _factors(each) == (1.0, [])]
    inner = [x for each in terms for x in each.operands_of("Erf")] if len(ones) == 1 else []
    sign, argument = (1, inner) if terms else (-1, factor.operands_of("Erfc"))
    scale, others = _factors(argument[0]) if argument else (0, [])
    return (
        others[0]
        if len(others) == 1 and math.isclose(scale, sign * _SQRT_HALF, rel_tol=tolerance)
        else None
    )


@lowers(
    "Mul",
    because="GELU that is written with `Erf` or `Erfc` should become TFLite's `GELU`",
    examples=[
        example(
            _X,
            example(example(example(_X, _SQRT_HALF, op="Mul"), op="Erf"), 1.0, op="AddV2"),
            absolute=1e-6,
        )
    ],
)
def gelu(b: Builder, first: Expr, second: Expr) -> Expr | None:
    """Finds a multiple of x * (1 + erf(x / sqrt(2))), which is twice GELU."""
    if b.target.lacks("Erf") or first.dtype != FLOAT32:
        return None
    scale, factors = _factors(b.wrap(b.node.output))
    tolerance = precision_of(b.node) or 1e-6  # The model's type has rounded the root of 2.
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        if (gated := _gelu_input(gate, tolerance)) is not None and gated.value is x.value:
            # The converter always recognizes this form of GELU.
            (erf,) = b.final("Erf", b.final("Mul", x, _SQRT_HALF)[0])
            (result,) = b.final("Mul", b.final("Mul", x, 0.5)[0], erf + 1.0)
            return result if scale == 0.5 else result * (2 * scale)
    return None


@lowers("Erf", because=LACKING, examples=[example(_ANY)], last=True)
def erf(b: Builder, x: Expr) -> Expr:
    """Computes tanh(x * p(x * x)), where p is a fitted polynomial."""
    square = b.minimum(b.square(x), _SATURATED**2)
    return b.tanh(x * approximate(square, _atanh_erf_over_x, 0, _SATURATED**2, 9))


@lowers("Erfc", because=LACKING, examples=[example(_ANY, relative=3e-5)], last=True)
def erfc(b: Builder, x: Expr) -> Expr:
    """Computes exp(-x * x) * t * p(t) with t = 2 / (2 + |x|), and 2 minus that for negative x."""
    magnitude = b.minimum(b.abs(x), 11.0)
    t = 2.0 / (2.0 + magnitude)
    tail = b.exp(-b.square(magnitude)) * t * approximate(t, _scaled_erfc, 2 / 13, 1, 9)
    return keeping_nan(b, x, b.where(x < 0.0, 2.0 - tail, tail))


def _erfinv(b: Builder, x: Expr, product: Expr) -> Expr:
    """Computes erfinv(x). `product` is 1 - x * x, computed by the caller without cancellation."""
    w = -b.log(product)
    near = approximate(w, _erfinv_over_x, 0, _TAIL, 8)
    far = approximate(b.sqrt(w), _erfinv_over_x_in_tail, _TAIL**0.5, 9.4, 12)
    inside = x * b.where(w < _TAIL, near, far)
    edge = b.where(x < 0.0, -np.inf, b.expr(np.inf))
    return b.where(product > 0.0, inside, b.where(b.equal(product, 0.0), edge, np.nan))


@lowers(
    "Erfinv",
    because=LACKING,
    examples=[example(floats(4, 16, low=-1, high=1), relative=3e-5, absolute=1e-7)],
)
def erfinv(b: Builder, x: Expr) -> Expr:
    return _erfinv(b, x, (1.0 - x) * (1.0 + x))


@lowers(
    "Ndtri",
    because=LACKING,
    examples=[example(floats(4, 16, low=0, high=1), relative=3e-5, absolute=1e-6)],
)
def ndtri(b: Builder, p: Expr) -> Expr:
    """Computes sqrt(2) * erfinv(2 * p - 1)."""
    return _erfinv(b, 2.0 * p - 1.0, 4.0 * p * (1.0 - p)) * math.sqrt(2)
