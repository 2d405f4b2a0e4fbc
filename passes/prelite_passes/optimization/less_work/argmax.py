"""Work that does not change which score is the largest."""

from typing import Any

from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, capture, example, lowers, op, usual
from prelite_passes.tflite.rules.argmax_guard import GUARDED_SEARCH, search_of, without_guard


@lowers(
    GUARDED_SEARCH,
    because="Keras 3 spends several passes over the scores to make -0.0 lose a tie with 0.0",
    examples=without_guard.examples,
    counter_examples=without_guard.counter_examples,
)
def argmax_without_guard(b: TfliteBuilder, x: Expr, axis: Expr, shape: Expr | None = None) -> Any:
    return without_guard.function(b, x, axis, shape)


def _of_softmax(search: str, axis: int, *shape: int) -> Example:
    scores = example(usual(2, 3, 4), op="tfl.softmax", beta=1.0)
    scores = example(scores, list(shape), op="tfl.reshape") if shape else scores
    return example(scores, axis, op=search, output_type=INT32)


@lowers(
    search_of(op("tfl.softmax", capture("x")).unshared(), "tfl.arg_max"),
    because="a softmax keeps the order of its scores",
    examples=[_of_softmax("tfl.arg_max", -1), _of_softmax("tfl.arg_max", 1, -1, 4, 1)],
    counter_examples=[
        _of_softmax("tfl.arg_max", 1),
        _of_softmax("tfl.arg_max", 1, -1, 4, 3),
        _of_softmax("tfl.arg_max", 1, -1, 12),
        _of_softmax("tfl.arg_min", -1),  # Small probabilities all become 0, and tie.
    ],
)
def argmax_without_softmax(
    b: TfliteBuilder, x: Expr, searched: Expr, axis: Expr, shape: Expr | None = None
) -> list[Expr] | None:
    size, *inner = searched.shape[axis.need_constant("its axis").item() :]
    if any(each != 1 for each in inner):
        return None
    if shape is None:  # With a last axis of 1, the search is along another axis than the softmax.
        return None if inner else b.same_op(x, axis)
    is_same_row = size is not None and size == x.shape[-1]
    return b.same_op(b.op("tfl.reshape", x, shape), axis) if is_same_row else None
