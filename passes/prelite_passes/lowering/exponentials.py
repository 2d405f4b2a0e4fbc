"""Functions of `exp` and `log`, whose plain formulas overflow or cancel."""

import math

from prelite_passes.lowering.approximation import fit, polynomial
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    capture,
    example,
    floats,
    lowers,
    op,
)

_TWICE_ATANH = fit(lambda square: 2 * math.atanh(square**0.5) / square**0.5, 0, 1 / 9, 3)


def _log1p_near_zero(b: Builder, x: Expr) -> Expr:
    """Computes log(1 + x) as 2 * atanh(x / (x + 2)), for x from -1/2 to 1.

    XNNPACK's `log` is not used, since it is off by 1e-7 even where its result is smaller.
    """
    ratio = x / (x + 2.0)
    return ratio * polynomial(b.square(ratio), _TWICE_ATANH)


_X, _INPUT = capture("x"), floats(4, 16, shared=True)
_GATE = example(example(_INPUT, op="Softplus"), op="Tanh")


@lowers(
    _X * op("Tanh", op("Softplus", _X)),
    because="mish needs neither the exact `Softplus` nor the `Tanh`",
    examples=[example(_INPUT, _GATE, op="Mul")],
    counter_examples=[example(floats(4, 16), _GATE, op="Mul")],
)
def mish(b: Builder, x: Expr) -> Expr:
    """Computes x * tanh(softplus(x)) from a sigmoid.

    With s = sigmoid(x) and m = s * (2 - s), tanh(softplus(x)) is m / (2 - m). Nothing in that
    cancels, and nothing overflows, even in float16.
    """
    s = b.sigmoid(x)
    m = s * (2.0 - s)
    return x * (m / (2.0 - m))


@lowers(
    "Softplus",
    because="LiteRT computes log(1 + exp(x)), which overflows past 88 and is 0 below -16",
    examples=[example(floats(4, 16))],
    last=True,
)
def softplus(b: Builder, x: Expr) -> Expr:
    """Computes relu(x) + log(1 + exp(-|x|))."""
    magnitude = b.abs(x)
    small = b.exp(-magnitude)
    if b.target.integers:
        return b.relu(x) + b.log(1.0 + small)
    # This is 1, or NaN where x is NaN. XNNPACK's `relu` and `exp` turn a NaN into 0.
    one = b.tanh(magnitude + 20.0)
    return (b.relu(x) + _log1p_near_zero(b, small)) * one


@lowers(
    "Log1p",
    because="LiteRT computes log(1 + x), which is inexact for small x",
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
    because="LiteRT computes exp(x) - 1, which is inexact for small x",
    examples=[example(floats(4, 16, high=88)), example(floats(4, 16, low=89))],
)
def expm1(b: Builder, x: Expr) -> Expr | None:
    """Computes exp(x) - 1 as tanh(x / 2) * (exp(x) + 1), which has no cancellation."""
    if b.target.integers or not x.dtype.is_floating:
        return None
    return b.tanh(0.5 * x) * (b.exp(x) + 1.0)


@lowers(
    "Xlog1py",
    because="the converter uses log(1 + y), which is inexact for small y",
    examples=[example(floats(4, 16), floats(4, 16)), example(floats(4, 1), floats(4, 5, low=-1))],
)
def xlog1py(b: Builder, x: Expr, y: Expr) -> Expr:
    return b.where(b.equal(x, 0.0), 0.0, x * b.log1p(y))
