"""Recognizing the functions that JAX spells out, and writing each as the op that it stands for.

The converter and the later passes know these ops.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prelite_passes.ir import Node
from prelite_passes.rewrite.pattern import Pattern
from prelite_passes.rewrite.rule import Rule
from prelite_passes.rewrite.rules import Builder, Expr, capture, constant, lowers, op

X, AXES = capture("x"), capture("axes")


def _spells(*patterns: Pattern) -> Callable[[Callable[..., Any]], Rule]:
    def is_on_floats(node: Node) -> bool:
        return str(node.output.type.dtype).startswith("float")

    return lowers(*patterns, because="JAX spells it out", examples=(), when=is_on_floats)


def _near(number: float) -> Pattern:
    return constant(number, relative=1e-6)


def _polynomial(x: Pattern, coefficients: Sequence[float]) -> Pattern:
    total = _near(coefficients[0])
    for each in coefficients[1:]:
        total = total * x + _near(each)
    return total


@_spells(op("Maximum", X, 0))
def relu(b: Builder, x: Expr) -> Expr:
    return b.relu(x)


@_spells(op("Minimum", op("Relu", X), 6))
def relu6(b: Builder, x: Expr) -> Expr:
    return b.op("Relu6", x)


@_spells(X * (op("Relu6", X + 3) / 6))
def hard_swish(b: Builder, x: Expr) -> Expr:
    return x * b.op("Relu6", x + 3.0) * (1 / 6)


@_spells(op("SelectV2", X >= 0, X, X * constant().named("slope")))
def leaky_relu(b: Builder, x: Expr, slope: Expr) -> Expr | None:
    if slope.shape or slope.constant is None:
        return None
    return b.op("LeakyRelu", x, alpha=float(slope.constant))


_BELOW_ZERO = op("Expm1", op("SelectV2", X > 0, 0, X))


@_spells(op("SelectV2", X > 0, X, _BELOW_ZERO))
def elu(b: Builder, x: Expr) -> Expr:
    return b.op("Elu", x)


@_spells(1 / (1 + op("Exp", -X)))
def sigmoid(b: Builder, x: Expr) -> Expr:
    return b.sigmoid(x)


@_spells(
    op("SelectV2", op("NotEqual", X, X), X, op("Relu", X) + op("Log1p", op("Exp", -op("Abs", X))))
)
def softplus(b: Builder, x: Expr) -> Expr:
    return b.op("Softplus", x)


_CUBIC, _GELU_SCALE = 0.044715, math.sqrt(2 / math.pi)


@_spells(X * (0.5 * (1 + op("Tanh", _near(_GELU_SCALE) * (X + _near(_CUBIC) * (X * X * X))))))
def approximate_gelu(b: Builder, x: Expr) -> Expr:
    """Write GELU as `tf.nn.gelu` does, in the form that the converter fuses."""
    return 0.5 * x * (1.0 + b.tanh(_GELU_SCALE * (x + _CUBIC * b.op("Pow", x, 3.0))))


def _expanded_erfc() -> Pattern:
    """The polynomials into which JAX expands erfc of float32, for |x| below 1, 2 and infinity."""
    small = (7.8538615e-05, -0.00080101937, 0.0051883277, -0.026853813, 0.112835854)
    small_end = (-0.37612626, 1.1283791)
    middle = (0.0232682, -0.13870394, 0.36874247, -0.5824733, 0.62100047, -0.49445152, 0.340488)
    middle_end = (-0.2741127, 0.56382596)
    large = (-10.477664, 12.9772, -7.4955187, 2.921019, -1.0152652, 0.42184633, -0.28207675)
    square, size = X * X, op("Abs", X)
    series = op(
        "SelectV2",
        size < 2,
        _polynomial(1 / square, (*middle, *middle_end)),
        _polynomial(1 / square, (*large, 0.5641895)),
    )
    tail = op("SelectV2", -square < _near(-88.72284), 0, op("Exp", -square) * (1 / size) * series)
    near_zero = 1 - X * _polynomial(square, (*small, *small_end))
    return op("SelectV2", size < 1, near_zero, op("SelectV2", X < 0, 2 - tail, tail))


@_spells(_expanded_erfc())
def erfc(b: Builder, x: Expr) -> Expr:
    return b.op("Erfc", x)


_SHIFTED = X - capture("shift")
_TOTAL = op("Sum", op("Exp", _SHIFTED), AXES, keep_dims=True)
_MOVES = ("ExpandDims", "Reshape", "Transpose")


def _normalized(b: Builder, name: str, x: Expr, shift: Expr, axes: Expr) -> Expr | None:
    """Write the op `name` on `x`, if the pattern normalizes along the last axis.

    `shift` must be a maximum, which keeps exp from overflowing. Under `vmap` it is also reshaped or
    transposed.
    """
    is_same_in_row = shift.shape[-1:] in ((), (1,))
    while moved := shift.operands_of(*_MOVES):
        shift = moved[0]
    if axes.fact.listed() != [x.rank - 1] or not is_same_in_row or not shift.made_by("Max"):
        return None
    return b.op(name, x) if x.shape == b.wrap(b.node.output).shape else None


@_spells(op("Exp", _SHIFTED) / _TOTAL)
def softmax(b: Builder, x: Expr, shift: Expr, axes: Expr) -> Expr | None:
    return _normalized(b, "Softmax", x, shift, axes)


@_spells(_SHIFTED - op("Log", _TOTAL))
def log_softmax(b: Builder, x: Expr, shift: Expr, axes: Expr) -> Expr | None:
    return _normalized(b, "LogSoftmax", x, shift, axes)


@_spells(op("Sum", X, AXES, keep_dims=capture("keep")) / capture("count"))
def mean(b: Builder, x: Expr, axes: Expr, count: Expr, keep: bool) -> Expr | None:
    if count.shape or axes.constant is None or x.fact.dims is None:
        return None
    dims = [x.fact.dims[axis] for axis in axes.constant.flat]
    sizes = [dim for dim in dims if isinstance(dim, int)]
    if len(sizes) == len(dims):
        is_mean = count.constant == math.prod(sizes)
    else:
        is_mean = [each.fact.scalar() for each in count.operands_of("Cast")] == dims
    return b.op("Mean", x, axes, keep_dims=keep) if is_mean else None


@_spells(X * constant().named("factor") / constant().named("divisor"))
def average_pool(b: Builder, x: Expr, factor: Expr, divisor: Expr) -> Expr | None:
    """Cancel a factor and an equal divisor.

    They arise when a window's sum is translated as its mean times a count, by which the model then
    divides.
    """
    if factor.constant is None or divisor.constant is None:
        return None
    cancels = np.allclose(factor.constant, divisor.constant, rtol=3e-7, atol=0)
    cancels &= bool((np.isfinite(factor.constant) & (factor.constant >= 1)).all())
    return x if cancels and x.has_shape_of(b.wrap(b.node.output)) else None
