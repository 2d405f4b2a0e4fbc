"""Ops that the converter rewrites wrongly if an operand is filled with one number.

A barrier cannot hide a constant, so these are rules and not guards.
"""

from typing import Any

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.ir.types import FLOAT32
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import Builder, Expr, example, fixed, lowers, usual


def _product(x: object, y: object, **adjoints: Any) -> Example:
    return example(x, y, op="BatchMatMulV2", absolute=1e-5, **adjoints)


def _ones(*shape: int) -> Array:
    return np.ones(shape, np.float32)


@lowers(
    "BatchMatMul",
    "BatchMatMulV2",
    "BatchMatMulV3",
    because="the converter writes a product with a row of ones as a sum along the wrong axis",
    examples=[
        _product(_ones(1, 1, 3), usual(2, 3, 3, least=1), adj_y=True),
        _product(_ones(1, 3, 1), usual(2, 3, 3, least=1), adj_x=True),
        _product(_ones(2, 1, 4), fixed(4, 3)),
        _product(usual(2, 3, 3, least=1), _ones(1, 1, 3), adj_y=True),
    ],
    counter_examples=[_product(_ones(1, 2, 3), fixed(2, 3, 3))],
)
def product_with_ones(b: Builder, x: Expr, y: Expr, *, adj_x: bool, adj_y: bool) -> Expr | None:
    if None in (x.known_shape, y.known_shape) or max(x.rank, y.rank) < 3:
        return None
    if not x.dtype == y.dtype == b.result_type() == FLOAT32:
        return None
    if x.shape[-1 if adj_x else -2] == 1 and _is_ones(x):
        ones, total = x, b.expand(b.sum(y, -1), -2) if adj_y else b.sum(y, -2, keep=True)
    elif y.shape[-2 if adj_y else -1] == 1 and _is_ones(y):
        ones, total = y, b.expand(b.sum(x, -2), -1) if adj_x else b.sum(x, -1, keep=True)
    else:
        return None
    if ones.rank <= total.rank and set(ones.shape[:-2]) <= {1}:
        return total
    return b.broadcast(total, ones[..., :1, :1])[0]


def _is_ones(x: Expr) -> bool:
    return x.constant is not None and bool(np.all(x.constant == 1))


@lowers(
    "Select",
    because="beside a filled operand, the converter picks columns where it should pick rows",
    examples=[example(fixed(3, dtype="bool"), fixed(3, 3), np.zeros((3, 3), np.float32))],
    counter_examples=[example(fixed(3, dtype="bool"), fixed(3, 2), fixed(3, 2))],
)
def select_rows_of_square(b: Builder, flags: Expr, first: Expr, second: Expr) -> Expr | None:
    """Writes a Select with a vector of flags as a SelectV2 that picks rows.

    The converter picks columns only where there are as many columns as rows.
    """
    shape = first.known_shape or ()
    if len(shape) < 2 or shape[-1] is None or flags.known_shape != shape[-1:]:
        return None
    return b.where(b.reshape(flags, [-1, *[1] * (len(shape) - 1)]), first, second)
