"""The positions that a slice or a gather picks, also along open axes, and ops that pick them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from prelite_passes.ir import Node, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.dimensions import UnknownError
from prelite_passes.ops.facts import Dim, Symbol, shape_of
from prelite_passes.ops.shapes import expanded_slice_key
from prelite_passes.ops.tfl import named
from prelite_passes.optimization.editing import Editor, with_dims
from prelite_passes.rewrite.rules import Expr, Size, TfliteBuilder, require
from prelite_passes.rewrite.slicing import taken_from_constant
from prelite_passes.rewrite.views import stored_operand

PICKING = named("gather slice strided_slice")


@dataclass(frozen=True)
class Pick:
    rows: range | tuple[int, ...]
    """The picked positions. Along an open axis, negative ones count from its end."""
    is_exact: bool = True
    """False if the axis is open and may have fewer rows than these."""

    @property
    def is_run(self) -> bool:
        return isinstance(self.rows, range) and self.rows.step == 1

    @property
    def size(self) -> Dim:
        return len(self.rows) if self.is_exact else Symbol()


Picks = Mapping[int, Pick]
"""Maps an axis to the positions that are picked along it."""


class Cut(NamedTuple):
    """What a node takes from its first operand."""

    picks: Picks
    sources: Sequence[int | None]
    """For each axis of the result, the operand's axis that it comes from. None is a new axis."""


def cut_of(editor: Editor, node: Node) -> Cut | None:
    """Return what the node takes from its operand, or None unless the positions are constant."""
    if node.op not in PICKING or not editor.is_movable(node) or node.attrs.get("offset"):
        return None
    dims, key = editor.dims(node.inputs[0]), _key_of(editor, node)
    if key is None or node.inputs[0].type.quantization != node.output.type.quantization:
        return None
    picks, sources, axes = dict[int, Pick](), list[int | None](), iter(range(len(dims)))
    for item in key:
        axis = None if item is None else next(axes)
        if not isinstance(item, int):
            sources.append(axis)
        if axis is not None and item not in (slice(None, None, 1), slice(0, None, 1)):
            if (pick := _pick_of(item, size := dims[axis])) is None:
                return None
            if not isinstance(size, int) or pick.rows != range(size):
                picks[axis] = pick
    return Cut(picks, sources)


def _key_of(editor: Editor, node: Node) -> list[Any] | None:
    rank = len(editor.dims(node.inputs[0]))
    arrays = [each for each in map(tensors.stored_array, node.inputs[1:]) if each is not None]
    if len(arrays) < len(node.inputs) - 1 or not rank:
        return None
    if node.op == "tfl.slice":
        bounds = zip(*(each.tolist() for each in arrays), strict=True)
        return [slice(at, None if n < 0 else at + n, 1) for at, n in bounds]
    if node.op == "tfl.gather":
        (rows,) = arrays
        if node.attrs.get("batch_dims") or rows.ndim > 1 or rows.min(initial=0) < 0:
            return None
        key: list[Any] = [slice(None, None, 1)] * rank
        key[node.attrs.get("axis", 0)] = tuple(rows.tolist()) if rows.ndim else rows.item()
        return key
    try:
        return expanded_slice_key(node, rank, *(editor.analysis[v] for v in node.inputs[1:]))
    except UnknownError:
        return None


def _pick_of(item: int | slice | tuple[int, ...], size: Dim) -> Pick | None:
    if isinstance(item, tuple):
        fits = item and (not isinstance(size, int) or max(item) < size)
        return Pick(item) if fits else None
    if isinstance(item, int):
        if isinstance(size, int):
            return Pick(range(item % size, item % size + 1)) if -size <= item < size else None
        return Pick(range(item, item + 1))
    if isinstance(size, int):
        rows = range(size)[item] if item.step else range(0)
        if len(rows) == 1:
            return Pick(range(rows[0], rows[0] + 1))
        return Pick(rows if rows.step > 0 else tuple(rows)) if rows else None
    start, stop = item.start or 0, item.stop
    is_bounded = start < 0 if stop is None else (0 <= start < stop or start < stop < 0)
    return Pick(range(start, stop or 0), is_exact=False) if is_bounded and item.step == 1 else None


def picked_dims(dims: Sequence[Dim], picks: Picks) -> list[Dim]:
    return [picks[axis].size if axis in picks else dim for axis, dim in enumerate(dims)]


def picked(b: TfliteBuilder, x: Expr, picks: Picks) -> Expr:
    """Take the picked positions from `x`, keeping its rank.

    A constant is cut at once, however it is stored.
    """
    if not picks:
        return x
    if stored := stored_operand(x):
        return b.op(opcodes.DEQUANTIZE, picked(b, stored[0], picks))
    if tensors.is_constant(x.value):
        return taken_from_constant(b, x, {axis: each.rows for axis, each in picks.items()})
    dims = x.fact.dims or ()
    ranges = {axis: each.rows for axis, each in picks.items() if isinstance(each.rows, range)}
    for axis in picks.keys() - ranges.keys():
        x = b.gather(x, list(picks[axis].rows), axis)
    if any(not picks[axis].is_run or x.shape[axis] is None for axis in ranges):
        key = {at: slice(each.start, each.stop or None, each.step) for at, each in ranges.items()}
        x = x[tuple(key.get(axis, slice(None)) for axis in range(x.rank))]
    elif ranges:
        starts = [ranges[axis].start if axis in ranges else 0 for axis in range(x.rank)]
        sizes = [len(ranges[at]) if at in ranges else size or -1 for at, size in enumerate(x.shape)]
        x = b.op("tfl.slice", x, starts, sizes)
    return with_dims(x, picked_dims(dims, picks))


def sizes_for(editor: Editor, b: TfliteBuilder, dims: Sequence[Dim]) -> list[Size]:
    """Return `dims` as sizes, where each open one is read from the first value that has it."""
    require(all(isinstance(d, int) or d in editor.origins for d in dims), "a size is unknown")
    origins = {dim: editor.origins[dim] for dim in dims if isinstance(dim, Symbol)}
    first = editor.positions[b.node]
    require(all(editor.positions.get(v.node, -1) < first for v, _ in origins.values()), "it is new")
    shapes = {value: b.shape(value) for value in dict.fromkeys(v for v, _ in origins.values())}
    sizes = {dim: shapes[value][axis] for dim, (value, axis) in origins.items()}
    return [dim if isinstance(dim, int) else sizes[dim] for dim in dims]


def reshaped(editor: Editor, b: TfliteBuilder, x: Expr, dims: Sequence[Dim]) -> Expr:
    """Reshape `x` to these dimensions. One open size is left for RESHAPE to infer."""
    shape = shape_of(tuple(dims)) or ()
    for each in x, (x := b.wrap(_past_reshapes(editor, x.value))):
        if each.fact.dims == tuple(dims) or (each.known_shape == shape and shape.count(None) < 2):
            return each
    if opened := [axis for axis, dim in enumerate(dims) if isinstance(dim, Symbol)]:
        require(0 not in dims, "it is empty")
    free = min(opened, key=lambda axis: dims[axis] in editor.origins, default=None)
    sizes = sizes_for(editor, b, [-1 if axis == free else dim for axis, dim in enumerate(dims)])
    return with_dims(b.op("tfl.reshape", x, sizes), dims)


def _past_reshapes(editor: Editor, value: Value) -> Value:
    """Return the value before any reshapes that this sweep has added.

    Older reshapes are not skipped, because their operand may be about to be removed.
    """
    while (node := (value := editor.rewriter.current(value)).node).op == "tfl.reshape":
        if node in editor.positions:
            break
        value = node.inputs[0]
    return value
