"""Keeping a band of a matrix, as an attention mask does."""

import numpy as np

from prelite_passes.analysis.storage import LARGE_BYTES
from prelite_passes.ir.types import BOOL, FLOAT32, INT32
from prelite_passes.rewrite.rules import Builder, Expr, example, floats, lowers


@lowers(
    "MatrixBandPart",
    because="the converter stores the distance from the diagonal of each element",
    needs="large matrices of fixed size, and constant bounds",
    examples=[
        example(floats(2, 90, 100), -1, 0),
        example(floats(100, 90, batched=False), 3, 1),
        example(floats(91, 91, dtype="bool", batched=False), 2, -1),
    ],
    counter_examples=[example(floats(2, 4, 4), -1, 0)],
)
def band(b: Builder, x: Expr, lower: Expr, upper: Expr) -> Expr | None:
    """Compares a column of row numbers with a row of column numbers."""
    below, above = lower.fact.scalar(), upper.fact.scalar()
    height, width = (x.known_shape or (None, None))[-2:]
    if not (height and width and isinstance(below, int) and isinstance(above, int)):
        return None
    if height * width * 4 < LARGE_BYTES or x.dtype not in (BOOL, FLOAT32, INT32):
        return None
    return keep_band(b, x, below, above)


def keep_band(b: Builder, x: Expr, below: int, above: int) -> Expr:
    """Zeroes the elements more than `below` under or `above` over the diagonal.

    A negative bound keeps everything on its side.
    """
    if below < 0 and above < 0:
        return x
    rows, columns = b.expand(b.range(x.size(-2)), 1), b.range(x.size(-1))
    bounds = [columns >= rows - below] if below >= 0 else []
    bounds += [columns <= rows + above] if above >= 0 else []
    is_inside = bounds[0] & bounds[1] if len(bounds) > 1 else bounds[0]
    return b.where(is_inside, x, np.zeros((), x.dtype.numpy))
