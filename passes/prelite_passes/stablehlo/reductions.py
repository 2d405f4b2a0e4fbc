"""Reductions over whole axes."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from prelite_passes.ir import Block, DType, Node, Value
from prelite_passes.ir.types import BOOL, INT32
from prelite_passes.rewrite.rules import DeclinedError, Expr, require
from prelite_passes.stablehlo.elementwise import combined
from prelite_passes.stablehlo.program import formula_of, integers_of, name_of, region_of
from prelite_passes.stablehlo.translator import Translated, Translator, translates

_ON_NUMBERS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min"}
_ON_BOOLEANS = {
    **dict.fromkeys(("add", "maximum", "or"), "Any"),
    **dict.fromkeys(("and", "minimum", "multiply"), "All"),
}


def combiner_of(block: Block) -> str | None:
    """The op, if the region is just one op on its two arguments."""
    node = block.results[0].node
    is_swapped = node.inputs == block.arguments[::-1] and name_of(node) != "subtract"
    is_plain = len(block.arguments) == 2 and (node.inputs == block.arguments or is_swapped)
    return name_of(node) if is_plain else None


def reducer_of(node: Node, dtype: DType) -> str:
    name = combiner_of(region_of(node))
    is_same_type = node.output.type.dtype == dtype
    if not is_same_type or name not in (_ON_BOOLEANS if dtype == BOOL else _ON_NUMBERS):
        op = name_of(node)
        raise DeclinedError(f"the StableHLO op {op!r} has a computation with no translation")
    return name


def is_neutral(name: str, start: Expr) -> bool:
    """Whether the reduction's initial value changes nothing."""
    neutral: Any = {"add": 0, "or": 0, "multiply": 1, "and": 1}.get(name)
    if neutral is None and start.dtype.is_integer:
        limits = np.iinfo(str(start.dtype))
        neutral = limits.min if name == "maximum" else limits.max
    elif neutral is None:
        is_least = name == "maximum"
        neutral = not is_least if start.dtype == BOOL else -np.inf if is_least else np.inf
    return start.constant is not None and bool(start.constant == neutral)


@translates("reduce")
def reduce(t: Translator, node: Node) -> Translated | list[Translated]:
    axes = sorted(integers_of(node, "dimensions"))
    if len(node.outputs) == 2:
        return _extreme_and_index(t, node, axes)
    x, start = t.dense(node.inputs[0]), t.dense(node.inputs[-1])
    name = reducer_of(node, x.dtype)
    if any(x.shape[axis] != 1 for axis in axes):
        result = t.b.op((_ON_BOOLEANS if x.dtype == BOOL else _ON_NUMBERS)[name], x, axes)
    else:
        result = t.b.squeeze(x, *axes) if axes else x
    return result if is_neutral(name, start) else combined(t.b, name, result, start)


def _first_extreme(direction: str, *, has_nan: bool) -> list[Hashable]:
    """The region of JAX's argmax or argmin, on the numbers x and y with the indices i and j."""
    wins: Hashable = (direction, "x", "y")
    if has_nan:
        wins = "or", frozenset({wins, ("NE", "x", "x")})
    is_earlier = "and", frozenset({("EQ", "x", "y"), ("LT", "i", "j")})
    return [("select", wins, "x", "y"), ("select", ("or", frozenset({wins, is_earlier})), "i", "j")]


def _extreme_and_index(t: Translator, node: Node, axes: list[int]) -> list[Translated]:
    block, counter = region_of(node), node.inputs[1].node
    leaves: dict[Value, Hashable] = dict(zip(block.arguments, "xiyj", strict=True))
    found = [formula_of(value, leaves) for value in block.results]
    counts = "iota" in name_of(counter) and [counter.attrs["iota_dimension"]] == axes
    x, start, first_index = (t.dense(node.inputs[at]) for at in (0, 2, 3))
    for direction, name, op in ("GT", "maximum", "Max"), ("LT", "minimum", "Min"):
        if counts and found in (_first_extreme(direction, has_nan=each) for each in (False, True)):
            is_plain = is_neutral(name, start) and is_neutral("add", first_index)
            require(is_plain, "its argmax or argmin has unusual initial values")
            numbers = t.b.cast(x, INT32) if x.dtype == BOOL else x
            index = t.b.op(f"Arg{op}", numbers, axes[0], output_type=INT32)
            extreme = t.b.cast(t.b.op(op, numbers, axes), x.dtype)
            return [extreme, t.b.cast(index, first_index.dtype)]
    raise DeclinedError("the StableHLO op 'reduce' has a computation with no translation")
