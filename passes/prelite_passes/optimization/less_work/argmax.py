"""Work that does not change which score is the largest."""

from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, capture, example, lowers, op, usual
from prelite_passes.tflite.rules.argmax_guard import GUARDED_SEARCH, without_guard


@lowers(
    GUARDED_SEARCH,
    because="Keras 3 spends several passes over the scores to make -0.0 lose a tie with 0.0",
    examples=without_guard.examples,
    counter_examples=without_guard.counter_examples,
)
def argmax_without_guard(b: TfliteBuilder, x: Expr, axis: Expr) -> list[Expr]:
    return b.same_op(x, axis)


def _of_softmax(search: str, axis: int) -> Example:
    scores = example(usual(2, 3, 4), op="tfl.softmax", beta=1.0)
    return example(scores, axis, op=search, output_type=INT32)


@lowers(
    op("tfl.arg_max", op("tfl.softmax", capture("x")).unshared(), capture("axis")),
    because="a softmax keeps the order of its scores",
    examples=[_of_softmax("tfl.arg_max", -1)],
    # Small probabilities all become 0, so the first of them is the least.
    counter_examples=[_of_softmax("tfl.arg_max", 1), _of_softmax("tfl.arg_min", -1)],
)
def argmax_without_softmax(b: TfliteBuilder, x: Expr, axis: Expr) -> list[Expr] | None:
    last = (-1, len(x.shape) - 1) if x.shape else (-1,)
    given = axis.constant
    return b.same_op(x, axis) if given is not None and given.item() in last else None
