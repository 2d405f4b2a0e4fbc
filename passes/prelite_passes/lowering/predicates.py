"""Tests that meet infinity or NaN."""

import numpy as np

from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    example,
    floats,
    lowers,
    require,
)


@lowers(
    "IsInf",
    because="the converter makes its constant infinity finite, so that nothing equals it",
    examples=[example(floats(4, 16))],
)
def is_inf(b: Builder, x: Expr) -> Expr:
    require(x.dtype.numpy, f"its operand is {x.dtype}")
    return b.abs(x) > float(np.finfo(x.dtype.numpy or "f").max)


@lowers(
    "LogicalNot",
    because="the converter turns `not x > y` into `x <= y`, which differs for NaN",
    examples=[
        example(example(floats(4, 16), floats(4, 16), op=op)) for op in ("Greater", "LessEqual")
    ],
)
def negated_comparison(b: Builder, holds: Expr) -> Expr | None:
    compared = holds.operands_of("Less", "LessEqual", "Greater", "GreaterEqual")
    return b.equal(holds, False) if compared and compared[0].dtype.is_floating else None
