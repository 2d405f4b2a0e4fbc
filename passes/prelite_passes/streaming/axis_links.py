"""This module says which axes of an op's operands run through the op unchanged.

An operand's axis is *linked* to an axis of the results if each entry along the one affects only the
same entry along the other. A time axis that is linked needs no state.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prelite_passes.ir import Node
from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.ops.families import (
    BROADCASTING,
    MORE_BROADCASTING,
    MORE_UNARY,
    REDUCTIONS,
    UNARY,
)
from prelite_passes.ops.formula_rules import einsum_labels
from prelite_passes.ops.formulas import product
from prelite_passes.streaming.sizes import Sizes

Links = dict[int, list[int | None]]
"""For each operand that holds data, this gives the result's axis for each of its axes, or None."""
Labels = list[str | int]

REDUCING = REDUCTIONS | {"ArgMax", "ArgMin"}
PRODUCTS = frozenset({"Einsum", "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"})
BROADCASTS = BROADCASTING | MORE_BROADCASTING | {"BiasAdd"}
_ELEMENTWISE = UNARY | MORE_UNARY | {*IDENTITIES, "EnsureShape"}
POINTWISE = _ELEMENTWISE | BROADCASTS
"""These ops compute each element from the operands' elements at the same place."""
_ALONG_LAST_AXIS = ("Softmax", "LogSoftmax", "FFT", "IFFT", "RFFT", "IRFFT", "LRN", "TopKV2")


def axis_links(node: Node, sizes: Sizes) -> Links:
    """Return the op's links. An op of which nothing is known has none."""
    rule = _RULES.get(node.op)
    return rule(node, sizes) if rule else {}


def product_labels(node: Node, sizes: Sizes) -> tuple[list[Labels], Labels]:
    """Return the einsum labels of a product's operands, and of its result."""
    if node.op == "Einsum":
        left, right = node.attrs["equation"].replace(" ", "").split("->")
    else:
        first = "ji" if node.attrs.get("transpose_a") or node.attrs.get("adj_x") else "ij"
        second = "kj" if node.attrs.get("transpose_b") or node.attrs.get("adj_y") else "jk"
        left, right = f"...{first},...{second}", "...ik"
    terms = zip(left.split(","), node.inputs, strict=True)
    operands = [einsum_labels(term, sizes.rank(value)) for term, value in terms]
    return operands, einsum_labels(right, sizes.rank(node.output))


def full_slice_key(node: Node, sizes: Sizes) -> list[Any]:
    """Return a slice as a numpy index with an entry for each axis. A bound may be a formula."""
    bounds = [sizes.listed(value) for value in node.inputs[1:]]
    if node.op == "Slice":
        return [slice(at, None if n == -1 else at + n, 1) for at, n in zip(*bounds, strict=True)]
    key = list(slice_key(node, *bounds))
    at = key.index(...) if ... in key else len(key)
    taken = sum(each not in (None, ...) for each in key)
    key[at : at + 1] = [slice(None, None, 1)] * (sizes.rank(node.inputs[0]) - taken)
    return key


def _all_but(rank: int, mixed: Iterable[int] = ()) -> list[int | None]:
    unlinked = set(mixed)
    return [None if axis in unlinked else axis for axis in range(rank)]


def _dropping(rank: int, dropped: Sequence[int]) -> list[int | None]:
    return [None if at in dropped else at - sum(d < at for d in dropped) for at in range(rank)]


def _inserting(rank: int, new_axis: int) -> list[int | None]:
    return [at + (new_axis % (rank + 1) <= at) for at in range(rank)]


def _of_first(
    rule: Callable[[Node, Sizes, int], list[int | None]],
) -> Callable[[Node, Sizes], Links]:
    """Make a rule for an op whose only data is its first operand, from one that takes its rank."""
    return lambda node, sizes: {0: rule(node, sizes, sizes.rank(node.inputs[0]))}


def _broadcast(node: Node, sizes: Sizes) -> Links:
    ranks = [sizes.rank(value) for value in node.inputs]
    return {at: [*range(max(ranks) - rank, max(ranks))] for at, rank in enumerate(ranks)}


def _broadcast_to(node: Node, sizes: Sizes, rank: int) -> list[int | None]:
    result = sizes.rank(node.output)
    return [*range(result - rank, result)]


def _product(node: Node, sizes: Sizes) -> Links:
    operands, result = product_labels(node, sizes)
    return {
        at: [result.index(x) if x in result and labels.count(x) == 1 else None for x in labels]
        for at, labels in enumerate(operands)
    }


def _concat(node: Node, sizes: Sizes) -> Links:
    rank = sizes.rank(node.output)
    links = _all_but(rank, sizes.axes(node.inputs[-1], rank))
    return dict.fromkeys(range(len(node.inputs) - 1), links)


