"""The ops that work element by element. They leave their operands' broadcasts implicit."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from prelite_passes.ir import DType, Node
from prelite_passes.ir.types import BOOL, FLOAT32, INT32, INT64
from prelite_passes.rewrite.rules import Builder, Expr, require
from prelite_passes.stablehlo.linear import decide
from prelite_passes.stablehlo.program import name_of
from prelite_passes.stablehlo.translator import (
    Broadcast,
    Translated,
    Translator,
    dtype_of,
    scalar_of,
    translates,
)

_OPS = {
    "abs": "Abs",
    "add": "AddV2",
    "and": "BitwiseAnd",
    "atan2": "Atan2",
    "ceil": "Ceil",
    "cosine": "Cos",
    "divide": "RealDiv",
    "exponential": "Exp",
    "exponential_minus_one": "Expm1",
    "floor": "Floor",
    "is_finite": "IsFinite",
    "log": "Log",
    "log_plus_one": "Log1p",
    "logistic": "Sigmoid",
    "maximum": "Maximum",
    "minimum": "Minimum",
    "multiply": "Mul",
    "negate": "Neg",
    "not": "Invert",
    "or": "BitwiseOr",
    "power": "Pow",
    "remainder": "TruncateMod",
    "round_nearest_even": "Round",
    "rsqrt": "Rsqrt",
    "sign": "Sign",
    "sine": "Sin",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tan": "Tan",
    "tanh": "Tanh",
    "xor": "BitwiseXor",
    "mhlo.erf": "Erf",
    "mhlo.tan": "Tan",
    **{
        f"chlo.{op.lower()}": op
        for op in ("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Erf", "Erfc", "Sinh")
    },
}
_ON_BOOLEANS = {
    **dict.fromkeys(("add", "maximum", "or"), "LogicalOr"),
    **dict.fromkeys(("and", "minimum", "multiply"), "LogicalAnd"),
    "not": "LogicalNot",
    "xor": "NotEqual",
}
_ON_COMPLEX = ("add", "divide", "exponential", "multiply", "negate", "subtract")
_UINT32 = DType.named("uint32")
_BY_VALUE = ("divide", "maximum", "minimum", "remainder", "sign")
"""The ops that depend on signedness. The other ops on integers give the same bits either way."""
_COMPARISONS = {
    "EQ": "Equal",
    "NE": "NotEqual",
    "LT": "Less",
    "LE": "LessEqual",
    "GT": "Greater",
    "GE": "GreaterEqual",
}
_NEUTRAL = {
    "add": 0,
    "subtract": 0,
    "multiply": 1,
    "divide": 1,
    "maximum": -math.inf,
    "minimum": math.inf,
}


def _applied(t: Translator, node: Node, function: Callable[..., Expr]) -> Broadcast:
    operands = [t.lazy(value) for value in node.inputs]
    shaped = [x.sizes for x in operands if x.sizes]  # Some operands may be scalars.
    sizes = tuple(None if None in each else each[0] for each in zip(*shaped, strict=True))
    return Broadcast(function(*(x.core for x in operands)), sizes)


def combined(b: Builder, name: str, *operands: Expr) -> Expr:
    """Apply the elementwise StableHLO op of this name to the operands."""
    dtype = operands[0].dtype
    if dtype.is_complex and name == "abs":
        return b.op("ComplexAbs", *operands, Tout=_part_type(dtype))
    require(name in _ON_COMPLEX or not dtype.is_complex, f"it has a complex {name!r}")
    if dtype == _UINT32 and name in _BY_VALUE:
        return b.cast(combined(b, name, *(b.cast(x, INT64) for x in operands)), dtype)
    if dtype == _UINT32:  # LiteRT computes in few ops with this type.
        return _bitcast(b, dtype, combined(b, name, *(_bitcast(b, INT32, x) for x in operands)))
    if dtype.is_integer and name in ("divide", "remainder"):
        return _divided(b, name, *operands)
    if dtype.is_integer and name == "power":
        exponent = operands[1].constant
        require(exponent is not None and (exponent >= 0).all(), "it has a power of integers")
    return b.op((_ON_BOOLEANS if dtype == BOOL else _OPS)[name], *operands)


def _divided(b: Builder, name: str, x: Expr, y: Expr) -> Expr:
    """Divide integers, or take the remainder, rounding towards zero.

    As in XLA, x / 0 has all bits set, and x % 0 is x.
    """
    rounding = "Floor" if str(x.dtype).startswith("uint") else "Truncate"
    op = f"{rounding}{'Div' if name == 'divide' else 'Mod'}"
    if y.constant is not None and y.constant.all():
        return b.op(op, x, y)
    is_zero = b.equal(y, 0)
    by_zero = ~np.zeros((), x.dtype.numpy) if name == "divide" else x
    return b.where(is_zero, by_zero, b.op(op, x, y + b.cast(is_zero, y.dtype)))


def _part_type(dtype: DType) -> DType:
    return DType.named(f"float{dtype.bits // 2}")


@translates(*_OPS)
def plain(t: Translator, node: Node) -> Translated:
    name = name_of(node)
    if name in _NEUTRAL and dtype_of(node.output) != BOOL:
        pairs = (
            [node.inputs] if name in ("subtract", "divide") else [node.inputs, node.inputs[::-1]]
        )
        for kept, other in pairs:
            if scalar_of(t.lazy(other)) == _NEUTRAL[name]:
                return t.values[kept]
    return _applied(t, node, lambda *xs: combined(t.b, name, *xs))


def total_order(b: Builder, x: Expr) -> Expr:
    """Map floats to integers that sort in the order -NaN < -inf < -0 < 0 < inf < NaN."""
    require(x.dtype.bits <= 32, f"it orders numbers of type {x.dtype}")
    bits = b.op("Bitcast", b.cast(x, FLOAT32), type=INT32)
    # This flips all bits but the sign of a negative number.
    return b.xor(bits, b.cast(bits < 0, INT32) * (2**31 - 1))


@translates("compare")
def compare(t: Translator, node: Node) -> Translated:
    b, direction = t.b, node.attrs["comparison_direction"]
    first, second = (t.values[value] for value in node.inputs)
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        answers = [decide(direction, *pair) for pair in zip(first.flat, second.flat, strict=True)]
        if None not in answers:
            return b.expr(np.array(answers, bool).reshape(first.shape))

    def compared(x: Expr, y: Expr) -> Expr:
        require(not x.dtype.is_complex, "it compares complex numbers")
        if node.attrs["compare_type"] == "TOTALORDER" and x.dtype.is_floating:
            x, y = total_order(b, x), total_order(b, y)
        elif x.dtype == BOOL and direction not in ("EQ", "NE"):
            x, y = b.cast(x, INT32), b.cast(y, INT32)
        elif x.dtype == _UINT32:
            x, y = b.cast(x, INT64), b.cast(y, INT64)
        return b.op(_COMPARISONS[direction], x, y)

    return _applied(t, node, compared)


@translates("select")
def select(t: Translator, node: Node) -> Translated:
    if (holds := scalar_of(t.lazy(node.inputs[0]))) is not None:
        return t.values[node.inputs[1 if holds else 2]]

    def chosen(condition: Expr, first: Expr, second: Expr) -> Expr:
        negated = condition.operands_of("LogicalNot")
        return t.b.where(*([*negated, second, first] if negated else [condition, first, second]))

    return _applied(t, node, chosen)


def converted(b: Builder, x: Expr, dtype: DType) -> Expr:
    if x.dtype.is_complex and not dtype.is_complex:
        x = b.op("Real", x, Tout=_part_type(x.dtype))
    if dtype == BOOL and x.dtype != BOOL:
        return b.not_equal(x, 0)
    if dtype.is_complex and not x.dtype.is_complex:
        x = b.cast(x, _part_type(dtype))
    return b.cast(x, dtype)


def _bitcast(b: Builder, dtype: DType, x: Expr) -> Expr:
    require(x.dtype.bits == dtype.bits, "it has a bitcast to a type of another width")
    x = next(iter(x.operands_of("Bitcast")), x)
    return x if x.dtype == dtype else b.op("Bitcast", x, type=dtype)


def _part(op: str) -> Callable[..., Expr]:
    def part(b: Builder, dtype: DType, x: Expr) -> Expr:
        if x.dtype.is_complex:
            return b.op(op, x, Tout=dtype)
        return x if op == "Real" else b.zeros_like(x)

    return part


def _rounded_away_from_zero(b: Builder, dtype: DType, x: Expr) -> Expr:
    """Round to the nearest whole number, with ties away from zero.

    Adding one half first would wrongly round up the float just below one half.
    """
    whole = b.floor(size := b.abs(x))
    return b.sign(x) * (whole + b.cast(size - whole >= 0.5, dtype))


def _shift(op: str, kind: str) -> Callable[..., Expr]:
    """Return the formula for a shift.

    TensorFlow clamps an amount that is too large, whereas StableHLO shifts every bit out.
    """

    def shifted(b: Builder, dtype: DType, x: Expr, amount: Expr) -> Expr:
        own = DType.named(f"{kind}{dtype.bits}")
        within = amount.constant is not None and _is_within(amount.constant, dtype.bits)
        count = b.cast(amount, INT64)
        fits = (count >= 0) & (count < dtype.bits)
        if not within:
            amount = b.cast(b.where(fits, count, dtype.bits - 1), dtype)
        result = _bitcast(b, dtype, b.op(op, _bitcast(b, own, x), _bitcast(b, own, amount)))
        keeps_sign = (op, kind) == ("RightShift", "int")
        return result if within or keeps_sign else b.where(fits, result, 0)

    return shifted


def _is_within(amounts: Any, bits: int) -> bool:
    return bool(((amounts >= 0) & (amounts < bits)).all())


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "bitcast_convert": _bitcast,
    "cbrt": lambda b, dtype, x: b.sign(x) * b.op("Pow", b.abs(x), 1 / 3),
    "clamp": lambda b, dtype, low, x, high: combined(
        b, "minimum", combined(b, "maximum", x, low), high
    ),
    "convert": lambda b, dtype, x: converted(b, x, dtype),
    "imag": _part("Imag"),
    "real": _part("Real"),
    "round_nearest_afz": _rounded_away_from_zero,
    "shift_left": _shift("LeftShift", "int"),
    "shift_right_arithmetic": _shift("RightShift", "int"),
    "shift_right_logical": _shift("RightShift", "uint"),
}
"""The ops that need a formula.

Each formula takes the builder, the result's type and the operands.
"""


@translates("complex")
def from_parts(t: Translator, node: Node) -> Translated:
    return t.b.op("Complex", *t.operands(node), Tout=dtype_of(node.output))


@translates(*_FORMULAS)
def formula(t: Translator, node: Node) -> Translated:
    return _applied(t, node, lambda *xs: _FORMULAS[name_of(node)](t.b, dtype_of(node.output), *xs))
