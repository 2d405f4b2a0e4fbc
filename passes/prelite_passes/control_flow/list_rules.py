"""The TensorList ops, for a list whose values have been given the type of a dense tensor.

A list is reserved before the shape of its items is known. So a dimension that is open starts at 1,
and each write widens the tensor to the item's size, which changes it only the first time.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from prelite_passes.ir.types import INT32, INT64, VARIANT
from prelite_passes.rewrite.rule import Rule
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    Size,
    lowers,
)

AS_ROWS = "_prelite_as_rows"
"""Marks the ops of a list whose tensor holds its items end to end, not stacked."""


def _on_dense(*ops: str) -> Callable[[Callable[..., Any]], Rule]:
    """Declare a rule for these ops that applies only once their list has a dense type."""

    def decorate(function: Callable[..., Any]) -> Rule:
        @wraps(function)
        def checked(b: Builder, *operands: Expr, **attrs: Any) -> Any:
            stays = any(v.type.dtype == VARIANT for v in (*b.node.inputs, *b.node.outputs))
            return None if stays else function(b, *operands, **attrs)

        return lowers(*ops, because="TFLite has no lists", examples=())(checked)

    return decorate


def _empty(b: Builder, length: Size) -> Expr:
    known, *item = b.wrap(b.node.output).shape
    sizes = [length if known is None else known, *(1 if size is None else size for size in item)]
    return b.zeros(sizes, b.result_type())


def _widened(b: Builder, dense: Expr, item: Expr) -> Expr:
    """Widen the list's tensor to the item's sizes.

    It uses a tile, since LiteRT broadcasts one element at a time.
    """
    is_fixed = [size and size == own for size, own in zip(item.shape, dense.shape[1:], strict=True)]
    if all(is_fixed):
        return dense
    times = [
        1 if fixed else item.size(axis) // b.maximum(dense.size(axis + 1), 1)
        for axis, fixed in enumerate(is_fixed)
    ]
    return b.tile(dense, [1, *times])


def _appended(b: Builder, dense: Expr, rows: Expr) -> Expr:
    if None in dense.shape[1:]:
        dense = b.op("BroadcastTo", dense, [dense.size(0), *rows.sizes[1:]])
    return b.concat([dense, rows], 0)


def _scattered(b: Builder, dense: Expr, rows: Expr, indices: Expr) -> Expr:
    short = b.maximum(b.max(b.concat([indices, [-1]], 0), 0) + 1 - dense.size(0), 0)
    dense = _appended(b, dense, b.zeros([short, *rows.sizes[1:]], rows.dtype))
    return b.op("TensorScatterUpdate", dense, indices[:, None], rows)


@_on_dense("TensorListScatterIntoExistingList")
def scatter(b: Builder, dense: Expr, rows: Expr, indices: Expr) -> Expr:
    return _scattered(b, dense, rows, indices)


@_on_dense("TensorListScatterV2")
def scatter_anew(b: Builder, rows: Expr, indices: Expr, element_shape: Expr, length: Expr) -> Expr:
    return _scattered(
        b, b.zeros([b.maximum(length, 0), *rows.sizes[1:]], rows.dtype), rows, indices
    )


@_on_dense("TensorListConcat", "TensorListConcatV2")
def concatenate(b: Builder, dense: Expr, *_: Expr) -> list[Expr]:
    if AS_ROWS in b.node.attrs:
        return [dense, b.zeros([0], INT64)]  # Nothing reads the lengths.
    count, length, *rest = dense.sizes
    lengths = b.cast(b.full([count], length, INT32), INT64)
    return [b.reshape(dense, [b.product([count, length]), *rest]), lengths]


@_on_dense("TensorListFromTensor", "TensorListStack")
def same_tensor(b: Builder, dense: Expr, element_shape: Expr) -> Expr:
    return dense


@_on_dense("TensorListReserve")
def reserve(b: Builder, element_shape: Expr, length: Expr) -> Expr:
    return _empty(b, 0 if AS_ROWS in b.node.attrs else length)


@_on_dense("EmptyTensorList")
def empty(b: Builder, element_shape: Expr, most: Expr) -> Expr:
    return _empty(b, 0)


@_on_dense("TensorListLength")
def length(b: Builder, dense: Expr) -> Expr:
    return b.expr(dense.size(0))


@_on_dense("TensorListGetItem", "TensorListGather")
def read(b: Builder, dense: Expr, index: Expr, element_shape: Expr) -> Expr:
    return b.gather(dense, index)


@_on_dense("TensorListPushBack")
def push_back(b: Builder, dense: Expr, item: Expr) -> Expr:
    return _appended(b, dense, item if AS_ROWS in b.node.attrs else b.expand(item, 0))


@_on_dense("TensorListSetItem")
def set_item(
    b: Builder, dense: Expr, index: Expr, item: Expr, *, resize_if_index_out_of_bounds: bool
) -> Expr:
    if AS_ROWS in b.node.attrs:
        return _appended(b, dense, item)
    rest = dense.rank - 1
    if resize_if_index_out_of_bounds:
        short = b.maximum(index + 1 - dense.size(0), 0)
        dense = b.op("Pad", dense, [[0, short], *[[0, 0]] * rest])
    dense = _widened(b, dense, item)
    return b.op("XlaDynamicUpdateSlice", dense, b.expand(item, 0), [index, *[0] * rest])
