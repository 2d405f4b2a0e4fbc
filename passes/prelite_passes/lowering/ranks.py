"""Tensors of more than five dimensions."""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from typing import Any

from prelite_passes.ops.families import BROADCASTING, REDUCTIONS, UNARY
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    Size,
    example,
    fixed,
    lowers,
    usual,
)
from prelite_passes.targets import MAX_RANK

_HIGH_RANK = usual(2, 3, 1, 2, 2, 3, 2, least=1)
_RANK_TOO_HIGH = "few of LiteRT's kernels take more than five dimensions"
_CLOSE: dict[str, Any] = {"absolute": 1e-6}


def _has_high_rank(*xs: Expr) -> bool:
    return any(len(x.known_shape or ()) > MAX_RANK for x in xs)


def _axis_groups(sizes: Sequence[Size], kinds: Sequence[Any]) -> list[tuple[Any, list[Size]]]:
    """Groups neighbouring axes of the same kind. Each group can be merged into one axis."""
    pairs = groupby(zip(kinds, sizes, strict=True), lambda pair: pair[0])
    return [(kind, [size for _, size in group]) for kind, group in pairs]


@lowers(
    *sorted(UNARY - {"Cast", "ZerosLike", "OnesLike"}),
    "Softmax",
    "LogSoftmax",
    because=_RANK_TOO_HIGH,
    examples=[example(_HIGH_RANK, op=op, **_CLOSE) for op in ("Exp", "Softmax")],
)
def as_rows(b: Builder, x: Expr) -> Expr | None:
    if not _has_high_rank(x):
        return None
    *outer, last = x.sizes
    return b.reshape(b.same_op(b.reshape(x, [b.product(outer), last]))[0], x.sizes)


@lowers(
    *sorted(BROADCASTING - {"AddN", "ClipByValue"}),
    "BiasAdd",
    because=_RANK_TOO_HIGH,
    examples=[
        example(_HIGH_RANK, fixed(3, 4, 2, 2, 1, 1), op="Mul"),
        example(usual(2, 1, 2, 1, 2, 2, least=1), fixed(3, 1, 3, 1, 1), op="Less"),
        example(_HIGH_RANK, fixed(2), op="BiasAdd"),
        example(_HIGH_RANK, _HIGH_RANK, op="Sub"),
    ],
)
def with_merged_axes(b: Builder, *xs: Expr) -> Expr | None:
    """Merges neighbouring axes that broadcast alike, or else broadcasts fully and flattens."""
    if not _has_high_rank(*xs) or b.node.attrs.get("data_format") == "NCHW":
        return None
    rank = max(x.rank for x in xs)
    shapes = [[*[1] * (rank - x.rank), *x.sizes] for x in xs]
    is_not_one = [[not isinstance(size, int) or size != 1 for size in shape] for shape in shapes]
    sizes = [
        reduce(lambda a, c: _broadcast_size(b, a, c), column)
        for column in zip(*shapes, strict=True)
    ]
    sizes_agree = all(_sizes_agree(xs, axis - rank) for axis in range(rank))
    kinds = list(zip(*is_not_one, strict=True))
    if not sizes_agree or len(_axis_groups(sizes, kinds)) >= MAX_RANK:
        # Each operand gets another rank. If the reshapes were equal, the converter would move the
        # op before them.
        expanded = (b.broadcast_to(x, sizes) if x.rank else x for x in xs)
        flat = [b.reshape(x, [*[1] * position, -1]) for position, x in enumerate(expanded)]
    else:
        merged = [[b.product(group) for _, group in _axis_groups(shape, kinds)] for shape in shapes]
        flat = [b.reshape(x, shape) for x, shape in zip(xs, merged, strict=True)]
    return b.reshape(flat[0] + flat[1] if b.node.op == "BiasAdd" else b.same_op(*flat)[0], sizes)


def _broadcast_size(b: Builder, first: Size, second: Size) -> Size:
    """Returns the size that two sizes broadcast to."""
    if isinstance(first, int):
        return second if first == 1 else first
    return (
        _broadcast_size(b, second, first)
        if isinstance(second, int)
        else b.where(b.equal(first, 1), second, first)
    )


