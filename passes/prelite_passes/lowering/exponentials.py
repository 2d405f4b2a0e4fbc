"""Functions of `exp` and `log`, whose plain formulas overflow or cancel."""

import math

from prelite_passes.lowering.approximation import fit, polynomial
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    example,
    floats,
    lowers,
)

_TWICE_ATANH = fit(lambda square: 2 * math.atanh(square**0.5) / square**0.5, 0, 1 / 9, 3)


def _log1p_near_zero(b: Builder, x: Expr) -> Expr:
    """For x from -1/2 to 1. XNNPACK's `log` is off by 1e-7 even where its result is smaller."""
    ratio = x / (x + 2.0)
    return ratio * polynomial(b.square(ratio), _TWICE_ATANH)


@lowers(
    "Softplus",
    because="LiteRT computes log(1 + exp(x)), which overflows past 88 and is 0 below -16",
    examples=[example(floats(4, 16))],
)
def softplus(b: Builder, x: Expr) -> Expr:
    size = b.abs(x)
    small = b.exp(-size)
    if b.target.integers:
        return b.relu(x) + b.log(1.0 + small)
    one = b.tanh(size + 20.0)  # It carries a NaN, which XNNPACK's `relu` and `exp` turn into 0.
    return (b.relu(x) + _log1p_near_zero(b, small)) * one


@lowers(
    "Log1p",
    because="LiteRT computes log(1 + x), which loses a small x",
    examples=[example(floats(4, 16)), example(floats(4, 16, low=-1, high=1))],
)
def log1p(b: Builder, x: Expr) -> Expr | None:
    if b.target.integers or not x.dtype.is_floating:
        return None
    # With AVX2, XNNPACK's `log` of an infinity or a NaN is about 88.
    large = b.where(x < math.inf, b.log(1.0 + x), x)
    return b.where(b.abs(x) < 0.5, _log1p_near_zero(b, x), large)


@lowers(
    "Expm1",
    because="LiteRT computes exp(x) - 1, which loses a small x",
    examples=[example(floats(4, 16, high=88)), example(floats(4, 16, low=89))],
)
def expm1(b: Builder, x: Expr) -> Expr | None:
    if b.target.integers or not x.dtype.is_floating:
        return None
    return b.tanh(0.5 * x) * (b.exp(x) + 1.0)


@lowers(
    "Xlog1py",
    because="it is built on log(1 + y), which loses a small y",
    examples=[example(floats(4, 16), floats(4, 16)), example(floats(4, 1), floats(4, 5, low=-1))],
)
def xlog1py(b: Builder, x: Expr, y: Expr) -> Expr:
    return b.where(b.equal(x, 0.0), 0.0, x * b.log1p(y))