def _pack(node: Node, sizes: Sizes) -> Links:
    links = _inserting(sizes.rank(node.output) - 1, node.attrs.get("axis", 0))
    return dict.fromkeys(range(len(node.inputs)), links)


def _split(node: Node, sizes: Sizes) -> Links:
    rank = sizes.rank(node.inputs[1])
    return {1: _all_but(rank, sizes.axes(node.inputs[0], rank))}


def _gather(node: Node, sizes: Sizes) -> Links:
    if node.attrs.get("batch_dims"):
        return {}
    added = sizes.rank(node.inputs[1])
    if node.op == "ResourceGather" or sizes.facts[node.inputs[0]].dims is None:
        is_on_rows = node.op == "ResourceGather" or sizes.listed(node.inputs[2]) == [0]
        return {1: _all_but(added)} if is_on_rows else {}
    rank = sizes.rank(node.inputs[0])
    (taken,) = sizes.axes(node.inputs[2], rank)
    table = [None if at == taken else at + (added - 1) * (taken < at) for at in range(rank)]
    return {0: table, 1: [*range(taken, taken + added)]}


def _batch_normalization(node: Node, sizes: Sizes, rank: int) -> list[int | None]:
    is_inference = not node.attrs.get("is_training", True)
    is_plain = is_inference and node.attrs.get("data_format", "NHWC") == "NHWC"
    return _all_but(rank, [rank - 1] if is_plain else range(rank))


def _reduction(node: Node, sizes: Sizes, rank: int) -> list[int | None]:
    reduced = sizes.axes(node.inputs[1], rank)
    return _all_but(rank, reduced) if node.attrs.get("keep_dims") else _dropping(rank, reduced)


def _squeeze(node: Node, sizes: Sizes, rank: int) -> list[int | None]:
    dropped = node.attrs.get("squeeze_dims") or range(rank)
    return _dropping(rank, [axis % rank for axis in dropped])


def _transpose(node: Node, sizes: Sizes, rank: int) -> list[int | None]:
    return [*map(sizes.axes(node.inputs[1], rank).index, range(rank))]


def _tile(node: Node, sizes: Sizes, rank: int) -> list[int | None]:
    """Tiling an axis of one entry is a broadcast."""
    axes = zip(sizes.facts[node.inputs[0]].dims or (), sizes.listed(node.inputs[1]), strict=True)
    return [at if 1 in pair else None for at, pair in enumerate(axes)]


def _reshape(node: Node, sizes: Sizes, rank: int) -> list[int | None]:
    before, after = sizes.shape(node.inputs[0]), sizes.shape(node.output)
    places = {(product(after[:at]), size): at for at, size in enumerate(after)}
    return [places.get((product(before[:at]), size)) for at, size in enumerate(before)]


def _slice(node: Node, sizes: Sizes, rank: int) -> list[int | None]:
    """An axis is linked if its first entries are taken, since those keep their places."""
    links: list[int | None] = []
    at = 0
    for item in full_slice_key(node, sizes):
        if item is not None:
            is_prefix = isinstance(item, slice) and not item.start and item.step == 1
            links.append(at if is_prefix else None)
        at += item is None or isinstance(item, slice)
    return links


_FIRST_OPERAND_RULES: dict[str, Callable[[Node, Sizes, int], list[int | None]]] = {
    **dict.fromkeys(_ELEMENTWISE, lambda node, sizes, rank: _all_but(rank)),
    **dict.fromkeys(_ALONG_LAST_AXIS, lambda node, sizes, rank: _all_but(rank, [rank - 1])),
    **dict.fromkeys(
        ("SplitV", "ReverseV2", "Cumsum", "Cumprod", "Roll"),
        lambda node, sizes, rank: _all_but(rank, sizes.axes(node.inputs[-1], rank)),
    ),
    **dict.fromkeys(
        ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_normalization
    ),
    **dict.fromkeys(REDUCING, _reduction),
    **dict.fromkeys(("Slice", "StridedSlice"), _slice),
    "Bitcast": lambda node, sizes, rank: _all_but(rank, [sizes.rank(node.output)]),
    "BroadcastTo": _broadcast_to,
    "ExpandDims": lambda node, sizes, rank: _inserting(rank, *sizes.axes(node.inputs[1], rank + 1)),
    "OneHot": lambda node, sizes, rank: _inserting(rank, node.attrs.get("axis", -1)),
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": lambda node, sizes, rank: _dropping(rank, [node.attrs.get("axis", 0) % rank]),
}
_RULES: dict[str, Callable[[Node, Sizes], Links]] = {
    **{op: _of_first(rule) for op, rule in _FIRST_OPERAND_RULES.items()},
    **dict.fromkeys(BROADCASTS, _broadcast),
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    "ConcatV2": _concat,
    "Pack": _pack,
    "Split": _split,
}
