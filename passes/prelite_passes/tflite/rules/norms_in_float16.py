"""Norms that hold in float16, where 256 squared overflows and an epsilon of 1e-12 is 0.

A norm is found from its root: the operand must come from a mean or a sum of squares. The values
are then divided by their largest magnitude before they are squared, and so is the epsilon.
"""

import math
from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from prelite_passes.ops.tfl import activation_of, named
from prelite_passes.rewrite.rules import (
    ANY,
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    fixed,
    op,
)
from prelite_passes.rewrite.views import as_results, sizes_of, view
from prelite_passes.tflite.miscomputed import in_float16

_LEAST_DIVISOR = 2.0**-13
"""This number and its reciprocal are both normal numbers in float16."""
_LEAST_NORMAL = 2.0**-14
"""A GPU may take a smaller number for 0."""
_ADDING_EPSILON = "tfl.add", "tfl.maximum"
_MOST_STEPS = 12
_REDUCTIONS = "tfl.mean", "tfl.sum"
_VIEWS = named("expand_dims reshape squeeze")

_X = fixed(2, 3, 8, shared=True)
_MEAN = example(_X, [2], op="tfl.mean", keep_dims=True)
_SQUARES = example(_X, op="tfl.square")
_VARIANCE = example(
    example(_X, _MEAN, op="tfl.squared_difference"), [2], op="tfl.mean", keep_dims=True
)
_FACTOR = example(example(_VARIANCE, 1e-12, op="tfl.add"), op="tfl.rsqrt")
_GAINS = np.linspace(-1, 2, 8)
_LARGEST = example(example(_X, op="tfl.abs"), [2], op="tfl.reduce_max", keep_dims=True)
_DIVISOR = example(_LARGEST, 0.01, op="tfl.maximum")
_MEAN_SIZE = fixed(2, 3, 1, low=0.5)
_SCALED_ROOT = example(_MEAN_SIZE, _DIVISOR, op="tfl.div")
_SUM = example(_SQUARES, [1, 2], op="tfl.sum")


class _Step(NamedTuple):
    """An op with a number, between the reduction and the root."""

    op: str
    number: float


_BOUND_OF_BUILTIN = _Step("tfl.maximum", float(np.float32(1e-12)))


def _producer(x: Expr, *ops: str) -> list[Expr]:
    """Return the operands of the node that computes `x`, looking through reshapes.

    The list is empty unless that node has one of `ops` and no fused activation.
    """
    node = (x := _past_views(x)).made_by(*ops)
    return x.operands_of(*ops) if node and activation_of(node) == "NONE" else []


def _past_views(x: Expr) -> Expr:
    while operands := x.operands_of(*_VIEWS):
        x = operands[0]
    return x


def _number(x: Expr) -> float | None:
    """Return the value that all elements of a constant have, or None."""
    array = x.constant
    is_uniform = array is not None and array.size and (array == array.flat[0]).all()
    return float(array.flat[0]) if array is not None and is_uniform else None


def _count(x: Expr) -> int:
    return math.prod(sizes_of(x))


def _squared(x: Expr) -> list[Expr]:
    """Return what `x` is the square of: one value, or the two of a difference.

    The list is empty if `x` is not a square.
    """
    if found := _producer(x, "tfl.square", "tfl.squared_difference"):
        return found
    factors, power = _producer(x, "tfl.mul"), _producer(x, "tfl.pow")
    if factors and factors[0].value is factors[1].value:
        return factors[:1]
    return power[:1] if power and _number(power[1]) == 2 else []


