"""The guard that Keras 3 puts before `argmax` and `argmin`."""

import numpy as np

from prelite_passes.ir import Type
from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.pattern import Pattern
from prelite_passes.rewrite.rules import (
    ANY,
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    fixed,
    one_of,
    op,
)
from prelite_passes.tflite.lacking import legalizes

_BELOW_ZERO = -float(np.finfo(np.float32).tiny)
_X = capture("x")
_GUARDED = op(
    "tfl.select_v2",
    op("tfl.logical_and", op("tfl.equal", _X, 0.0), op("tfl.less", ANY, 0)),
    constant(_BELOW_ZERO),
    _X,
)


def search_of(scores: Pattern, *ops: str) -> Pattern:
    """Return a pattern for one of `ops` on the scores, with or without a RESHAPE between.

    The RESHAPE occurs in a search of all axes, and where it keeps the GPU correct.
    """
    reshaped = op("tfl.reshape", scores, capture("shape"))
    return op(ops, one_of(scores, reshaped).named("searched"), capture("axis"))


GUARDED_SEARCH = search_of(_GUARDED, "tfl.arg_max", "tfl.arg_min")

_SCORES = fixed(3, 4, shared=True)
_BITS = example(_SCORES, op="tfl.bitcast", to=Type(INT32, _SCORES.shape))
_IS_NEGATIVE_ZERO = example(
    example(_SCORES, 0.0, op="tfl.equal"), example(_BITS, 0, op="tfl.less"), op="tfl.logical_and"
)


def _guarded(replacement: float, *shape: int) -> Example:
    chosen = example(_IS_NEGATIVE_ZERO, replacement, _SCORES, op="tfl.select_v2")
    chosen = example(chosen, list(shape), op="tfl.reshape") if shape else chosen
    return example(chosen, 1, op="tfl.arg_max", output_type=INT32)


@legalizes(
    GUARDED_SEARCH,
    because="the guard reads a float's sign bit with ops that the runtime lacks",
    only_if=lambda target, _: target.lacks("tfl.bitwise_xor"),
    examples=[_guarded(_BELOW_ZERO), _guarded(_BELOW_ZERO, 3, 4, 1)],
    counter_examples=[_guarded(-1.0)],
    quantized=False,
)
def without_guard(b: TfliteBuilder, x: Expr, axis: Expr, shape: Expr | None = None) -> list[Expr]:
    """Drop the guard, which only makes -0.0 lose a tie with 0.0. The first of the two then wins."""
    return b.same_op(x if shape is None else b.op("tfl.reshape", x, shape), axis)
