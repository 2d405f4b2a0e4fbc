"""A cache that comes in as one tensor for all layers, is taken apart, and goes out stacked."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from prelite_passes.ir import Module, Node, Value
from prelite_passes.ops.tfl import is_plain, is_quantized
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import (
    Edit,
    Editor,
    copy_of,
    each_node,
    edit_functions,
    with_dims,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.picks import PICKING, cut_of
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, require
from prelite_passes.targets import Target

_PACK, _UNPACK, _UPDATE = "tfl.pack", "tfl.unpack", "tfl.dynamic_update_slice"
_HIGHEST_RANK = 5
"""Older runtimes refuse a STRIDED_SLICE of more axes, so no file gets its first one here."""


class _Part(NamedTuple):
    whole: Value
    indices: dict[int, int]
    """Maps an axis of the whole to the index taken.

    The part lacks these axes, and has the others.
    """


def _taken_from(editor: Editor, value: Value) -> _Part | None:
    node = value.node
    if is_quantized(node):
        return None
    if node.op == _UNPACK and (rank := len(editor.dims(node.inputs[0]))):
        return _Part(node.inputs[0], {node.attrs.get("axis", 0) % rank: value.index})
    if not (cut := cut_of(editor, node)) or None in cut.sources:
        return None
    dropped = {*range(len(editor.dims(node.inputs[0])))} - {*cut.sources}
    if not dropped or not dropped.issuperset(cut.picks):
        return None
    indices = {axis: cut.picks[axis].rows[0] if axis in cut.picks else 0 for axis in dropped}
    return _Part(node.inputs[0], indices)


def _wholes(editor: Editor, value: Value) -> Iterator[_Part]:
    """The value as a part of each tensor that it was cut from, the nearest first."""
    part = _Part(value, {})
    while outer := _taken_from(editor, part.whole):
        axes = [at for at in range(len(editor.dims(outer.whole))) if at not in outer.indices]
        inner = {axes[axis]: index for axis, index in part.indices.items()}
        yield (part := _Part(outer.whole, outer.indices | inner))


def _require_taken(b: TfliteBuilder, x: Expr) -> Expr:
    """Return `x`, or decline if the runtime lacks its op.

    A stack has a high rank, which may keep the op from the GPU.
    """
    require(b.target.table.takes_node(x.value.node), "the runtime lacks it")
    return x


@rewrites_graph(
    because="one update of the whole stack copies the cache once, and each level of stacking "
    "copies it again"
)
def updates_of_the_stack(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    sweep = each_node(_is_stack_of_stacks, _update_whole)
    return edit_functions(module, context, target, budget, *sweep)


def _is_stack_of_stacks(node: Node) -> bool:
    return node.op == _PACK and is_plain(node) and all(v.node.op == _PACK for v in node.inputs)


def _leaves(editor: Editor, value: Value, axes: Sequence[int]) -> list[_Part]:
    """Return the tensors that nested PACK ops stack, each with its indices along `axes`."""
    node = value.node
    if node.op != _PACK:
        return [_Part(value, {})]
    axis = axes[node.attrs.get("axis", 0)]
    return [
        _Part(leaf, indices | {axis: index})
        for index, each in enumerate(node.inputs)
        for leaf, indices in _leaves(editor, each, [at for at in axes if at != axis])
    ]


def _update_whole(edit: Edit, stack: Node) -> None:
    """Replace the updates of a stack's parts by one update of the whole.

    Each stacked tensor must be a part of the same tensor with new rows, and go back to the place
    that it had.
    """
    editor, b, dims = edit.editor, edit.before(stack), edit.editor.dims(stack.output)
    leaves = _leaves(editor, stack.output, range(len(dims)))
    first, stacked = leaves[0].whole.node, leaves[0].indices.keys()
    kept = [axis for axis in range(len(dims)) if axis not in stacked]
    require(editor.is_large(stack.output), "it is small")
    require(first.op in (_UPDATE, "tfl.concatenation"), "it does not add rows")
    wholes = set()
    for leaf, indices in leaves:
        node = leaf.node
        require(node.op == first.op and indices.keys() == stacked, "its parts differ")
        require(is_plain(node) and _is_alike(editor, node, first), "its updates differ")
        found = (each for each in _wholes(editor, node.inputs[0]) if each.indices == indices)
        wholes.add(next((each.whole for each in found), None))
    whole = wholes.pop()
    if whole is None or wholes:
        return
    require(all(editor.dims(whole)[at] == dims[at] for at in stacked), "it has other parts too")

    def rows(value: Value) -> Expr:
        node = value.node
        if node.op != _PACK:
            return b.wrap(node.inputs[1])
        return b.stack([rows(each) for each in node.inputs], node.attrs.get("axis", 0))

    if first.op == _UPDATE:
        start = b.wrap(first.inputs[2])
        places = dict(
            zip(kept, start.operands_of(_PACK) or b.unstack(start, len(kept)), strict=True)
        )
        starts = b.stack([places.get(axis, 0) for axis in range(len(dims))])
        y = copy_of(b, first, [whole, rows(stack.output), starts])
    else:
        y = copy_of(b, first, [whole, rows(stack.output)], axis=kept[first.attrs.get("axis", 0)])
    edit.replace(stack.output, _require_taken(b, y))


def _is_alike(editor: Editor, node: Node, first: Node) -> bool:
    """Whether both nodes write the same number of rows to the same place."""
    if node.op != _UPDATE:  # The parts have one shape, and so have the results.
        return len(node.inputs) == 2 and node.attrs.get("axis", 0) == first.attrs.get("axis", 0)
    rows, others = (editor.analysis[each.inputs[1]].dims for each in (node, first))
    return node.inputs[2] is first.inputs[2] and rows is not None and rows == others


@rewrites_graph(because="a slice of a slice copies its elements twice")
def parts_in_one_slice(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    return edit_functions(module, context, target, budget, _cuts_a_part, _cut_directly)


def _cuts(node: Node) -> bool:
    return node.op == _UNPACK or node.op in PICKING


def _cuts_a_part(node: Node) -> bool:
    return _cuts(node) and _cuts(node.inputs[0].node)


def _cut_directly(editor: Editor) -> None:
    def cut(edit: Edit, node: Node, parts: dict[Value, _Part]) -> None:
        b = edit.before(node)
        for value, (whole, indices) in parts.items():
            key = tuple(indices.get(at, slice(None)) for at in range(len(editor.dims(whole))))
            y = with_dims(b.wrap(whole)[key], editor.dims(value))
            edit.replace(value, _require_taken(b, y))

    plans = {
        node: {value: part for value in node.outputs if (part := _shortcut(editor, value))}
        for node in filter(_cuts_a_part, editor.nodes)
    }
    for node, parts in plans.items():
        editor.attempt(partial(cut, node=node, parts=parts))


def _shortcut(editor: Editor, value: Value) -> _Part | None:
    """Return the value as a part of the farthest tensor that it can be cut from directly.

    Nothing else may need the tensors in between.
    """
    if _is_only_cut(editor, value) or not editor.is_large(value):
        return None
    found = None
    for nearer, part in pairwise(_wholes(editor, value)):
        readers = {node.op for node in editor.uses.readers(part.whole)}
        if len(editor.dims(part.whole)) > _HIGHEST_RANK and "tfl.strided_slice" not in readers:
            break
        if not all(_is_only_cut(editor, each) for each in nearer.whole.node.outputs):
            break
        found = part
    return found


def _is_only_cut(editor: Editor, value: Value) -> bool:
    """Whether all readers of the value only take parts of it."""
    return not editor.uses.is_returned(value) and all(
        _cuts(node) and _taken_from(editor, node.outputs[0]) for node in editor.uses.readers(value)
    )