def _reduction(x: Expr) -> tuple[Expr, list[_Step]] | None:
    """Trace `x` back to a mean or a sum, through ops whose other operand is a number.

    Return the reduction and those ops in execution order, or None.
    """
    steps: list[_Step] = []
    while len(steps) < _MOST_STEPS and not (x := _past_views(x)).made_by(*_REDUCTIONS):
        node, operands = x.value.node, x.operands_of(*named("add div maximum mul relu"))
        if not operands or activation_of(node) not in ("NONE", "RELU"):
            return None
        if node.op != "tfl.div":
            operands.sort(key=lambda each: each.constant is not None)
        number = _number(operands[1]) if operands[1:] else 0.0
        if number is None or not 0 <= number < math.inf or _count(operands[0]) != _count(x):
            return None
        if number or node.op in ("tfl.div", "tfl.mul"):  # The others leave squares as they are.
            steps.insert(0, _Step(node.op, number))
        x = operands[0]
    return (x, steps) if x.made_by(*_REDUCTIONS) else None


def _is_largest_magnitude(x: Expr) -> bool:
    """Whether `x` is the divisor that `root_of_scaled_squares` makes."""
    bounded = _producer(x, "tfl.maximum")
    largest = _producer(bounded[0], "tfl.reduce_max") if bounded else []
    return bool(largest and _producer(largest[0], "tfl.abs"))


def _is_scaled(x: Expr) -> bool:
    quotient = _producer(x, "tfl.div")
    return bool(quotient) and _is_largest_magnitude(quotient[1])


@in_float16(
    "tfl.rsqrt",
    "tfl.sqrt",
    "tfl.pow",
    because="squares overflow in float16, and a small epsilon is 0",
    examples=[
        example(example(_VARIANCE, 1e-12, op="tfl.add"), op="tfl.rsqrt"),
        example(example(example(_SUM, 0.1, op="tfl.mul"), 3.0, op="tfl.maximum"), op="tfl.sqrt"),
        example(example(0.5, _SUM, op="tfl.add"), -0.5, op="tfl.pow"),
    ],
    counter_examples=[example(example(_SQUARES, 1.0, op="tfl.add"), op="tfl.sqrt")],
)
def root_of_scaled_squares(b: TfliteBuilder, x: Expr, *exponent: Expr) -> list[Expr] | None:
    power = _number(exponent[0]) if exponent else 0.5 if b.node.op == "tfl.sqrt" else -0.5
    if power not in (0.5, -0.5) or (found := _reduction(x)) is None:
        return None
    reduced, steps = found
    squares, axes = reduced.operands_of(*_REDUCTIONS)
    if not (parts := _squared(squares)) or _is_scaled(parts[0]):
        return None
    if steps == [_BOUND_OF_BUILTIN] and squares.made_by("tfl.mul") and _enlarged(parts[0]):
        return None  # `factor_as_epsilon` comes first.
    values = view(b, parts[0] - parts[1] if parts[1:] else parts[0], sizes_of(squares))
    epsilon = max((step.number for step in steps if step.op in _ADDING_EPSILON), default=0)
    least = max(math.sqrt(epsilon), _LEAST_DIVISOR)
    listed = axes.need_constant("its axes").ravel().tolist()
    divisor = b.maximum(b.max(b.abs(values), listed, keep=True), least)
    total = b.op(reduced.value.node.op, b.square(values / divisor), listed, keep_dims=True)
    for name, number in steps:
        is_epsilon = name in _ADDING_EPSILON
        scaled = b.square(least / divisor) * (number / least**2) if is_epsilon else number
        total = b.op(name, total, scaled)
    if 0 < epsilon < _LEAST_NORMAL * least**2:
        total = _never_zero(b, total)
    return as_results(b, b.sqrt(total) * divisor if power > 0 else b.op("Rsqrt", total) / divisor)


def _never_zero(b: TfliteBuilder, x: Expr) -> Expr:
    """Replace 0 by 1 in a value that includes a tiny epsilon, and so is 0 only in float16."""
    return x + b.cast(b.equal(x, 0.0), x.dtype)


@in_float16(
    capture("x") / op(_ADDING_EPSILON, ANY, constant().named("epsilon")).named("divisor"),
    because="a small epsilon is 0 in float16, and 0 divided by that is NaN",
    examples=[example(_X, example(_LARGEST, 1e-12, op="tfl.maximum"), op="tfl.div")],
    counter_examples=[example(_X, _DIVISOR, op="tfl.div")],
)
def divisor_never_zero(
    b: TfliteBuilder, x: Expr, divisor: Expr, epsilon: Expr, *, fused_activation_function: str
) -> list[Expr] | None:
    is_tiny = 0 < (_number(epsilon) or 0) < _LEAST_NORMAL
    return b.same_op(x, _never_zero(b, divisor)) if is_tiny else None


