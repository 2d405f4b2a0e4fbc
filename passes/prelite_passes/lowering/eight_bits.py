"""Arithmetic in types of 8 bits, as Keras' `model.quantize` writes it."""

import operator
from functools import reduce
from typing import Any

import numpy as np

from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    capture,
    example,
    floats,
    integers,
    lowers,
    op,
)

_EXACT_SUM = 2**24
"""Float32 holds each whole number up to this one."""
_LARGEST_MAGNITUDES = {"int8": 128, "uint8": 255}


def _product(x: Any, y: Any, **adjoints: Any) -> Any:
    return example(x, y, op="BatchMatMulV3", Tout="int32", relative=0, **adjoints)


def _bytes(*shape: int, low: int = -128, batched: bool = True) -> Any:
    return integers(*shape, low=low, high=128, dtype="int8", batched=batched)


@lowers(
    "BatchMatMulV3",
    because="the converter fails on a product of bytes",
    examples=[
        _product(_bytes(3, 2, 8), np.arange(-128, 128, 8, dtype=np.int8).reshape(8, 4)),
        _product(_bytes(3, 2500, low=100), _bytes(2, 2500, low=100, batched=False), adj_y=True),
        _product(_bytes(1100, 2, batched=False), _bytes(1100, 4, batched=False), adj_x=True),
    ],
)
def product_of_bytes(b: Builder, x: Expr, y: Expr, *, adj_x: bool, adj_y: bool) -> Expr | None:
    """Multiplies in float32, in pieces that are short enough for their sums to be exact."""
    first, second = (_LARGEST_MAGNITUDES.get(str(each.dtype)) for each in (x, y))
    if not (first and second) or b.result_type() != INT32:
        return None
    axes, most = (-2 if adj_x else -1, -1 if adj_y else -2), _EXACT_SUM // (first * second)
    depth = y.need_size(axes[1], "the length of its sums")
    factors, sums = [b.cast(each, FLOAT32) for each in (x, y)], []
    for start in range(0, max(1, depth), most):
        pieces = [
            each if depth <= most else b.slice(each, axis, start, min(most, depth - start))
            for each, axis in zip(factors, axes, strict=True)
        ]
        sums.append(b.cast(b.op("BatchMatMulV2", *pieces, adj_x=adj_x, adj_y=adj_y), INT32))
    return reduce(operator.add, sums)


_FLOAT8 = {"float8_e4m3fn": (3, 2.0**-9, 448.0), "float8_e5m2": (2, 2.0**-16, 57344.0)}
"""For each type: the bits of its fraction, and its least and largest positive number."""
_FRACTION_BITS = 23


def _through(dtype: str) -> Any:
    largest = _FLOAT8[dtype][2]
    narrowed = example(floats(8, 64, low=-largest, high=largest), op="Cast", DstT=dtype)
    return example(narrowed, op="Cast", DstT="float32", relative=0)


@lowers(
    op("Cast", op("Cast", capture("x")).named("narrowed")),
    because="LiteRT cannot cast to float8",
    examples=list(map(_through, _FLOAT8)),
)
def rounded_to_float8(b: Builder, x: Expr, narrowed: Expr) -> Expr | None:
    """Rounds to a multiple of the step that float8 has at that magnitude."""
    if str(narrowed.dtype) not in _FLOAT8 or not x.dtype == b.result_type() == FLOAT32:
        return None
    bits, least, largest = _FLOAT8[str(narrowed.dtype)]
    exponent = b.op("RightShift", b.op("Bitcast", b.abs(x), type=INT32), _FRACTION_BITS)
    power = b.op("Bitcast", exponent * 2**_FRACTION_BITS, type=FLOAT32)
    step = b.clip(power * 2.0**-bits, least, largest)
    rounded = b.round(x / step) * step
    overflow = np.nan if str(narrowed.dtype).endswith("fn") else np.inf
    return b.where(b.abs(rounded) > largest, rounded * overflow, rounded)
