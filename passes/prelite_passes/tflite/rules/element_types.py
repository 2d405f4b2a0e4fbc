"""Ops on a type for which the target has no kernel, as ops on a type for which it has one."""

import math

import numpy as np

from prelite_passes.ir.types import BOOL, FLOAT32, INT32, INT64
from prelite_passes.ops.tfl import COPYING, named
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, integers, require
from prelite_passes.rewrite.views import sizes_of
from prelite_passes.targets import refused_forms as forms
from prelite_passes.tflite.lacking import INT8, lacked, legalizes

_INT32_MAX = 2**31 - 1
_LARGEST_OF_TYPE = {"bool": 1, "int8": 2**7, "uint8": 2**8, "int16": 2**15, "int32": 2**31}
_DEEPEST_SEARCH = 8

_COMPARISONS = named("equal greater greater_equal less less_equal not_equal")
_NO_LARGER = COPYING | named("abs floor_div floor_mod neg")
"""The ops whose result is never larger in magnitude than their largest operand."""
_INDICES = named("arg_max arg_min")
_ARITHMETIC = named("add mul sub sum")

_X = fixed(3, 4)
_BEST = example(_X, 1, op="tfl.arg_max", output_type=INT64)
_WIDENED = example(integers(3, high=9, batched=False), op="tfl.cast", out_data_type=INT64)


def _largest(x: Expr, depth: int = _DEEPEST_SEARCH) -> float:
    """A bound on the magnitude of integers, from the ops that compute them."""
    node = x.value.node
    if x.constant is not None:
        return float(np.abs(x.constant.astype(float)).max(initial=0))
    operands = x.operands_of(node.op)
    if node.op in _INDICES:
        return _count(operands[0])
    of_type = _LARGEST_OF_TYPE.get(str(x.dtype), math.inf)
    if not depth or node.op not in _NO_LARGER | _ARITHMETIC | {"tfl.cast"}:
        return of_type
    if node.op == "tfl.sum":
        bounds = [_largest(operands[0], depth - 1), _count(operands[0])]
    else:
        data = (each for each in operands if node.op == "tfl.cast" or each.dtype == x.dtype)
        bounds = [_largest(each, depth - 1) for each in data]
    if node.op in _ARITHMETIC:
        return min(of_type, sum(bounds) if node.op in named("add sub") else math.prod(bounds))
    return min(of_type, max(bounds))


def _count(x: Expr) -> float:
    return math.prod(size or math.inf for size in x.shape)


def _narrowed(b: TfliteBuilder, x: Expr) -> Expr | None:
    """Return `x` as int32, if it is a constant that fits or a cast from a narrower type."""
    if x.constant is not None:
        return b.expr(x.constant) if _largest(x) <= _INT32_MAX else None
    sources = x.operands_of("tfl.cast")
    if sources and str(sources[0].dtype) in _LARGEST_OF_TYPE:
        return b.cast(sources[0], INT32)
    return None


@legalizes(
    "tfl.cast",
    because="the runtime has no int64",
    only_if=lacked(forms.has_int64),
    examples=[example(_WIDENED, out_data_type=FLOAT32)],
    quantized=False,
)
def cast_past_int64(b: TfliteBuilder, x: Expr) -> Expr | None:
    narrow = _narrowed(b, x) if x.dtype == INT64 else None
    return None if narrow is None else b.cast(narrow, b.result_type())


@legalizes(
    *sorted(_NO_LARGER | _ARITHMETIC | _COMPARISONS | _INDICES | named("mean one_hot")),
    because="the runtime has no int64",
    only_if=lacked(forms.has_int64),
    examples=[
        example(_X, 0, op="tfl.arg_max", output_type=INT64, **INT8),
        example(_WIDENED, _WIDENED, op="tfl.concatenation", axis=0),
        example(_WIDENED, example([2, 0, 7], op="tfl.cast", out_data_type=INT64), op="tfl.less"),
    ],
    counter_examples=[example(_WIDENED, _WIDENED, op="tfl.mul")],
)
def in_int32(b: TfliteBuilder, *operands: Expr) -> list[Expr] | None:
    """Compute an int64 op in int32, where the values provably fit.

    The CAST back to int64 goes away if its readers are narrowed too.
    """
    node = b.node
    narrow = [_narrowed(b, each) if each.dtype == INT64 else each for each in operands]
    if any(each is None for each in narrow):
        return None
    if b.result_type() == INT64 and node.op not in COPYING | _INDICES | {"tfl.one_hot"}:
        require(_largest(b.wrap(node.output)) <= _INT32_MAX, "its values may need 64 bits")
    results = b.same_op(*narrow, **({"output_type": INT32} if node.op in _INDICES else {}))
    return [b.cast(each, b.result_type(index)) for index, each in enumerate(results)]


@legalizes(
    "tfl.tile",
    "tfl.resize_nearest_neighbor",
    because="the runtime does not repeat Booleans",
    only_if=lacked(),
    examples=[example(fixed(2, 3, dtype="bool"), [2, 2], op="tfl.tile")],
    quantized=False,
)
def repeat_as_floats(b: TfliteBuilder, x: Expr, sizes: Expr) -> Expr | None:
    if x.dtype != BOOL or b.target.lacks(b.node.op, FLOAT32):
        return None
    return b.same_op(b.cast(x, FLOAT32), sizes)[0] > 0.5


@legalizes(
    "tfl.cumsum",
    because="the runtime accumulates only floats, which hold too few digits",
    only_if=lacked(),
    examples=[
        example(integers(2, 7, high=2**27, batched=False), -1, exclusive=both, reverse=both)
        for both in (False, True)
    ],
    quantized=False,
)
def cumulative_sum_by_doubling(
    b: TfliteBuilder, x: Expr, axis: Expr, *, exclusive: bool, reverse: bool
) -> Expr | None:
    """Compute a cumulative sum of int32 in log2(size) additions.

    Each step adds the sums from twice as far back as the step before.
    """
    if x.dtype != INT32:
        return None
    at = axis.need_constant("its axis").item() % x.rank
    size, sums = sizes_of(x)[at], x
    for shift in (2**step for step in range((size - 1).bit_length())):
        part = b.slice(sums, at, shift * reverse, size - shift)
        sums = sums + b.pad(part, at, shift * (not reverse), shift * reverse)
    return sums - x if exclusive else sums
