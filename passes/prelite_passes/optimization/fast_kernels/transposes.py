"""Running the ops between transposes in the other layout, so that the transposes cancel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.tfl import named
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import Edit, Editor, edit_functions, elements
from prelite_passes.optimization.fast_kernels.regions import (
    REDUCTIONS,
    axes_of,
    drops_axes,
    regions,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import ELEMENTWISE
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import Expr, TfliteBuilder
from prelite_passes.rewrite.views import stored_like, stored_operand, with_rank
from prelite_passes.targets import Target

Order = tuple[int, ...]

_TRANSPOSE, _CONCATENATION = "tfl.transpose", "tfl.concatenation"
_UPDATE = "tfl.dynamic_update_slice"
_SPLITS = {"tfl.split": 0, "tfl.split_v": 2}
"""Maps each split op to the position of the operand that gives the axis."""
_LISTS_OF_AXES = {
    **dict.fromkeys(named("mirror_pad pad padv2"), 1),
    "tfl.slice": 2,
    "tfl.strided_slice": 3,
}
"""Maps each op to the number of operands after the data that have one entry for each axis."""
_CHANGE_THE_RANK = "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"
_ROUNDS = 4
"""The limit on sweeps. Of two regions with a transpose between them, only one changes in each."""


@rewrites_graph(
    because="each TRANSPOSE copies its tensor, and elementwise ops, padding, slices, "
    "updates, concatenation and reductions work in any layout"
)
def cancelled_transposes(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    total = 0
    for _round in range(_ROUNDS):
        total += (count := edit_functions(module, context, target, budget, _is_transpose, _sweep))
        if not count:
            break
    return total


def _is_transpose(node: Node) -> bool:
    return node.op == _TRANSPOSE


def _sweep(editor: Editor) -> None:
    links = {node: data for node in editor.nodes if (data := data_operands(node))}
    changed: set[Node] = set()
    for members in regions(editor, links):
        region = Region(editor, {node: links[node] for node in members})
        orders = [order for order in region.orders() if region.allows(order)]
        best = max(orders, key=region.gain, default=())
        if best and region.gain(best) > 0 and changed.isdisjoint(region.transposes):
            editor.attempt(partial(region.replace, best))
            changed.update(region.transposes)


def order_of(node: Node) -> Order:
    """Return the permutation of a TRANSPOSE with a constant order, or else an empty tuple."""
    order = tensors.stored_array(node.inputs[1]) if node.op == _TRANSPOSE else None
    return () if order is None else tuple(int(axis) % len(order) for axis in order)


def inverse(order: Order) -> Order:
    return tuple(np.argsort(order).tolist())


def _rank(value: Value) -> int:
    return -1 if value.type.shape is None else len(value.type.shape)


def _stored(value: Value) -> Value | None:
    """The constant that the value is, or that it dequantizes."""
    stored = value.node.inputs[0] if value.node.op == opcodes.DEQUANTIZE else value
    return stored if tensors.stored_array(stored) is not None else None


def data_operands(node: Node) -> list[Value]:
    """Return the computed operands that a change of layout would transpose.

    The list is empty if the op cannot work in another layout.
    """
    if node.op in ELEMENTWISE or node.op == _CONCATENATION:
        data = [each for each in node.inputs if _rank(each) and not _stored(each)]
        settings: list[Value] = []
    elif node.op == _UPDATE:
        data, settings = node.inputs[:2], []
    elif node.op in _SPLITS:
        data, settings = [node.inputs[node.op == "tfl.split"]], [node.inputs[_SPLITS[node.op]]]
    elif node.op in _LISTS_OF_AXES or node.op in REDUCTIONS:
        data, settings = node.inputs[:1], node.inputs[1 : 1 + _LISTS_OF_AXES.get(node.op, 1)]
    else:
        return []
    rank = _rank(data[0]) if data else 0
    if rank < 2 or any(_rank(each) != rank for each in data):
        return []
    if any(tensors.stored_array(each) is None for each in settings):
        return []
    scales = ((_stored(v) or v).type.quantization for v in (*node.inputs, *node.outputs))
    if any(map(node.attrs.get, _CHANGE_THE_RANK)) or any(s and not s.is_per_tensor for s in scales):
        return []
    if not all(tensors.is_float(v) or v.type.quantization for v in (*data, *node.outputs)):
        return []
    if node.op in _LISTS_OF_AXES and any(tensors.default_shape(v)[0] != rank for v in settings):
        return []
    return data if drops_axes(node) or all(_rank(v) == rank for v in node.outputs) else []


class Region:
    """Connected ops that can change their layout together.

    Given an `order`, each of their tensors is replaced by its transpose with that order.
    """

    def __init__(self, editor: Editor, links: dict[Node, list[Value]]) -> None:
        self._editor, self._links = editor, links
        self._made = [value for node in links if not drops_axes(node) for value in node.outputs]
        read = dict.fromkeys(value for data in links.values() for value in data)
        self._given = [value for value in read if value.node not in links]
        readers = (node for value in (*self._given, *self._made) for node in self._outside(value))
        beside = (*(value.node for value in self._given), *readers)
        self.transposes = [node for node in beside if order_of(node)]

    def orders(self) -> list[Order]:
        undoing = (inverse(order_of(value.node)) for value in self._given)
        following = (order_of(node) for value in self._made for node in self._outside(value))
        return list(filter(None, dict.fromkeys((*undoing, *following))))

    def allows(self, order: Order) -> bool:
        """Whether the region can work in this order.

        A reduction that drops axes must leave the others in their order.
        """
        dropped = (axes_of(node) or set() for node in self._links if drops_axes(node))
        left = ([axis for axis in order if axis not in axes] for axes in dropped)
        return all(axes == sorted(axes) for axes in left)

    def gain(self, order: Order) -> int:
        """Return how many fewer elements are transposed if the region works in this order."""
        gain = 0
        for value in self._given:
            if order_of(value.node) == inverse(order):
                gain += elements(self._editor.dims(value)) * (not self._is_needed(value))
            elif not self._transposes_of(value, order):
                gain -= elements(self._editor.dims(value))
        for value in self._made:
            following = self._transposes_of(value, order)
            gain += elements(self._editor.dims(value)) * (
                len(following) - self._is_needed(value, following)
            )
        return gain

    def replace(self, order: Order, edit: Edit) -> None:
        moved, edit.removed = dict[Value, Value](), set(self._links)
        for node, data in self._links.items():
            b = edit.before(node)
            for value in data:
                moved[value] = moved.get(value) or self._enter(edit, b, value, order)
            results = _in_order(b, {value: moved[value] for value in data}, order)
            for old, new in zip(node.outputs, results, strict=True):
                moved[old], following = new.value, self._transposes_of(old, order)
                if drops_axes(node):
                    edit.replace(old, new)
                    continue
                for each in following:
                    edit.replace(each.output, new)
                if self._is_needed(old, following):
                    edit.replace(old, b.transpose(new, list(inverse(order))))

    def _enter(self, edit: Edit, b: TfliteBuilder, value: Value, order: Order) -> Value:
        """Return a tensor from outside the region in the new layout.

        An existing TRANSPOSE is reused, so that no tensor is transposed twice in the same way.
        """
        if order_of(value.node) == inverse(order):
            return value.node.inputs[0]
        others, positions = self._transposes_of(value, order), self._editor.positions
        if others and positions[others[0]] < positions[b.node]:
            return others[0].output
        new = b.transpose(value, list(order))
        for each in others:
            edit.replace(each.output, new)
        return new.value

    def _outside(self, value: Value) -> list[Node]:
        readers = self._editor.uses.readers(value)
        return [node for node in readers if value not in self._links.get(node, ())]

    def _transposes_of(self, value: Value, order: Order) -> list[Node]:
        return [node for node in self._outside(value) if order_of(node) == order]

    def _is_needed(self, value: Value, but_by: Sequence[Node] = ()) -> bool:
        """Whether something outside wants the tensor in its old layout."""
        return self._editor.uses.is_returned(value) or len(self._outside(value)) > len(but_by)


def _in_order(b: TfliteBuilder, moved: dict[Value, Value], order: Order) -> list[Expr]:
    """Rebuild the builder's op on the transposed operands, with its axes and options permuted."""
    node, places, options = b.node, inverse(order), dict[str, Any]()
    operands: list[Any] = [moved.get(value, value) for value in node.inputs]

    def setting(position: int) -> Any:
        return b.wrap(node.inputs[position]).need_constant("a setting")

    if node.op in REDUCTIONS:
        operands[1] = sorted(places[axis] for axis in axes_of(node) or ())
    elif node.op in _SPLITS:
        operands[_SPLITS[node.op]] = places[setting(_SPLITS[node.op]).item()]
    elif node.op == _UPDATE:
        operands[2] = _start_in_order(b, b.wrap(node.inputs[2]), order)
    elif count := _LISTS_OF_AXES.get(node.op):
        operands[1 : 1 + count] = (setting(1 + at)[list(order)] for at in range(count))
        for key in node.attrs.keys() & {"begin_mask", "end_mask"}:
            options[key] = sum((node.attrs[key] >> old & 1) << n for n, old in enumerate(order))
    else:
        operands = [moved.get(v) or _constant_in_order(b, b.wrap(v), order) for v in node.inputs]
        if node.op == _CONCATENATION:
            options["axis"] = places[node.attrs.get("axis", 0)]
    return b.same_op(*operands, to=[each.type.with_shape(None) for each in node.outputs], **options)


def _start_in_order(b: TfliteBuilder, start: Expr, order: Order) -> Expr:
    if start.constant is not None:
        return stored_like(b, start, start.constant[list(order)])
    parts = start.operands_of("tfl.pack")
    return b.stack([parts[axis] for axis in order]) if parts else b.gather(start, list(order))


def _constant_in_order(b: TfliteBuilder, x: Expr, order: Order) -> Expr:
    if not x.rank:
        return x
    if stored := stored_operand(x):
        return b.op(opcodes.DEQUANTIZE, _constant_in_order(b, stored[0], order))
    array = np.asarray(tensors.stored_array(x.value))
    array = array.reshape(with_rank(array.shape, len(order))).transpose(order)
    return stored_like(b, x, np.ascontiguousarray(array))
