"""This module builds a planned subgraph for the queries and the keys of one call."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prelite_passes.ir import DType, Node, Type, Value
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.families import FILLERS, RESHAPES_AND_COPIES
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr, Size
from prelite_passes.streaming.attention.bounds import Line
from prelite_passes.streaming.attention.cache import Window
from prelite_passes.streaming.attention.plan import Plan
from prelite_passes.streaming.attention.products import KeyProduct
from prelite_passes.streaming.attention.subgraph import SLICES, SOFTMAXES, Kind, Role, Term, View
from prelite_passes.streaming.axis_links import BROADCASTS, full_slice_key
from prelite_passes.streaming.editor import NodeEditor


@dataclass(frozen=True)
class SubgraphEmitter:
    editor: NodeEditor
    window: Window
    plan: Plan

    @property
    def _b(self) -> Builder:
        return self.editor.builder

    def emit(self, root: View, products: Sequence[KeyProduct] = ()) -> Expr:
        """Build the root. The caches of `products` are made as well."""
        # The keys' positions follow from the size of a cache, so the caches come first.
        for product in (*self.plan.products.values(), *products):
            self.cache_of(product)
        terms = sorted(self.plan.terms.items(), key=lambda item: item[1].kind != Kind.SEQUENCE)
        for view, _ in terms:
            self._built(view)
        return self._built(root)

    def cache_of(self, product: KeyProduct) -> Expr:
        layout, name = product.cache, "values" if product.sums_keys else "keys"

        def build() -> Expr:
            shape, steps = layout.shape(self.plan.sizes), layout.arrange(self._b)
            return self.window.cached(self.editor, steps, shape, len(shape) - 2, name)

        return self.window.shared(self._b, layout, build)

    def masked(self, view: View, scores: Expr) -> Expr:
        """Add the fill to the scores of the hidden keys."""
        return scores + self._on_axes_of(view, self.window.mask(self._b, scores.dtype))

    def filled(self, view: View, weights: Expr, number: int) -> Expr:
        """Give the hidden keys this weight, unless a softmax has made theirs zero."""
        node = weights.value.node
        while node.op in (*RESHAPES_AND_COPIES, "Transpose", "Cast"):
            node = node.inputs[0].node
        if node.op == "Softmax" and not number:
            return weights
        is_visible = self._on_axes_of(view, self.window.is_visible(self._b))
        return self._b.where(is_visible, weights, self._number(number, weights.dtype))

    def sizes_of(self, view: View) -> list[Size]:
        steps = {axis: self.window.size(self._b, role) for axis, role in view.roles.items()}
        return self.editor.sizes(self.plan.sizes.shape(view.value), steps)

    def copy_of(self, node: Node, operands: Sequence[Expr | Value]) -> list[Expr]:
        types = [Type(value.type.dtype) for value in node.outputs]
        attrs = node.attrs.without("_output_shapes").without("name")
        return self._b.unchecked(node.op, operands, types, **attrs)

    def _built(self, view: View) -> Expr:
        return self.window.shared(self._b, view, lambda: self._build(view, self.plan.terms[view]))

    def _build(self, view: View, term: Term) -> Expr:
        b, plan, value = self._b, self.plan, view.value
        if view in plan.lines:
            return self._line(view, plan.lines[view])
        if term.kind == Kind.INVARIANT:
            return self._invariant(value)
        if term.kind == Kind.SEQUENCE:
            if view.key_axis is None:
                return b.wrap(value)
            shape = plan.sizes.shape(value)
            return self.window.cached(self.editor, b.wrap(value), shape, view.key_axis, "past")
        if term.table is not None:
            entries = b.expr(np.ascontiguousarray(term.table), _dtype(value))
            for axis, role in sorted(view.roles.items(), key=lambda item: item[1] == Role.KEY):
                entries = b.gather(entries, self.window.positions(b, role), axis)
            return entries
        if term.kind == Kind.RANGE:
            positions = b.cast(self.window.positions(b, view.roles[0]), _dtype(value))
            return positions * self._invariant(term.inputs[2]) + self._invariant(term.inputs[0])
        if term.kind == Kind.FILLED:
            number = FILLERS.get(value.node.op)
            fill = self._operand(view, term.operands[1]) if number is None else number
            fill = self._number(fill, _dtype(value)) if isinstance(fill, int) else fill
            return b.op("Fill", self.sizes_of(view), fill)
        return self._computed(view, term)

    def _computed(self, view: View, term: Term) -> Expr:
        b, plan, node = self._b, self.plan, view.value.node
        if view in plan.copies:
            return self._broadcast(
                view, self._operand(view, plan.copies[view]), [plan.copies[view]]
            )
        if product := plan.products.get(view):
            other = self._whole_operand(view, term.operands[product.other])
            return product.build(b, other, self.cache_of(product), self.sizes_of(view))
        if node.op in BROADCASTS:
            operands = [self._operand(view, each) for each in term.operands.values()]
            return self._broadcast(view, self.copy_of(node, operands)[0], [*term.operands.values()])
        data = {at: self._whole_operand(view, each) for at, each in term.operands.items()}
        if node.op in SOFTMAXES and view.key_axis is not None:
            data[0] = self.masked(view, data[0])
        if node.op == "Reshape":
            return b.op("Reshape", data[0], self._reshape_sizes(view))
        if node.op in ("BroadcastTo", "Tile"):
            return self._repeated(view, data[0], term.operands[0])
        if node.op in SLICES:
            return data[0][self._slice_key(view)]
        if node.op == "EnsureShape":
            return data[0]
        inputs = [
            data[at] if at in data else self._invariant(v) for at, v in enumerate(term.inputs)
        ]
        return self.copy_of(node, inputs)[view.value.index]

    def _operand(self, reader: View, view: View) -> Expr:
        """Return an operand, which may be a scalar that stands for all its elements."""
        if self._is_number(reader, view):
            return self._number(self.plan.numbers[view], _dtype(view.value))
        return self._built(view)

    def _whole_operand(self, reader: View, view: View) -> Expr:
        found = self._operand(reader, view)
        is_scalar = self._is_number(reader, view)
        return self._b.op("Fill", self.sizes_of(view), found) if is_scalar else found

    def _is_number(self, reader: View, view: View) -> bool:
        return reader in self.plan.with_data and view in self.plan.numbers

    def _number(self, number: float, dtype: DType) -> Expr:
        with np.errstate(over="ignore"):
            array = np.array(number).astype(dtype.numpy or FLOAT32.numpy)
        return self._b.cast(self._b.expr(array, dtype if dtype.numpy else FLOAT32), dtype)

    def _invariant(self, value: Value) -> Expr:
        """A small constant is written again, since the model may compute it from the length."""
        fact = self.plan.sizes.facts[value]
        is_known = fact.constant and fact.is_small and fact.array is not None
        return self._b.expr(fact.array, _dtype(value)) if is_known else self._b.wrap(value)

    def _broadcast(self, view: View, result: Expr, operands: Sequence[View]) -> Expr:
        """Give a result its whole shape, if that came from an operand that is left out."""
        facts = self.plan.sizes.facts
        shapes = [facts[x.value].dims or () for x in operands if not self._is_number(view, x)]
        wanted = facts[view.value].dims or ()
        is_whole = all(
            any(len(shape) >= at and shape[-at] == wanted[-at] for shape in shapes)
            for at in range(1, len(wanted) + 1)
        )
        return result if is_whole else self._b.broadcast_to(result, self.sizes_of(view))

    def _repeated(self, view: View, x: Expr, operand: View) -> Expr:
        """Build a BroadcastTo or a Tile."""
        sizes, node = self.plan.sizes, view.value.node
        if sizes.shape(operand.value) == sizes.shape(view.value):
            return x
        if node.op == "BroadcastTo":
            return self._b.broadcast_to(x, self.sizes_of(view))
        new = {at: role for at, role in view.roles.items() if at not in operand.roles}
        steps = {at: self.window.size(self._b, role) for at, role in new.items()}
        return self._b.tile(x, self.editor.sizes(tuple(sizes.listed(node.inputs[1])), steps))

    def _reshape_sizes(self, view: View) -> list[Size]:
        """One open size need not be computed, and a constant shape suits the runtimes better."""
        sizes = self.sizes_of(view)
        sizes[max(view.roles)] = -1
        return sizes

    def _slice_key(self, view: View) -> tuple[object, ...]:
        key = full_slice_key(view.value.node, self.plan.sizes)
        kept = [at for at, item in enumerate(key) if item is None or isinstance(item, slice)]
        for axis in view.roles:
            key[kept[axis]] = slice(None)
        return tuple(key)

    def _line(self, view: View, line: Line) -> Expr:
        b, shape = self._b, self.plan.sizes.shape(view.value)
        slopes = {Role.QUERY: line.per_query, Role.KEY: line.per_key}
        axes = {axis: role for axis, role in view.roles.items() if slopes[role]}
        parts = []
        for axis, role in axes.items():
            positions = self.editor.along(self.window.positions(b, role), axis, len(shape))
            parts.append(positions if slopes[role] == 1 else positions * slopes[role])
        total = sum(parts[1:], parts[0])
        total = b.cast(total + line.offset if line.offset else total, _dtype(view.value))
        is_whole = all(size == 1 for at, size in enumerate(shape) if at not in axes)
        return total if is_whole else b.broadcast_to(total, self.sizes_of(view))

    def _on_axes_of(self, view: View, matrix: Expr) -> Expr:
        """Lay a matrix of queries and keys along the view's axes for them."""
        b, rank = self._b, self.plan.sizes.rank(view.value)
        first, second = sorted(view.roles)

        def build() -> Expr:
            laid = matrix if first == view.query_axis else b.transpose(matrix, [1, 0])
            for axis in (at for at in range(first, rank) if at not in (first, second)):
                laid = b.expand(laid, axis - first)
            return laid

        return self.window.shared(b, (matrix.value, rank, view.query_axis, view.key_axis), build)


def _dtype(value: Value) -> DType:
    assert isinstance(value.type.dtype, DType)
    return value.type.dtype.base
