"""What TensorList ops do to a list's length and to the shape of its items."""

from collections.abc import Callable
from dataclasses import replace

from prelite_passes.ir import Node
from prelite_passes.ops.facts import (
    Dims,
    Fact,
    Items,
    Joiner,
    Symbol,
    as_dim,
    as_dims,
    refined,
    shape_of,
)


def declared_dims(element_shape: Fact) -> Dims:
    """Read an `element_shape` operand, in which the scalar -1 means an unknown rank."""
    return as_dims(element_shape.listed()) if element_shape.dims else None


def _items(handle: Fact) -> Items:
    return handle.items or Items(Symbol(), None, written=True)


def _list(items: Items) -> list[Fact]:
    return [Fact((), items=items)]


def _item_dims(handle: Fact, element_shape: Fact) -> Dims:
    return refined(_items(handle).dims, shape_of(declared_dims(element_shape)))


def _stacked(count: Fact | Items, dims: Dims) -> list[Fact]:
    leading = (count.length,) if isinstance(count, Items) else count.dims
    return [Fact(None if dims is None or leading is None else (*leading, *dims))]


def _from_tensor(node: Node, x: Fact, element_shape: Fact) -> list[Fact]:
    if not x.dims:
        return _list(Items(Symbol(), declared_dims(element_shape), written=True))
    return _list(Items(x.dims[0], x.dims[1:], written=True))


def _with_item(items: Items, item: Fact) -> Items:
    dims = Joiner().join_dims(items.dims, item.dims) if items.written else item.dims
    return Items(items.length, dims, written=True)


def _set_item(node: Node, handle: Fact, index: Fact, item: Fact) -> list[Fact]:
    items = _with_item(_items(handle), item)
    grows = node.attrs.get("resize_if_index_out_of_bounds")
    return _list(replace(items, length=Symbol()) if grows else items)


def _push_back(node: Node, handle: Fact, item: Fact) -> list[Fact]:
    return _list(replace(_with_item(_items(handle), item), length=Symbol()))


def _scatter(node: Node, handle: Fact, rows: Fact, indices: Fact) -> list[Fact]:
    items = _with_item(_items(handle), Fact(rows.dims and rows.dims[1:]))
    return _list(replace(items, length=Symbol()))


def _concat(node: Node, handle: Fact, *_: Fact) -> list[Fact]:
    dims = _items(handle).dims
    return [Fact((Symbol(), *dims[1:]) if dims else None), Fact((Symbol(),))]


RULES: dict[str, Callable[..., list[Fact]]] = {
    "EmptyTensorList": lambda node, shape, _: _list(Items(0, declared_dims(shape), False)),
    "TensorListReserve": lambda node, shape, count: _list(
        Items(as_dim(count.scalar()), declared_dims(shape), written=False)
    ),
    "TensorListFromTensor": _from_tensor,
    "TensorListScatterV2": lambda node, rows, *_: _list(
        Items(Symbol(), rows.dims and rows.dims[1:], True)
    ),
    "TensorListScatterIntoExistingList": _scatter,
    **dict.fromkeys(("TensorListConcat", "TensorListConcatV2"), _concat),
    "TensorListSetItem": _set_item,
    "TensorListPushBack": _push_back,
    "TensorListGetItem": lambda node, handle, index, shape: [Fact(_item_dims(handle, shape))],
    "TensorListGather": lambda node, handle, at, shape: _stacked(at, _item_dims(handle, shape)),
    "TensorListStack": lambda node, handle, shape: _stacked(
        _items(handle), _item_dims(handle, shape)
    ),
    "TensorListLength": lambda node, handle: [Fact(())],
}
