"""Choosing between two tensors."""

from prelite_passes.rewrite.rules import Builder, Expr, example, fixed, floats, lowers
from prelite_passes.targets.ranks import has_too_high_rank


@lowers(
    "tfl.select",
    because="Micro has only SELECT_V2, and the lowering of high ranks takes only that op",
    examples=[
        example(fixed(3, 2, dtype="bool"), floats(3, 2, batched=False), fixed(3, 2)),
        example(fixed(3, dtype="bool"), fixed(3, 2, 3), fixed(3, 2, 3)),
        example(fixed(3, dtype="bool"), fixed(3, 3), fixed(3, 3), quantize="int8"),
    ],
    quantized=True,
    runtime="micro",
)
def select_with_broadcasting(b: Builder, flags: Expr, first: Expr, second: Expr) -> Expr | None:
    """Write SELECT as SELECT_V2.

    With a vector as its condition, SELECT picks rows, where SELECT_V2 would pick columns.
    """
    if not (b.target.lacks("tfl.select") or has_too_high_rank(b.target.table, b.node)):
        return None
    if len(flags.known_shape or ()) == 1 and first.rank > 1:
        flags = b.reshape(flags, [-1, *[1] * (first.rank - 1)])
    return b.where(flags, first, second)
