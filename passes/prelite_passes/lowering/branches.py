"""Branching on an index."""

from collections.abc import Sequence

from prelite_passes.ir import FunctionRef
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    example,
    floats,
    integers,
    lowers,
    require,
)


@lowers(
    "Case",
    "StatelessCase",
    because="TFLite has only a two-way `If`",
    examples=[
        example(integers(low=-2, high=6), [floats(2, 3)], Tout=["float32"], branches=branches)
        for branches in (["Neg", "Abs", "Square"], ["Neg", "Identity", "Abs", "Floor", "ZerosLike"])
    ],
)
def case(b: Builder, index: Expr, *operands: Expr, branches: Sequence[FunctionRef]) -> list[Expr]:
    """Builds a balanced tree of Ifs. An index that is out of range takes the last branch."""
    require(branches, "it has no branch")
    chosen = b.reshape(index, [])
    chosen = b.where(chosen < 0, len(branches), chosen)

    def between(low: int, high: int) -> list[Expr]:
        if high - low == 1:
            return b.call(branches[low], operands, like=b.node.outputs)
        middle = (low + high) // 2
        return b.cond(chosen < middle, lambda: between(low, middle), lambda: between(middle, high))

    return between(0, len(branches))
