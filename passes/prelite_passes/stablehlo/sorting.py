"""Sorting, by `TopKV2` of integer keys. That is stable, and has a place for -0 and for NaN."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from prelite_passes.ir import Block, Node, Value
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.rules import Builder, DeclinedError, Expr, require
from prelite_passes.stablehlo.elementwise import total_order
from prelite_passes.stablehlo.linear import Linear
from prelite_passes.stablehlo.program import formula_of, name_of, region_of
from prelite_passes.stablehlo.translator import Translator, translates

_UNKNOWN_ORDER = "the StableHLO op 'sort' has a comparator with no translation"


class _Key(NamedTuple):
    value: Value
    """What the comparator computes from its first element."""
    is_ascending: bool
    is_total: bool


def _keys(block: Block) -> list[_Key]:
    """Return the sort keys of a comparator, the most significant first.

    It must be `a < b`, or `a < b or (a == b and ...)`, with either direction.
    """
    sides: list[dict[Value, Hashable]] = [
        {value: at for at, value in enumerate(block.arguments[side::2])} for side in (0, 1)
    ]

    def key(compare: Node) -> tuple[Hashable, bool]:
        require(name_of(compare) == "compare", _UNKNOWN_ORDER)
        first, second = map(formula_of, compare.inputs, sides)
        require(first == second, _UNKNOWN_ORDER)
        return first, compare.attrs["compare_type"] == "TOTALORDER"

    keys: list[_Key] = []
    node: Node | None = block.results[0].node
    while node:
        compare, node = node, None
        if name_of(compare) == "or":
            compare, tied = (value.node for value in compare.inputs)
            require(name_of(tied) == "and", _UNKNOWN_ORDER)
            equal, node = (value.node for value in tied.inputs)
            is_tie = key(equal) == key(compare) and equal.attrs["comparison_direction"] == "EQ"
            require(is_tie, _UNKNOWN_ORDER)
        is_total, direction = key(compare)[1], compare.attrs["comparison_direction"]
        if direction not in ("LT", "GT"):
            raise DeclinedError(_UNKNOWN_ORDER)
        keys.append(_Key(compare.inputs[0], direction == "LT", is_total))
    return keys


def _ranked(b: Builder, x: Expr, *, is_total: bool) -> Expr:
    """Map `x` to int32 numbers that sort in the same order."""
    if x.dtype.is_floating:
        return total_order(b, x if is_total else b.where(b.equal(x, 0), 0, x))
    if str(x.dtype) == "uint32":
        return b.xor(b.op("Bitcast", x, type=INT32), -(2**31))
    require(x.dtype.bits <= 32, f"it sorts numbers of type {x.dtype}")
    return b.cast(x, INT32)


def _largest(t: Translator, ranks: Expr, count: Linear) -> Expr:
    indices = t.b.results("TopKV2", ranks, t.number(count))[1]
    return t.with_sizes(indices, [*t.sizes(ranks)[:-1], count])


def _taken(b: Builder, x: Expr, indices: Expr) -> Expr:
    return b.gather(x, indices, x.rank - 1, batch_dims=x.rank - 1)


@translates("sort")
def sort(t: Translator, node: Node) -> list[Expr]:
    b, block = t.b, region_of(node)
    operands = [b.move_axis(x, node.attrs["dimension"], -1) for x in t.operands(node)]
    keys = _keys(block)
    ranks = _key_tensors(t, block, keys, operands)
    order = None
    for key, numbers in reversed(list(zip(keys, ranks, strict=True))):
        numbers = _ranked(b, numbers, is_total=key.is_total)
        numbers = -1 - numbers if key.is_ascending else numbers
        numbers = numbers if order is None else _taken(b, numbers, order)
        step = _largest(t, numbers, t.sizes(operands[0])[-1])
        order = step if order is None else _taken(b, order, step)
    assert order is not None
    return [b.move_axis(_taken(b, x, order), -1, node.attrs["dimension"]) for x in operands]


def _key_tensors(
    t: Translator, block: Block, keys: Sequence[_Key], operands: Sequence[Expr]
) -> list[Expr]:
    """Compute each key for all elements at once.

    The comparator's ops work on scalars, and so just as well on whole tensors.
    """
    inner, needed = t.nested(), ancestors(key.value.node for key in keys)
    inner.values.update(zip(block.arguments[::2], operands, strict=True))
    inner.run_nodes(node for node in block.nodes if node in needed)
    tensors = [inner.dense(key.value) for key in keys]
    require(all(x.rank == operands[0].rank for x in tensors), _UNKNOWN_ORDER)
    return tensors


@translates("chlo.top_k", "mhlo.topk", "dynamic_top_k")
def top_k(t: Translator, node: Node) -> list[Expr]:
    x = t.dense(node.inputs[0])
    stated = node.attrs.get("composite_attributes") or node.attrs.get("mhlo.attributes") or {}
    require(stated.get("largest", True), "its 'top_k' takes the smallest elements")
    count = Linear(stated["k"]) if len(node.inputs) == 1 else t.integers(node.inputs[1])[0]
    indices = _largest(t, _ranked(t.b, x, is_total=True), count)
    return [_taken(t.b, x, indices), indices]
