"""Products with zero."""

import numpy as np

from prelite_passes.ir.types import is_static
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    example,
    floats,
    lowers,
)


@lowers(
    "Mul",
    because="with an open shape, the converter folds a product with zero to an empty tensor",
    examples=[
        example(floats(2, 3, low=-9, high=9), 0.0),
        example(np.zeros((1, 3), np.float32), floats(2, 1, low=-9, high=9)),
    ],
)
def zero_product(b: Builder, x: Expr, y: Expr) -> Expr | None:
    if is_static(b.node.output.type.shape):
        return None
    for factor, other in (x, y), (y, x):
        if _is_zero(factor):
            zeros = b.zeros_like(other)
            return zeros + factor if factor.known_shape else zeros  # The factor may add axes.
    return None


def _is_zero(x: Expr) -> bool:
    return x.constant is not None and not x.constant.any()
