"""Integer arithmetic.

No rule here computes in a narrower type than the model does.
"""

from functools import reduce
from typing import Any

import numpy as np

from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    floats,
    integers,
    lowers,
    require,
    usual,
)

_NARROW_TYPES = "int8", "uint8", "int16", "uint16"
_ARITHMETIC = (
    *("Add", "AddV2", "AddN", "Sub", "Mul", "Div", "FloorDiv", "FloorMod", "Neg", "Abs", "Square"),
    *("Maximum", "Minimum", "Sign", "Sum", "Prod", "Max", "Min", "Cumsum", "SquaredDifference"),
    *("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"),
)

_BYTES = integers(3, 8, high=256, dtype="uint8")
_SHORTS = integers(3, 8, low=-(2**15), high=2**15, dtype="int16")
_INTS = integers(3, 8, low=-(2**31), high=2**31)
_LONGS = integers(3, 8, low=-(2**62), high=2**62, dtype="int64")


def _divisors(dtype: str, high: int) -> Any:
    return integers(3, 8, low=-high, high=high, dtype=dtype, adjust=lambda x: np.where(x, x, 7))


@lowers(
    *_ARITHMETIC,
    because="LiteRT treats 8-bit and 16-bit integers only as quantized values",
    examples=[
        *(example(x, x, op=op) for op in ("AddV2", "Mul", "Less") for x in (_BYTES, _SHORTS)),
        example(_BYTES, np.uint8(7), op="FloorDiv"),
        example(_BYTES, [1], op="Sum"),
    ],
)
def in_int32(b: Builder, *operands: Expr) -> Expr | None:
    if str(dtype := operands[0].dtype) not in _NARROW_TYPES:
        return None
    (result,) = b.same_op(*(b.cast(x, INT32) if x.dtype == dtype else x for x in operands))
    return b.cast(result, b.result_type())  # The cast wraps around, as the original op does.


_SIGNED_BYTES = integers(3, 8, low=-128, high=128, dtype="int8")
_UNMOVABLE = {
    "Pad": ("int8", "uint8"),
    "ReverseV2": ("int8",),
    "SelectV2": ("uint8",),
    "XlaDynamicUpdateSlice": ("uint8",),
}


@lowers(
    *_UNMOVABLE,
    because="the converter does not take it on plain 8-bit integers",
    examples=[
        *(example(x, [[0, 1], [2, 0]], op="Pad") for x in (_BYTES, _SIGNED_BYTES)),
        example(_SIGNED_BYTES, [1], op="ReverseV2"),
        example(floats(3, 8, dtype="bool"), _BYTES, _BYTES, op="SelectV2"),
    ],
)
def moved_in_int32(b: Builder, *operands: Expr) -> Expr | None:
    if str(dtype := b.result_type()) not in _UNMOVABLE[b.node.op]:
        return None
    (result,) = b.same_op(*(b.cast(x, INT32) if x.dtype == dtype else x for x in operands))
    return b.cast(result, dtype)


@lowers("Abs", "Sign", because="TFLite does not support it for int64", examples=[example(_LONGS)])
def abs_or_sign(b: Builder, x: Expr) -> Expr | None:
    is_lacked = (
        b.target.lacks("Sign")
        if b.node.op == "Sign"
        else x.dtype == INT32 and b.target.lacks("Abs", INT32)
    )
    if x.dtype != INT64 and not is_lacked:
        return None
    if b.node.op == "Abs":
        return b.where(x < 0, 0 - x, x)
    return b.cast(x > 0, x.dtype) - b.cast(x < 0, x.dtype)