def _sizes_agree(xs: Sequence[Expr], axis: int) -> bool:
    """Whether the operands surely agree in this axis, apart from those where it is known to be 1.

    Two different open sizes do not, since either may turn out to be 1 and broadcast.
    """
    return len({dims[axis] for x in xs if len(dims := x.fact.dims or ()) >= -axis} - {1}) <= 1


@lowers(
    *sorted(REDUCTIONS),
    because=_RANK_TOO_HIGH,
    examples=[
        example(_HIGH_RANK, [1, 3, -1], op="Sum", keep_dims=True, **_CLOSE),
        example(_HIGH_RANK, [4, 5], op="Max"),
    ],
)
def reduce_in_turn(b: Builder, x: Expr, axes: Expr, *, keep_dims: bool) -> Expr | None:
    """Reduces one group of neighbouring axes at a time, as the middle axis of three."""
    if not _has_high_rank(x):
        return None
    reduced = {int(axis) % x.rank for axis in axes.need_constant("its axes").flat}
    sizes, groups = x.sizes, _axis_groups(x.sizes, [axis in reduced for axis in range(x.rank)])
    lengths = [b.product(group) for _, group in groups]
    for position in (n for n, (is_reduced, _) in enumerate(groups) if is_reduced):
        around = (
            b.product(lengths[:position]),
            lengths[position],
            b.product(lengths[position + 1 :]),
        )
        x, lengths[position] = b.op(b.node.op, b.reshape(x, list(around)), [1]), 1
    kept = [
        1 if axis in reduced else size
        for axis, size in enumerate(sizes)
        if keep_dims or axis not in reduced
    ]
    return b.reshape(x, kept)


@lowers(
    "Pad",
    "PadV2",
    "MirrorPad",
    because=_RANK_TOO_HIGH,
    examples=[
        example(
            usual(2, 2, 1, 2, 3, 2, least=1),
            [[0, 0], [1, 0], [0, 2], [0, 0], [1, 1], [0, 1]],
            op="Pad",
        )
    ],
)
def pad_in_turn(b: Builder, x: Expr, paddings: Expr, *value: Expr) -> Expr | None:
    """Pads one axis at a time, as the middle axis of three."""
    if not _has_high_rank(x):
        return None
    sizes, amounts = x.sizes, b.elements(b.reshape(paddings, [2 * x.rank]), 2 * x.rank)
    for axis, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        if any(not isinstance(each, int) or each for each in pair):
            around = b.reshape(
                x, [b.product(sizes[:axis]), sizes[axis], b.product(sizes[axis + 1 :])]
            )
            (x,) = b.same_op(around, b.expr([[0, 0], list(pair), [0, 0]]), *value)
            sizes[axis] = sizes[axis] + pair[0] + pair[1]
    return b.reshape(x, sizes)


@lowers(
    "BatchMatMul",
    "BatchMatMulV2",
    "BatchMatMulV3",
    because=_RANK_TOO_HIGH,
    examples=[
        example(
            usual(2, 1, 2, 2, 3, 4, least=1),
            usual(2, 3, 1, 2, 5, 4, least=1),
            op="BatchMatMulV2",
            adj_y=True,
            absolute=1e-5,
        )
    ],
)
def one_batch_axis(b: Builder, x: Expr, y: Expr) -> Expr | None:
    if not _has_high_rank(x, y):
        return None
    rank = max(x.rank, y.rank)
    shapes = ([*[1] * (rank - each.rank), *each.sizes[:-2]] for each in (x, y))
    batch = [_broadcast_size(b, *pair) for pair in zip(*shapes, strict=True)]
    flat = [
        each
        if each.rank == 2
        else b.reshape(
            b.broadcast_to(each, batch + each.sizes[-2:]), [b.product(batch), *each.sizes[-2:]]
        )
        for each in (x, y)
    ]
    (product,) = b.same_op(*flat)
    return b.reshape(product, batch + product.sizes[-2:])
