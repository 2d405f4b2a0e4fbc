"""Grouped-query attention without copies of the shared keys and values.

Where several matrices of a product's batch meet copies of one matrix, they become the rows of one.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from prelite_passes.ir import Module, Node, Value
from prelite_passes.ops.facts import Dim
from prelite_passes.ops.tfl import activation_of, is_plain, named
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import (
    LEAST_GAIN,
    Edit,
    Editor,
    copy_of,
    each_node,
    edit_functions,
    elements,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import ELEMENTWISE, RESHAPES, numbers_in
from prelite_passes.optimization.less_work.factors import (
    Factor,
    Layout,
    layout_of,
    moves_elements,
    rearranged,
    regrouped,
    size_of,
)
from prelite_passes.optimization.less_work.picks import cut_of
from prelite_passes.optimization.less_work.products import ADJOINTS, has_few_rows, is_product
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import require
from prelite_passes.targets import Target

_LONGEST_PATH = 16


class _Step(NamedTuple):
    """A node on the way from the shared heads to the product."""

    node: Node
    source: Value
    kind: str
    """One of `reshape`, `transpose`, `map`, `tile` and `pick`."""
    rows: Sequence[int] = ()
    axis: int = 0
    """A `pick` takes these rows along this axis."""


@rewrites_graph(
    because="the queries that share a key or value head can be the rows of one product, "
    "which needs no copy of that head"
)
def grouped_queries(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    return edit_functions(module, context, target, budget, *each_node(is_product, _group))


def _group(edit: Edit, product: Node) -> None:
    editor = edit.editor
    if any(editor.analysis[each].constant for each in product.inputs):
        return
    for side in 1, 0:
        shared, queries = product.inputs[side], product.inputs[1 - side]
        for path in _paths(editor, shared):
            source = path[0].source if path else shared
            own = layout_of(source, editor.dims(source))
            if (layout := _after(editor, path, own)) is None:
                continue
            if side and not _copied_axes(layout) and has_few_rows(editor, product):
                layout = _broadcast(editor, layout, queries)
            if _fits(layout, editor.dims(queries)) and _elements(layout) >= LEAST_GAIN:
                _write(edit, product, side, path, own, layout)
                return


def _fits(layout: Layout, queries: Sequence[Dim]) -> bool:
    """Whether the copies lie along one axis of the batch, on which each has its own queries."""
    if len(axes := _copied_axes(layout)) != 1 or not -len(queries) <= axes[0] < -2:
        return False
    return queries[axes[0]] == size_of(layout[axes[0]])


def _elements(layout: Layout) -> int:
    return elements(each.size for each in chain(*layout))


def _paths(editor: Editor, value: Value) -> Iterator[list[_Step]]:
    """Yield the chains of steps that lead to the value, the longest first.

    Before its first copying step, a chain has only reshapes.
    """
    path: list[_Step] = []
    while len(path) < _LONGEST_PATH and (step := _step_to(editor, value)):
        path.insert(0, step)
        value = step.source
    for start in range(len(path) + 1):
        kind = next((step.kind for step in path[start:] if step.kind != "reshape"), None)
        if kind in ("tile", "pick", None):
            yield path[start:]


def _step_to(editor: Editor, value: Value) -> _Step | None:
    node = value.node
    if not node.inputs or not editor.is_movable(node):
        return None
    step = _mapping(editor, node) if node.op in ELEMENTWISE else _moving(editor, node)
    if step is None:
        return None
    before, after = step.source.type.quantization, value.type.quantization
    if any(each and not each.is_per_tensor for each in (before, after)):
        return None
    return step if step.kind == "map" or before == after else None


def _mapping(editor: Editor, node: Node) -> _Step | None:
    """Return the step for an elementwise op with one computed operand, or None.

    A product with ones, by which old files broadcast, counts as a `tile`.
    """
    computed = [each for each in node.inputs if not editor.analysis[each].constant]
    if len(computed) != 1:
        return None
    source, others = computed[0], [each for each in node.inputs if each not in computed]
    if all(elements(editor.dims(each)) == 1 for each in others):
        has_shape = editor.dims(source) == editor.dims(node.output)
        return _Step(node, source, "map") if has_shape else None
    array = editor.analysis[others[0]].array
    is_copy = node.op == "tfl.mul" and is_plain(node) and array is not None and (array == 1).all()
    return _Step(node, source, "tile") if is_copy else None


def _moving(editor: Editor, node: Node) -> _Step | None:
    source, axis = node.inputs[0], node.attrs.get("axis", 0)
    if node.op in RESHAPES or ((cut := cut_of(editor, node)) and not cut.picks):
        return _Step(node, source, "reshape")
    if cut and node.op == "tfl.gather" and len(cut.sources) == len(editor.dims(source)):
        return _Step(node, source, "pick", cut.picks[axis % len(cut.sources)].rows, axis)
    if node.op == "tfl.transpose":
        return _Step(node, source, "transpose") if numbers_in(node.inputs[1]) else None
    if node.op in named("broadcast_to tile"):
        return _Step(node, source, "tile")
    if node.op not in named("concatenation pack") or activation_of(node) != "NONE":
        return None
    if all(each is source for each in node.inputs):
        return _Step(node, source, "tile")
    split = source.node  # Keras 2's `repeat_elements` joins the parts of a split.
    if (split.op, node.op) != ("tfl.split", "tfl.concatenation"):
        return None
    whole = split.inputs[1]
    is_by_row = editor.dims(whole)[axis:][:1] == (len(split.outputs),) != (1,)
    if is_by_row and editor.dims(source)[axis] == 1 and all(v.node is split for v in node.inputs):
        return _Step(node, whole, "pick", [each.index for each in node.inputs], axis)
    return None


def _after(editor: Editor, path: Sequence[_Step], start: Layout) -> Layout | None:
    layout = start
    for step in path:
        if (found := _after_step(editor, step, list(layout))) is None:
            return None
        layout = found
    return layout


def _after_step(editor: Editor, step: _Step, layout: Layout) -> Layout | None:
    node, dims = step.node, editor.dims(step.node.output)
    if step.kind == "reshape":
        return regrouped(layout, dims)
    if step.kind == "transpose":
        return [layout[axis] for axis in numbers_in(node.inputs[1]) or ()]
    if step.kind == "pick":
        size, factors = size_of(layout[step.axis]), layout[step.axis]
        if not isinstance(size, int) or (count := len(step.rows) // size) < 2:
            return None
        if np.array_equal(step.rows, np.repeat(range(size), count)):
            layout[step.axis] = [*factors, Factor(count)]
        elif np.array_equal(step.rows, np.tile(range(size), count)):
            layout[step.axis] = [Factor(count), *factors]
        else:
            return None
    if step.kind == "tile":
        before = list(editor.dims(step.source))
        at = node.attrs.get("axis", 0) % len(dims) if node.op == "tfl.pack" else 0
        for _ in range(len(dims) - len(before)):
            before.insert(at, 1)
            layout.insert(at, [])
        for axis, (old, new) in enumerate(zip(before, dims, strict=True)):
            if old != new:
                if not (isinstance(old, int) and isinstance(new, int) and old and new):
                    return None
                layout[axis] = [Factor(new // old), *layout[axis]]
    return layout


def _copied_axes(layout: Layout) -> list[int]:
    """Return the axes that hold copies, counted from the end, where a product aligns operands."""
    return [at for at in range(-len(layout), 0) if any(not f.origin for f in layout[at])]


def _broadcast(editor: Editor, layout: Layout, queries: Value) -> Layout:
    """Add to the layout the copies that the product itself makes by broadcasting one head."""
    dims = editor.dims(queries)
    if min(len(dims), len(layout)) < 3 or layout[-3] or not isinstance(dims[-3], int):
        return layout
    return [*layout[:-3], [Factor(dims[-3])], *layout[-2:]] if dims[-3] > 1 else layout


def _write(
    edit: Edit, product: Node, side: int, path: Sequence[_Step], own: Layout, layout: Layout
) -> None:
    editor, b, (axis,) = edit.editor, edit.before(product), _copied_axes(layout)
    queries, heads = product.inputs[1 - side], layout[axis]
    kept, copies = [f for f in heads if f.origin], [f for f in heads if not f.origin]
    free = -2 if bool(side) != bool(product.attrs.get(ADJOINTS[1 - side])) else -1

    def apart_and_grouped(value: Value, at: int, rows: list[Factor] | None) -> list[Layout]:
        apart = layout_of(value, b.wrap(value).fact.dims or ())
        apart[axis], apart[at] = heads, apart[at] if rows is None else rows
        grouped = list(apart)
        grouped[axis], grouped[at] = kept, [*copies, *apart[at]]
        return [apart, grouped]

    shared = b.wrap(path[0].source if path else product.inputs[side])
    for step in (each for each in path if each.kind == "map"):
        operands = [shared if v is step.source else v for v in step.node.inputs]
        shared = copy_of(b, step.node, operands)
        require(shared.rank == len(own), "a constant adds axes")
    shared = rearranged(b, shared, own, [[f for f in each if f.origin] for each in layout])
    apart, grouped = apart_and_grouped(queries, free, None)
    rows = rearranged(b, b.wrap(queries), apart, grouped)
    y = copy_of(b, product, [rows, shared] if side else [shared, rows])
    after = apart_and_grouped(y.value, -2 if side else -1, apart[free])
    moved = elements(editor.dims(queries)) * moves_elements(apart, grouped)
    moved += elements(editor.dims(product.output)) * moves_elements(*after)
    require(moved < _elements(layout), "the transposes would cost more")
    edit.replace(product.output, rearranged(b, y, after[1], after[0]))