@lowers(
    "FloorDiv",
    because="TFLite does not support it for int64, and refuses to divide a float by zero",
    examples=[
        *(example(_LONGS, _divisors("int64", high)) for high in (9, 2**40)),
        example(example(usual(3, 8), 1, op="ArgMax"), np.int64(-3)),
        example(floats(4, 8, low=-1e4, high=1e4), floats(4, 8, low=-20, high=20)),
    ],
)
def floor_division(b: Builder, x: Expr, y: Expr) -> Expr | None:
    if x.dtype == FLOAT32 and y.constant is None:
        return b.floor(x / y)
    if x.dtype != INT64:
        return None
    is_small = y.constant is not None and (y.constant.astype(np.int32) == y.constant).all()
    if is_small and x.made_by("ArgMax", "ArgMin"):  # TFLite's sizes, and so its indices, fit int32.
        return b.cast(b.cast(x, INT32) // b.cast(y, INT32), INT64)
    # Each division in float32 gives 22 more bits of the quotient. The remainder is kept exactly in
    # int64, and the next round divides that.
    remainder, divisor, steps = x - x % y, b.cast(y, FLOAT32), []
    for _ in range(4):
        steps.append(b.cast(b.round(b.cast(remainder, FLOAT32) / divisor), INT64))
        remainder = remainder - steps[-1] * y
    return reduce(lambda total, step: total + step, steps)


@lowers(
    "TruncateMod",
    "Mod",
    "TruncateDiv",
    "Div",
    because="TFLite's division rounds down, and not towards zero",
    examples=[
        example(_LONGS, _divisors("int64", 99)),
        example(integers(3, 8, low=-99, high=99), _divisors("int32", 9), op="TruncateMod"),
        example(usual(3, 8), usual(3, 8, low=0.1), op="TruncateMod", absolute=1e-6),
    ],
)
def towards_zero(b: Builder, x: Expr, y: Expr) -> Expr | None:
    op = b.node.op
    if op.endswith("Div") and x.dtype != INT64 and (op == "Div" or x.dtype == INT32):
        return None
    if op.endswith("Mod"):
        magnitude = b.abs(x) % b.abs(y)
        return b.where(x < 0, 0 - magnitude, magnitude)
    magnitude = b.abs(x) // b.abs(y)
    return b.where(b.not_equal(x < 0, y < 0), 0 - magnitude, magnitude)


def _bitwise_and(b: Builder, x: Expr, y: Expr) -> Expr:
    """Computes the bitwise and, from the identity x + y = (x xor y) + 2 * (x and y).

    The identity is applied to x >> 1 and y >> 1, so that no sum overflows. The product of the
    lowest bits is added at the end.
    """
    halves = [b.op("RightShift", each, 1) for each in (x, y)]
    return halves[0] + halves[1] - b.xor(*halves) + (x - 2 * halves[0]) * (y - 2 * halves[1])


def _as_words(b: Builder, x: Expr) -> Expr:
    return b.op("Bitcast", x, type=INT32) if x.dtype == INT64 else b.cast(x, INT32)


@lowers(
    "BitwiseAnd",
    "BitwiseOr",
    because=LACKING,
    examples=[example(each, each) for each in (_INTS, _BYTES, _LONGS)],
)
def bitwise(b: Builder, x: Expr, y: Expr) -> Expr:
    """Computes `x or y` as (x xor y) xor (x and y)."""
    require(str(x.dtype) not in ("uint32", "uint64"), f"its operands are {x.dtype}")
    first, second = _as_words(b, x), _as_words(b, y)
    both = _bitwise_and(b, first, second)
    result = both if b.node.op == "BitwiseAnd" else b.xor(b.xor(first, second), both)
    return b.op("Bitcast", result, type=INT64) if x.dtype == INT64 else b.cast(result, x.dtype)


@lowers("Invert", because=LACKING, examples=[example(_INTS), example(_BYTES), example(_LONGS)])
def invert(b: Builder, x: Expr) -> Expr:
    """Computes ~x as -1 - x."""
    return b.cast(-1 - (x if x.dtype == INT64 else b.cast(x, INT32)), x.dtype)


@lowers(
    "LeftShift",
    because=LACKING,
    examples=[example(_INTS, integers(3, 8, high=32)), example(_BYTES, np.uint8(3))],
)
def left_shift(b: Builder, x: Expr, count: Expr) -> Expr:
    """Multiplies by 2**count in int64."""
    bits = 8 * np.dtype(x.dtype.numpy).itemsize
    powers = b.expr(np.left_shift(1, np.arange(bits)), INT64)
    factor = b.gather(powers, b.clip(b.cast(count, INT32), 0, bits - 1))
    return b.cast(b.cast(x, INT64) * factor, x.dtype)


@lowers(
    "MatMul",
    because="TFLite cannot multiply matrices of int32 or int64",
    examples=[
        example(
            integers(3, 4, low=-999, high=999),
            integers(5, 4, high=9999, batched=False),
            transpose_b=True,
        )
    ],
)
def integer_product(
    b: Builder, x: Expr, y: Expr, *, transpose_a: bool, transpose_b: bool
) -> Expr | None:
    """Sums the outer products of the columns of x and the rows of y, in a loop."""
    if x.dtype not in (INT32, INT64):
        return None
    x, y = (
        x if transpose_a else b.transpose(x, [1, 0]),
        b.transpose(y, [1, 0]) if transpose_b else y,
    )
    start = b.zeros([x.size(1), y.size(1)], x.dtype)
    return b.repeat(
        x.size(0), lambda k, total: [total + b.gather(x, k)[:, None] * b.gather(y, k)], start
    )[0]
