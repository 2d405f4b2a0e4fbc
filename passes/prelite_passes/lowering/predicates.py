"""Comparisons with infinity or NaN, and of Booleans."""

import numpy as np

from prelite_passes.ir.types import BOOL
from prelite_passes.rewrite.rules import (
    ANY,
    Builder,
    Expr,
    capture,
    example,
    floats,
    lowers,
    op,
    require,
)

_COMPARISON = op(("Less", "LessEqual", "Greater", "GreaterEqual"), capture("left"), ANY)


@lowers(
    "IsInf",
    because="the converter makes its constant infinity finite, so that nothing equals it",
    examples=[example(floats(4, 16))],
)
def is_inf(b: Builder, x: Expr) -> Expr:
    require(x.dtype.numpy, f"its operand is {x.dtype}")
    return b.abs(x) > float(np.finfo(x.dtype.numpy or "f").max)


@lowers(
    op("LogicalNot", _COMPARISON.named("comparison")),
    because="the converter turns `not x > y` into `x <= y`, which differs for NaN",
    examples=[
        example(example(floats(4, 16), floats(4, 16), op=name)) for name in ("Greater", "LessEqual")
    ],
)
def negated_comparison(b: Builder, comparison: Expr, left: Expr) -> Expr | None:
    return b.equal(comparison, False) if left.dtype.is_floating else None


@lowers(
    op("Cast", capture("x")) < 0,
    because="the converter drops the cast, and then fails to order Booleans",
    examples=[
        example(example(floats(3, 4, dtype="bool"), op="Cast", DstT="int32"), 0, op="Less"),
    ],
)
def negative_boolean(b: Builder, x: Expr) -> Expr | None:
    return b.not_equal(x, x) if x.dtype == BOOL else None
