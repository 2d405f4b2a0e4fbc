"""Sparse tensors.

A sparse tensor is three operands: a matrix with the index of each value, the values, and the dense
shape.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from prelite_passes.ir.types import BOOL, INT32, INT64
from prelite_passes.lowering.segments import reduce_segments, sum_by_index
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    fixed,
    integers,
    lowers,
    require,
)

_INDICES = integers(5, 2, high=3, dtype="int64", batched=False)
_SHAPE = np.array([3, 3], np.int64)
_CLOSE: dict[str, Any] = {"absolute": 1e-6}


def _sparse(*, is_ordered: bool = True) -> list[Any]:
    """The operands of an example: five different elements of a matrix."""

    def distinct(drawn: Any) -> Any:
        offsets = np.random.default_rng(drawn.ravel()).permutation(9)[:5]
        return np.stack(np.divmod(np.sort(offsets) if is_ordered else offsets, 3), 1)

    return [integers(5, 2, high=3, dtype="int64", batched=False, adjust=distinct), fixed(5), _SHAPE]


def _strides(b: Builder, shape: Expr) -> Expr:
    return b.op("Cumprod", shape, 0, exclusive=True, reverse=True)


def _offsets(b: Builder, indices: Expr, shape: Expr) -> Expr:
    """Returns where each value would lie in the flat dense tensor."""
    return b.sum(indices * _strides(b, shape), 1)


def _indices(b: Builder, offsets: Expr, shape: Expr) -> Expr:
    return offsets[:, None] // _strides(b, shape) % shape


def _order(b: Builder, keys: Expr) -> Expr:
    """Returns the positions that sort the keys. Equal keys keep their order."""
    return b.results("TopKV2", 0 - keys, keys.size(0))[1]


def _in_order(b: Builder, indices: Expr, values: Expr, shape: Expr) -> list[Expr]:
    order = _order(b, _offsets(b, indices, shape))
    return [b.gather(indices, order), b.gather(values, order)]


def _kept(b: Builder, is_kept: Expr, indices: Expr, values: Expr) -> list[Expr]:
    positions = b.indices(is_kept)
    return [b.gather(indices, positions), b.gather(values, positions)]


@lowers(
    "SparseTensorDenseMatMul",
    because=LACKING,
    examples=[
        example(
            _INDICES,
            fixed(5),
            np.array([3, 3], np.int64),
            fixed(3, 3),
            adjoint_a=each,
            adjoint_b=each,
            absolute=1e-6,
        )
        for each in (False, True)
    ],
)
def sparse_product(
    b: Builder,
    indices: Expr,
    values: Expr,
    shape: Expr,
    dense: Expr,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> Expr:
    indices, dense = b.cast(indices, INT32), b.transpose(dense, [1, 0]) if adjoint_b else dense
    terms = b.gather(dense, indices[:, int(not adjoint_a)]) * values[:, None]
    return b.op(
        "UnsortedSegmentSum", terms, indices[:, int(adjoint_a)], b.elements(shape, 2)[adjoint_a]
    )


@lowers(
    "SparseReshape",
    because=LACKING,
    examples=[example(_INDICES, np.array([4, 3], np.int64), np.array([2, -1, 2], np.int64))],
)
def sparse_reshape(b: Builder, indices: Expr, shape: Expr, new_shape: Expr) -> list[Expr]:
    """Turns each index into a flat offset, and that into an index of the new shape."""
    rest = b.op("Prod", shape, [0]) // b.maximum(b.abs(b.op("Prod", new_shape, [0])), 1)
    sizes = b.where(new_shape < 0, rest, new_shape)
    return [_indices(b, _offsets(b, indices, shape), sizes), sizes]


@lowers(
    "SparseFillEmptyRows",
    because=LACKING,
    examples=[example(_INDICES, fixed(5), np.array([6, 3], np.int64), 0.5)],
)
def fill_empty_rows(
    b: Builder, indices: Expr, values: Expr, shape: Expr, default: Expr
) -> list[Expr]:
    width, rows = indices.need_size(1, "the rank"), b.cast(indices[:, 0], INT32)
    is_empty = b.equal(sum_by_index(b, rows, b.ones_like(rows), b.elements(shape, width)[0]), 0)
    empty = b.indices(is_empty)
    keys = b.concat([rows, empty], 0)
    order = _order(b, keys)
    added = b.pad(b.cast(empty, INT64)[:, None], 1, 0, width - 1)
    joined = (
        b.concat([indices, added], 0),
        b.concat([values, b.broadcast_to(default, [empty.size(0)])], 0),
    )
    moved_to = sum_by_index(b, order, b.range(keys.size(0)), keys.size(0))[: rows.size(0)]
    return [*(b.gather(each, order) for each in joined), is_empty, b.cast(moved_to, INT64)]


@lowers("SparseReorder", because=LACKING, examples=[example(*_sparse(is_ordered=False))])
def reorder(b: Builder, indices: Expr, values: Expr, shape: Expr) -> list[Expr]:
    return _in_order(b, indices, values, shape)


@lowers(
    "SparseAdd",
    "SparseSparseMaximum",
    "SparseSparseMinimum",
    because=LACKING,
    needs="indices in row-major order, as in TensorFlow",
    examples=[
        example(*_sparse(), *_sparse(), 0.5, op="SparseAdd", **_CLOSE),
        example(*_sparse(), *_sparse(), op="SparseSparseMinimum"),
    ],
)
def merge(b: Builder, *operands: Expr) -> list[Expr]:
    """Sorts the values of both tensors together, so that two with one index are neighbours."""
    shape = operands[2]
    joined = (b.concat([operands[n], operands[n + 3]], 0) for n in (0, 1))
    indices, values = _in_order(b, next(joined), next(joined), shape)
    offsets = b.concat([[-1], _offsets(b, indices, shape), [-2]], 0)
    is_repeated = b.equal(offsets[1:], offsets[:-1])
    is_second, has_partner = is_repeated[:-1], is_repeated[1:]
    partners = b.where(has_partner, b.concat([values, [0]], 0)[1:], 0)
    if b.node.op != "SparseAdd":
        extremes = b.op(b.node.op.removeprefix("SparseSparse"), values, partners)
        return _kept(b, ~is_second, indices, extremes)
    sums = values + partners
    is_large = b.abs(sums) >= operands[6]
    return [*_kept(b, ~is_second & (~has_partner | is_large), indices, sums), shape]


@lowers(
    "SparseTensorDenseAdd", because=LACKING, examples=[example(*_sparse(), fixed(3, 3), **_CLOSE)]
)
def add_to_dense(b: Builder, indices: Expr, values: Expr, shape: Expr, dense: Expr) -> Expr:
    return b.op("TensorScatterAdd", dense, indices, values)


@lowers(
    *(f"SparseDenseCwise{kind}" for kind in ("Mul", "Div", "Add")),
    because=LACKING,
    examples=[
        example(*_sparse(), fixed(3, 1), op="SparseDenseCwiseMul"),
        example(*_sparse(), fixed(3, low=0.5), op="SparseDenseCwiseDiv"),
    ],
)
def with_dense(b: Builder, indices: Expr, values: Expr, shape: Expr, dense: Expr) -> Expr:
    """Gathers the element of the dense operand that each value meets, after broadcasting."""
    if dense.rank:
        sizes = b.op("Shape", dense, out_type=INT64)
        own = b.minimum(indices[:, -dense.rank :], sizes - 1)
        dense = b.gather(b.reshape(dense, [-1]), _offsets(b, own, sizes))
    op = b.node.op.removeprefix("SparseDenseCwise")
    return b.op({"Add": "AddV2"}.get(op, op), values, dense)


@lowers(
    *(f"SparseReduce{kind}{form}" for kind in ("Sum", "Max") for form in ("", "Sparse")),
    because=LACKING,
    needs="constant axes",
    examples=[
        example(*_sparse(is_ordered=False), [-1], op="SparseReduceMax", keep_dims=True),
        example(*_sparse(), [0], op="SparseReduceSumSparse", **_CLOSE),
    ],
)
def reduce(
    b: Builder, indices: Expr, values: Expr, shape: Expr, axes: Expr, *, keep_dims: bool
) -> list[Expr]:
    rank, kind = shape.need_size(0, "the rank"), b.node.op.removeprefix("SparseReduce")[:3]
    reduced = axes.need_constant("the list of axes").ravel() % rank
    stays = b.expr(~np.isin(np.arange(rank), reduced))
    indices, shape = indices * b.cast(stays, INT64), b.where(stays, shape, 1)
    shown = np.array([axis for axis in range(rank) if keep_dims or axis not in reduced], np.int32)
    if not b.node.op.endswith("Sparse"):
        count = b.product(b.elements(shape, rank))
        flat = reduce_segments(b, kind, values, _offsets(b, indices, shape), count)
        return [b.reshape(flat, b.cast(b.gather(shape, shown), INT32))]
    require(shown.size, "it reduces all axes")
    indices, values = _in_order(b, indices, values, shape)
    offsets, groups = b.results("Unique", _offsets(b, indices, shape))
    return [
        b.gather(_indices(b, offsets, shape), shown, 1),
        b.op(f"UnsortedSegment{kind}", values, groups, offsets.size(0)),
        b.gather(shape, shown),
    ]


@lowers("SparseSoftmax", because=LACKING, examples=[example(*_sparse(is_ordered=False))])
def softmax(b: Builder, indices: Expr, values: Expr, shape: Expr) -> Expr:
    """Computes the softmax over the stored values of each row.

    The results are in row-major order, as in TensorFlow for any order of the indices.
    """
    indices, values = _in_order(b, indices, values, shape)
    rows, groups = b.results("Unique", _offsets(b, indices[:, :-1], shape[:-1]))

    def of_own_row(kind: str, x: Expr) -> Expr:
        return b.gather(b.op(f"UnsortedSegment{kind}", x, groups, rows.size(0)), groups)

    powers = b.exp(values - of_own_row("Max", values))
    return powers / of_own_row("Sum", powers)


@lowers(
    "SparseSlice",
    because=LACKING,
    examples=[example(*_sparse(), np.array([1, 0], np.int64), np.array([4, 2], np.int64))],
)
def sparse_slice(
    b: Builder, indices: Expr, values: Expr, shape: Expr, start: Expr, size: Expr
) -> list[Expr]:
    return _slice(b, indices, values, shape, start, size)


def _slice(
    b: Builder, indices: Expr, values: Expr, shape: Expr, start: Expr, size: Expr
) -> list[Expr]:
    indices, shape = indices - start, b.maximum(b.minimum(shape - start, size), 0)
    outside = b.sum(b.cast((indices < 0) | (indices >= shape), INT32), 1)
    return [*_kept(b, b.equal(outside, 0), indices, values), shape]


def _unit(b: Builder, shape: Expr, axis: int) -> Expr:
    """Returns the index that is 1 along this axis, and 0 along the others."""
    return b.expr(np.eye(shape.need_size(0, "the rank"), dtype=np.int64)[axis], INT64)


@lowers(
    "SparseSplit",
    because=LACKING,
    needs="a constant axis",
    examples=[example(np.int64(1), *_sparse(), num_split=2)],
)
def split(
    b: Builder, axis: Expr, indices: Expr, values: Expr, shape: Expr, *, num_split: int
) -> list[Expr]:
    """Splits a sparse tensor along one axis.

    The first parts are one longer than the others, if the length does not divide evenly.
    """
    along = _unit(b, shape, at := int(axis.need_constant("the axis")))
    least, longer = shape[at] // num_split, shape[at] % num_split
    starts = [(least * n + b.minimum(longer, n)) * along for n in range(num_split + 1)]
    parts = [
        _slice(b, indices, values, shape, start, shape * (1 - along) + stop - start)
        for start, stop in pairwise(starts)
    ]
    return [each for results in zip(*parts, strict=True) for each in results]


@lowers(
    "DenseCountSparseOutput",
    because=LACKING,
    needs="a `maxlength`, as Keras's `CategoryEncoding` gives",
    examples=[
        example(
            integers(2, 4, high=5, batched=False),
            np.zeros(0, "int64"),
            binary_output=False,
            maxlength=4,
        )
    ],
)
def count_values(
    b: Builder, x: Expr, weights: Expr, *, binary_output: bool, maxlength: int
) -> list[Expr]:
    require(maxlength > 0, "it has no `maxlength`")
    require(weights.has_shape_of(x) or 0 in weights.shape, "its weights may be empty")
    x, shape = b.cast(x, INT64), b.cast([*x.sizes[:-1], maxlength], INT64)
    starts = b.cast(b.range(x.size(0))[:, None], INT64) * maxlength if x.rank > 1 else 0
    if binary_output or 0 in weights.shape:
        weights = b.cast(x < maxlength, weights.dtype)
    flat = (b.reshape(each, [-1]) for each in (x < maxlength, x + starts, weights))
    offsets, weights = _kept(b, *flat)
    order = _order(b, offsets)
    offsets, groups = b.results("Unique", b.gather(offsets, order))
    counts = sum_by_index(b, groups, b.gather(weights, order), offsets.size(0))
    return [_indices(b, offsets, shape), b.minimum(counts, 1) if binary_output else counts, shape]


@lowers(
    "SparseConcat",
    because=LACKING,
    examples=[example(*map(list, zip(_sparse(), _sparse(), strict=True)), concat_dim=-1)],
)
def concatenate(b: Builder, *operands: Expr, concat_dim: int) -> list[Expr]:
    count = len(operands) // 3
    indices, values, shapes = (operands[n * count : (n + 1) * count] for n in range(3))
    along = _unit(b, shapes[0], concat_dim)
    moved, shape = [indices[0]], shapes[0]
    for each, own in zip(indices[1:], shapes[1:], strict=True):
        moved.append(each + shape * along)
        shape = shape + own * along
    return [*_in_order(b, b.concat(moved, 0), b.concat(values, 0), shape), shape]


@lowers(
    "SparseToDense",
    because="TFLite does not support it for Booleans",
    examples=[example(_sparse()[0], _SHAPE, True, False)],
)
def to_dense_flags(
    b: Builder, indices: Expr, shape: Expr, values: Expr, default: Expr
) -> Expr | None:
    if values.dtype != BOOL:
        return None
    return b.not_equal(
        b.same_op(indices, shape, b.cast(values, INT32), b.cast(default, INT32))[0], 0
    )
