"""Products with zero, and sums with the zeros that they give."""

import numpy as np

from prelite_passes.ir.types import is_static
from prelite_passes.ops.families import BROADCASTING, UNARY
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    example,
    floats,
    lowers,
    usual,
)

_KEEP_ZEROS = (
    *("Cast", "Neg", "RealDiv", "Reshape", "ExpandDims", "Squeeze", "Transpose", "StridedSlice"),
    *("Slice", "Tile", "BroadcastTo", "EnsureShape", "StopGradient"),
)
"""The ops whose result is zero, or NaN, if their first operand is."""
_ELEMENTWISE = (UNARY | BROADCASTING) - {"AddN", "Cast", "LeakyRelu"}
"""The elementwise ops that have a fixed number of operands, and no option."""
_MAX_DEPTH = 6
_X, _SHARED = usual(2, 3), usual(2, 3, shared=True)
_ZEROS = example(_X, op="ZerosLike")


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


def _is_computed_zero(x: Expr, depth: int = _MAX_DEPTH) -> bool:
    """Whether x comes from `zeros_like(a)` or `a - a`, so that each element is zero or NaN."""
    if x.made_by("ZerosLike"):
        return True
    if (terms := x.operands_of("Sub")) and _are_same(terms[0], terms[1], depth):
        return True
    if not depth:
        return False
    if terms := x.operands_of("Add", "AddV2", "BiasAdd", "Sub"):
        return all(
            _is_computed_zero(each, depth - 1) or (each.made_by("Const") and _is_zero(each))
            for each in terms
        )
    sources = x.operands_of("Mul") or x.operands_of(*_KEEP_ZEROS)[:1]
    return any(_is_computed_zero(each, depth - 1) for each in sources)


def _are_same(x: Expr, y: Expr, depth: int) -> bool:
    """Whether `x` and `y` are one value, or the results of one elementwise formula."""
    x, y = ((each.operands_of("Identity", "StopGradient") or [each])[0] for each in (x, y))
    if x.value is y.value:
        return True
    if x.made_by("Const") and y.made_by("Const"):
        return x.dtype == y.dtype and np.array_equal(x.need_constant("x"), y.need_constant("y"))
    op = x.value.node.op
    left, right = x.operands_of(op), y.operands_of(op)
    if not (depth and op in _ELEMENTWISE and left and right):
        return False
    return all(_are_same(*pair, depth - 1) for pair in zip(left, right, strict=True))


@lowers(
    "Add",
    "AddV2",
    "Sub",
    because="the converter drops a term of zeros, although its open size may broadcast the other",
    examples=[
        example(_ZEROS, _X),
        example(_X, example(_ZEROS, 1.0, op="Mul"), op="Sub"),
        example(example(_X, 0.0, op="Mul"), _X, op="AddV2"),
        example(_X, example(_SHARED, _SHARED, op="Sub"), op="AddV2"),
        example(example(*[example(_SHARED, op="Square")] * 2, op="Sub"), _X, op="AddV2"),
    ],
    counter_examples=[example(example(_SHARED, op="ZerosLike"), _SHARED, op="AddV2")],
)
def sum_with_zeros(b: Builder, x: Expr, y: Expr) -> Expr | None:
    """Doubles the zeros, after which the converter does not recognize them."""
    if is_static((result := b.wrap(b.node.output)).known_shape):
        return None
    must_stay = [
        not other.has_shape_of(result) and _is_computed_zero(term)
        for term, other in ((x, y), (y, x))
    ]
    if not any(must_stay):
        return None
    terms = (term * 2 if stays else term for term, stays in zip((x, y), must_stay, strict=True))
    return b.same_op(*terms)[0]
