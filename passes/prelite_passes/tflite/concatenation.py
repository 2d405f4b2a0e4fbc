"""Joining any number of tensors with ops that every runtime takes."""

from collections.abc import Sequence

from prelite_passes.rewrite.rules import Expr, TfliteBuilder

_MOST_PARTS = 5
"""XNNPACK concatenates at most five tensors in one op, and Micro at most ten."""


def joined(b: TfliteBuilder, parts: Sequence[Expr], axis: int) -> Expr:
    while len(parts) > 1:
        starts = range(0, len(parts), _MOST_PARTS)
        parts = [b.concat(parts[at : at + _MOST_PARTS], axis) for at in starts]
    return parts[0]