def _enlarged(x: Expr) -> tuple[Expr, float] | None:
    """Split `x` into a value and a constant factor above 1, or return None."""
    for value, factor in permutations(_producer(x, "tfl.mul"), 2):
        if (number := _number(factor) or 0) > 1 and value.has_shape_of(x):
            return value, number
    return None


_ENLARGED = capture("x")
_ENLARGED_SUM = op("tfl.sum", _ENLARGED * _ENLARGED, capture("axes"), keep_dims=True)
_MILLIONFOLD = example(_X, 1e6, op="tfl.mul")
_LENGTHS = example(
    example(_MILLIONFOLD, _MILLIONFOLD, op="tfl.mul"), [2], op="tfl.sum", keep_dims=True
)


@in_float16(
    _ENLARGED * op("tfl.rsqrt", op("tfl.maximum", _ENLARGED_SUM, _BOUND_OF_BUILTIN.number)),
    because="the factor before an L2_NORMALIZATION overflows in float16",
    examples=[
        example(
            _MILLIONFOLD,
            example(example(_LENGTHS, 1e-12, op="tfl.maximum"), op="tfl.rsqrt"),
            op="tfl.mul",
        )
    ],
)
def factor_as_epsilon(b: TfliteBuilder, x: Expr, axes: Expr) -> Expr | None:
    """Turn the factor ahead of an L2 normalization back into a smaller epsilon.

    The builtin op has a fixed epsilon, so `guard-rewrites` enlarges its input to get a smaller one.
    """
    if (found := _enlarged(x)) is None:
        return None
    squares = b.op("tfl.sum", b.square(found[0]), axes, keep_dims=True)
    return found[0] * b.op("Rsqrt", b.maximum(squares, _BOUND_OF_BUILTIN.number / found[1] ** 2))


@in_float16(
    "tfl.sub",
    because="the mean of squares overflows in float16, and the difference loses its digits",
    examples=[
        example(
            example(_SQUARES, [2], op="tfl.mean", keep_dims=True),
            example(_MEAN, op="tfl.square"),
            fused_activation_function="RELU",
        )
    ],
)
def variance_of_differences(
    b: TfliteBuilder, first: Expr, second: Expr, *, fused_activation_function: str
) -> list[Expr] | None:
    """Rewrites mean(x²) - mean(x)², which is never negative afterwards."""
    outer, inner = _producer(first, "tfl.mean"), _squared(second)
    mean = _producer(inner[0], "tfl.mean") if len(inner) == 1 else []
    parts = _squared(outer[0]) if outer else []
    if not (mean and parts and fused_activation_function in ("NONE", "RELU")):
        return None
    x, axes = mean[0], mean[1].need_constant("its axes").ravel().tolist()
    own = _producer(x, "tfl.sub") if parts[1:] else [x]
    if not (
        [_past_views(each).value for each in own] == [_past_views(each).value for each in parts]
        and (len(own) == 1 or all(map(Expr.has_shape_of, own, parts)))
        and first.has_shape_of(second)
        and outer[0].has_shape_of(x)
        and outer[1].need_constant("its axes").ravel().tolist() == axes
    ):
        return None
    return as_results(b, b.mean(b.square(x - b.mean(x, axes, keep=True)), axes, keep=True))


def _divisor_and_rest(b: TfliteBuilder, x: Expr, name: str) -> tuple[Expr, Expr] | None:
    """Split a result of `root_of_scaled_squares` into its divisor and its root, shaped as `x`."""
    parts = _producer(x, name)
    if not (parts and _is_largest_magnitude(parts[1]) and _count(parts[1]) == _count(x)):
        return None
    return view(b, parts[1], sizes_of(x)), view(b, parts[0], sizes_of(x))


