"""Division of int32 that rounds down, for a runtime whose division rounds towards zero."""

import numpy as np

from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.rules import Builder, Expr, example, integers, lowers
from prelite_passes.tflite.lacking import lacked

_DIVIDENDS = integers(4, 8, low=1 - 2**31, high=2**31, batched=False)
_DIVISORS = integers(4, 8, low=-9, high=9, batched=False, adjust=lambda x: np.where(x, x, 2**30))


@lowers(
    "tfl.floor_div",
    "tfl.floor_mod",
    because="Micro has it only for floats",
    only_if=lacked(),
    examples=[
        example(_DIVIDENDS, _DIVISORS),
        example(integers(4, 8, low=-20, high=20, batched=False), _DIVISORS),
        example(_DIVIDENDS, 7),
        example(_DIVIDENDS, [3, -3, 1, -1, 2**31 - 1, -(2**31), 2, -2]),
    ],
    runtime="micro",
)
def by_truncating_division(b: Builder, x: Expr, y: Expr) -> Expr | None:
    """Compute FLOOR_DIV or FLOOR_MOD from a division that rounds towards zero.

    That quotient is one too large where the remainder is not zero and lacks the divisor's sign.
    """
    if x.dtype != INT32 or b.target.lacks("tfl.div", INT32):
        return None
    quotient = b.op("tfl.div", x, y)
    remainder = x - quotient * y
    if y.constant is not None and (y.constant > 0).all():
        is_too_large = remainder < 0
    else:
        is_too_large = b.not_equal(remainder, 0) & b.not_equal(remainder < 0, y < 0)
    excess = b.cast(is_too_large, INT32)
    return quotient - excess if b.node.op == "tfl.floor_div" else remainder + excess * y
