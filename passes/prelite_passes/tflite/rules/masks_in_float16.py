"""Masks and exponentials that hold in float16, where every number beyond 65,504 is infinite.

The masks keep their values, so float32 gives the same results as before, also for a wholly masked
row. In float16 a masked logit becomes minus infinity, and the rules keep that from turning to NaN.
"""

import math

import numpy as np

from prelite_passes.ir import Value
from prelite_passes.ops.tfl import named
from prelite_passes.rewrite.rules import (
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    fixed,
    floats,
    op,
)
from prelite_passes.tflite.miscomputed import in_float16

_LARGEST = 65504.0
_FACTOR = 2.0**15
"""The factor is a power of 2, so that a product with it is exact."""
_DEPTH, _RELATIVE_DEPTH = 200.0, 1 / 64
"""How far the floor lies below a row's largest logit.

The relative part survives the rounding of that logit.
"""
_MOST_FOLLOWED = 64
_CARRYING_MASKS = named(
    "add broadcast_to concatenation div expand_dims gather minimum mul neg pad padv2 reshape "
    "select select_v2 slice squeeze strided_slice sub tile transpose"
)

_MASK = fixed(2, 1, adjust=lambda values: np.reshape([0, 1], values.shape))
_SHIFT = example(_MASK, -1e9, op="tfl.mul")


def _is_huge(x: Expr) -> bool:
    """Whether `x` is a constant with a value that is finite in float32 but not in float16."""
    array = x.constant
    if array is None or array.dtype.kind != "f":
        return False
    return bool(np.abs(array).max(initial=0, where=np.isfinite(array)) > _LARGEST)


@in_float16(
    capture("x") * constant().named("factors"),
    because="the factor is infinite in float16, and 0 times that is NaN",
    examples=[_SHIFT, example([-3.4e38, 1e20], _MASK, op="tfl.mul")],
    counter_examples=[example(_MASK, -6e4, op="tfl.mul")],
    last=True,
)
def huge_factor_in_steps(
    b: TfliteBuilder, x: Expr, factors: Expr, *, fused_activation_function: str
) -> Expr | None:
    if not _is_huge(factors):
        return None
    rest, steps = factors.need_constant("its factor"), []
    while (is_huge := np.isfinite(rest) & (np.abs(rest) > _LARGEST)).any():
        steps.append(np.where(is_huge, _FACTOR, 1).astype(rest.dtype))
        rest = rest / steps[-1]
    x = x * rest
    for step in steps[:-1]:
        x = x * step
    return b.same_op(x, steps[-1])[0]


def _has_huge_term(b: TfliteBuilder, logits: Expr) -> bool:
    """Whether a huge constant reaches the logits."""
    pending: list[Value] = [logits.value]
    for value in pending:
        if _is_huge(x := b.wrap(value)):
            return True
        if len(pending) < _MOST_FOLLOWED:
            operands = (each.value for each in x.operands_of(*_CARRYING_MASKS))
            pending += [each for each in operands if each not in pending]
    return False


@in_float16(
    "tfl.softmax",
    because="a masked logit is minus infinity in float16, and a run of those gives NaN",
    examples=[example(example(fixed(2, 5), _SHIFT, op="tfl.add"), absolute=1e-6)],
    counter_examples=[example(example(fixed(2, 5), -1e4, op="tfl.add"))],
)
def masked_logits_raised(b: TfliteBuilder, logits: Expr, *, beta: float) -> list[Expr] | None:
    """Raises the logits to a floor at which the probability is 0 in float32 too.

    A wholly masked row gets equal probabilities, as in float32, where the mask absorbs the rest.
    """
    if beta != 1 or not _has_huge_term(b, logits):
        return None
    largest = b.max(logits, logits.rank - 1, keep=True)
    floor = largest - (b.abs(largest) * _RELATIVE_DEPTH + _DEPTH)
    return b.same_op(b.maximum(logits, b.where(largest <= -math.inf, 0.0, floor)))


_EXP = example(floats(2, 8, low=-30, high=30), op="tfl.exp")


@in_float16(
    op("tfl.log", op("tfl.exp", capture("x")) + 1),
    because="the exponential overflows past 11 in float16",
    examples=[example(example(_EXP, 1.0, op="tfl.add"), op="tfl.log", absolute=1e-6)],
)
def softplus_of_magnitude(b: TfliteBuilder, x: Expr) -> Expr | None:
    negated = x.operands_of("tfl.neg")
    if negated and negated[0].made_by("tfl.abs"):
        return None
    return b.relu(x) + b.log(b.exp(-b.abs(x)) + 1.0)