@in_float16(
    "tfl.mul",
    "tfl.div",
    because="with a small epsilon, the factor of a row of zeros is infinite in float16",
    examples=[
        example(_X, example(_SCALED_ROOT, _GAINS, op="tfl.mul"), op="tfl.mul"),
        example(_X, example(_MEAN_SIZE, _DIVISOR, op="tfl.mul"), op="tfl.div"),
    ],
    last=True,
)
def divisor_first(
    b: TfliteBuilder, first: Expr, second: Expr, *, fused_activation_function: str
) -> Expr | None:
    """Divides the values by their largest magnitude before the root scales them."""
    if b.node.op == "tfl.div":
        parts = _divisor_and_rest(b, second, "tfl.mul")
        if parts is None or first.constant is not None:
            return None
        return b.same_op(first / parts[0], parts[1])[0]
    for x, factor in (first, second), (second, first):
        for root, gain in _with_gains(factor) if x.constant is None else ():
            if parts := _divisor_and_rest(b, root, "tfl.div"):
                scaled = x / parts[0]
                operands = (scaled, parts[1]) if gain is None else (scaled * parts[1], gain)
                return b.same_op(*operands)[0]
    return None


def _with_gains(factor: Expr) -> Iterator[tuple[Expr, Expr | None]]:
    """Yield each way to read the factor as a root and an optional gain."""
    yield factor, None
    if (node := factor.made_by("tfl.mul")) and activation_of(node) == "NONE":
        first, second = factor.operands_of("tfl.mul")
        yield from ((first, second), (second, first))


class _Term(NamedTuple):
    sign: int
    value: Expr


def _terms(x: Expr, sign: int) -> list[_Term]:
    """The operands of a sum or a difference, or else `x` itself."""
    node = x.made_by("tfl.add", "tfl.sub", "tfl.neg")
    if not (node and activation_of(node) == "NONE"):
        return [_Term(sign, x)]
    *others, last = x.operands_of(node.op)
    before = [_Term(sign, each) for each in others]
    return [*before, _Term(sign if node.op == "tfl.add" else -sign, last)]


def _scaled_term(term: _Term) -> Iterator[tuple[_Term, Expr]]:
    """Yield each way to read the term as a signed value times a norm's factor."""
    node = term.value.made_by("tfl.mul")
    operands = term.value.operands_of("tfl.mul") if node and activation_of(node) == "NONE" else []
    for x, factor in permutations(operands, 2):
        negated = x.operands_of("tfl.neg")
        yield _Term(-term.sign, negated[0]) if negated else _Term(term.sign, x), factor


@in_float16(
    "tfl.add",
    "tfl.sub",
    because="both products can overflow in float16, and their difference loses its digits",
    examples=[
        example(
            example(_X, _FACTOR, op="tfl.mul"),
            example(_GAINS, example(_MEAN, _FACTOR, op="tfl.mul"), op="tfl.sub"),
            op="tfl.add",
            absolute=1e-6,
        )
    ],
)
def centred_first(
    b: TfliteBuilder, first: Expr, second: Expr, *, fused_activation_function: str
) -> list[Expr] | None:
    """Rewrites x * f + (offset - mean(x) * f) as (x - mean(x)) * f + offset."""
    terms = [*_terms(first, 1), *_terms(second, 1 if b.node.op == "tfl.add" else -1)]
    for own, other in permutations(terms, 2):
        for (x, factor), (mean, same) in product(_scaled_term(own), _scaled_term(other)):
            averaged = _producer(mean.value, "tfl.mean")
            is_mean = averaged and _past_views(averaged[0]).value is _past_views(x.value).value
            if is_mean and factor.value is same.value and (x.sign, mean.sign) == (1, -1):
                total = (x.value - mean.value) * factor
                for term in (each for each in terms if each is not own and each is not other):
                    total = total + term.value if term.sign > 0 else total - term.value
                return [b.activation(total, fused_activation_function)]
    return None
