"""The error function, its inverse, and GELU."""

import math
from statistics import NormalDist

import numpy as np

from prelite_passes.ir.types import FLOAT32
from prelite_passes.lowering.approximation import approximate, keeping_nan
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
_ROOT_OF_HALF = math.sqrt(0.5)
_TAIL = 5.0
"""In -log(1 - x * x), where the inverse changes from one polynomial to the other."""


def _slope(square: float) -> float:
    """atanh(erf(x)) / x, which is nearly a polynomial in the square of x."""
    rest = math.erfc(x := math.sqrt(square))
    return 0.5 * math.log((2 - rest) / rest) / x


def _scaled_tail(t: float) -> float:
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def _inverse_slope(depth: float) -> float:
    x = math.sqrt(-math.expm1(-depth))
    return -NormalDist().inv_cdf(math.exp(-depth) / (1 + x) / 2) * _ROOT_OF_HALF / x


def _inverse_tail(root: float) -> float:
    return _inverse_slope(root * root)


def _factors(x: Expr) -> tuple[float, list[Expr]]:
    """A product as one number, and the operands that are no single numbers."""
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


def _gate_of(factor: Expr) -> Expr | None:
    """The x for which this is 1 + erf(x / sqrt(2)), however that is spelled."""
    terms = factor.operands_of("AddV2", "Add")
    ones = [each for each in terms if _factors(each) == (1.0, [])]
    inner = [x for each in terms for x in each.operands_of("Erf")] if len(ones) == 1 else []
    sign, argument = (1, inner) if terms else (-1, factor.operands_of("Erfc"))
    scale, others = _factors(argument[0]) if argument else (0, [])
    return (
        others[0]
        if len(others) == 1 and math.isclose(scale, sign * _ROOT_OF_HALF, rel_tol=1e-6)
        else None
    )


@lowers(
    "Mul",
    because="GELU that is spelled with `Erf` or `Erfc` becomes the builtin",
    examples=[
        example(
            _X,
            example(example(example(_X, _ROOT_OF_HALF, op="Mul"), op="Erf"), 1.0, op="AddV2"),
            absolute=1e-6,
        )
    ],
)
def gelu(b: Builder, first: Expr, second: Expr) -> Expr | None:
    if b.target.lacks("Erf") or first.dtype != FLOAT32:
        return None
    scale, factors = _factors(b.wrap(b.node.output))
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        if (gated := _gate_of(gate)) is not None and gated.value is x.value:
            # The one spelling that the converter is sure to know.
            (erf,) = b.final("Erf", b.final("Mul", x, _ROOT_OF_HALF)[0])
            (result,) = b.final("Mul", b.final("Mul", x, 0.5)[0], erf + 1.0)
            return result if scale == 0.5 else result * (2 * scale)
    return None


@lowers("Erf", because=LACKING, examples=[example(_ANY)], last=True)
def erf(b: Builder, x: Expr) -> Expr:
    square = b.minimum(b.square(x), _SATURATED**2)
    return b.tanh(x * approximate(square, _slope, 0, _SATURATED**2, 9))


@lowers("Erfc", because=LACKING, examples=[example(_ANY, relative=3e-5)], last=True)
def erfc(b: Builder, x: Expr) -> Expr:
    size = b.minimum(b.abs(x), 11.0)
    t = 2.0 / (2.0 + size)
    tail = b.exp(-b.square(size)) * t * approximate(t, _scaled_tail, 2 / 13, 1, 9)
    return keeping_nan(b, x, b.where(x < 0.0, 2.0 - tail, tail))


def _inverse(b: Builder, x: Expr, product: Expr) -> Expr:
    """`product` is 1 - x * x, which the caller can give without cancelling."""
    depth = -b.log(product)
    near = approximate(depth, _inverse_slope, 0, _TAIL, 8)
    far = approximate(b.sqrt(depth), _inverse_tail, _TAIL**0.5, 9.4, 12)
    inside = x * b.where(depth < _TAIL, near, far)
    edge = b.where(x < 0.0, -np.inf, b.expr(np.inf))
    return b.where(product > 0.0, inside, b.where(b.equal(product, 0.0), edge, np.nan))


@lowers(
    "Erfinv",
    because=LACKING,
    examples=[example(floats(4, 16, low=-1, high=1), relative=3e-5, absolute=1e-7)],
)
def erfinv(b: Builder, x: Expr) -> Expr:
    return _inverse(b, x, (1.0 - x) * (1.0 + x))


@lowers(
    "Ndtri",
    because=LACKING,
    examples=[example(floats(4, 16, low=0, high=1), relative=3e-5, absolute=1e-6)],
)
def ndtri(b: Builder, p: Expr) -> Expr:
    return _inverse(b, 2.0 * p - 1.0, 4.0 * p * (1.0 - p)) * math.sqrt(2)
