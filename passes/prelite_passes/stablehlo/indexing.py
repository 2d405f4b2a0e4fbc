"""Gather and scatter. Both address windows of a tensor, as one index into its merged axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.ir import Node
from prelite_passes.ir.types import BOOL, INT32
from prelite_passes.rewrite.rules import DeclinedError, Expr, require
from prelite_passes.stablehlo.layout import reshaped, with_new_axes
from prelite_passes.stablehlo.linear import ONE, ZERO, Linear
from prelite_passes.stablehlo.program import integers_of, region_of
from prelite_passes.stablehlo.reductions import combiner_of
from prelite_passes.stablehlo.slicing import clamped_starts, sliced, window
from prelite_passes.stablehlo.translator import (
    Translated,
    Translator,
    shape_of,
    translates,
    whole,
)

_SCATTERS = {
    "add": "TensorScatterAdd",
    "subtract": "TensorScatterSub",
    "maximum": "TensorScatterMax",
    "minimum": "TensorScatterMin",
}


@dataclass
class _Windows:
    """Where the windows of one gather or scatter start."""

    t: Translator
    batch: list[Linear]
    """The shape of the indices, without the axis along which one index lies."""
    starts: dict[int, Expr]
    """The start indices for each axis of the operand. Each has the shape `batch`."""
    paired: dict[int, int]
    """The operand's batching axes, each with its axis in `batch`."""

    @staticmethod
    def of(t: Translator, node: Node, map_key: str, *batching_keys: str) -> "_Windows":
        indices, at = t.lazy(node.inputs[1]), node.attrs["index_vector_dim"]
        sizes, axes = t.sizes_of(indices), integers_of(node, map_key)
        batch = sizes[:at] + sizes[at + 1 :]
        if len(axes) == 1:
            parts = [t.spread(reshaped(t, indices, batch))]
        else:
            parts = [t.spread(indices).along(at, position) for position in range(len(axes))]
        pairs = zip(*(integers_of(node, key) for key in batching_keys), strict=True)
        paired = {own: other - (other > at) for own, other in pairs}
        return _Windows(t, batch, dict(zip(axes, map(t.as_index, parts), strict=True)), paired)

    def positions(
        self, axes: Sequence[int], sizes: Sequence[Linear], lengths: Sequence[Linear]
    ) -> Expr:
        """Return the position of each element of each window, with `axes` merged into one.

        The result's shape is `batch`, followed by the lengths other than 1.
        """
        t, b = self.t, self.t.b
        long = [axis for axis in axes if lengths[axis] != ONE]
        shape = [*self.batch, *(lengths[axis] for axis in long)]

        def steps(at: int) -> Expr:
            return with_new_axes(t, b.range(t.number(shape[at])), range(1, len(shape) - at))

        total: Expr | None = None
        for axis in axes:
            terms = [] if total is None else [total * t.number(sizes[axis])]
            if axis in self.starts:
                terms.append(self.per_element(self.starts[axis], len(long)))
            if axis in self.paired:
                terms.append(steps(self.paired[axis]))
            if axis in long:
                terms.append(steps(len(self.batch) + long.index(axis)))
            total = sum(terms[1:], terms[0]) if terms else None
        total = b.expr(0) if total is None else total
        return total if t.sizes(total) == shape else b.broadcast_to(total, [*map(t.number, shape)])

    def per_element(self, x: Expr, count: int) -> Expr:
        """Append `count` axes of size 1 to `x`, one for each of the windows' axes."""
        return with_new_axes(self.t, x, range(x.rank, x.rank + count))


def _merged(t: Translator, x: Expr, axes: Sequence[int]) -> Expr:
    """Move these axes of `x` to the front, and merge them into one."""
    x = t.transposed(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
    if len(axes) == 1:
        return x
    sizes = list(map(t.number, t.sizes(x)))
    return t.b.reshape(x, [t.b.product(sizes[: len(axes)]), *sizes[len(axes) :]])


def _labels(
    batch: int, long: Sequence[int], before: Sequence[int], after: Sequence[int]
) -> list[int]:
    """Label each axis of a gather's result with the operand's axis.

    Batch axes get negative labels.
    """
    return [*before, *range(-batch, 0), *long, *after]


def _stated_labels(batch: int, window_axes: Sequence[int], at: Sequence[int]) -> list[int]:
    """Work like `_labels` for StableHLO's result or updates, whose window axes lie at `at`."""
    inner, outer = iter(window_axes), iter(range(-batch, 0))
    return [next(inner if axis in at else outer) for axis in range(batch + len(at))]


@translates("gather", "dynamic_gather")
def gather(t: Translator, node: Node) -> Translated:
    b, x, lengths = t.b, t.dense(node.inputs[0]), t.parameter(node, "slice_sizes", 2)
    keys = "start_index_map", "operand_batching_dims", "start_indices_batching_dims"
    dropped = integers_of(node, "collapsed_slice_dims") + integers_of(node, keys[1])
    window_axes = [axis for axis in range(x.rank) if axis not in dropped]
    if len(shape_of(node.output)) == len(window_axes):
        given = dict(zip(integers_of(node, keys[0]), t.integers(node.inputs[1]), strict=True))
        starts = clamped_starts(t, x, [given.get(axis, ZERO) for axis in range(x.rank)], lengths)
        return reshaped(t, sliced(t, x, starts, lengths), [lengths[axis] for axis in window_axes])
    windows, sizes = _Windows.of(t, node, *keys), t.sizes(x)
    require(ZERO not in lengths, "it gathers empty slices")
    windows.starts = {
        axis: b.clip(start, 0, t.number(sizes[axis] - lengths[axis]))
        for axis, start in windows.starts.items()
        if lengths[axis] != sizes[axis]
    }
    axes = sorted({*windows.starts, *windows.paired})
    x = window(t, x, [ZERO] * x.rank, [n if a in axes else lengths[a] for a, n in enumerate(sizes)])
    positions = windows.positions(axes, sizes, lengths)
    rest = [axis for axis in range(x.rank) if axis not in axes]
    at = axes[0] if len(axes) == 1 else 0
    taken = b.gather(x if len(axes) == 1 else _merged(t, x, axes), positions, at)
    count = len(windows.batch)
    labels = _labels(count, [axis for axis in axes if lengths[axis] != ONE], rest[:at], rest[at:])
    stated = _stated_labels(count, window_axes, integers_of(node, "offset_dims"))
    order = [labels.index(label) for label in stated if label in labels]
    for axis in sorted(
        set(range(len(labels))) - set(order)
    ):  # It has size 1, so any place will do.
        order.insert(min(axis, len(order)), axis)
    shape = [windows.batch[label] if label < 0 else lengths[label] for label in stated]
    return reshaped(t, whole(t.transposed(taken, order)), shape)


def _scatter_op(node: Node) -> str:
    block = region_of(node)
    if block.results == block.arguments[1:]:
        return "TensorScatterUpdate"
    if (name := combiner_of(block)) == "multiply":
        return "UnsortedSegmentProd"
    if name not in _SCATTERS:
        raise DeclinedError("the StableHLO op 'scatter' has a computation with no translation")
    return _SCATTERS[name]


@translates("scatter")
def scatter(t: Translator, node: Node) -> Translated:
    """Translate `scatter`.

    A window that is not wholly inside goes to an extra row, which is then cut off.
    """
    require(len(node.outputs) == 1, "the StableHLO op 'scatter' has several results")
    b, op, x, updates = t.b, _scatter_op(node), t.dense(node.inputs[0]), t.dense(node.inputs[2])
    require(x.dtype != BOOL or op == "TensorScatterUpdate", "it combines scattered Booleans")
    keys = "scatter_dims_to_operand_dims", "input_batching_dims", "scatter_indices_batching_dims"
    windows, sizes = _Windows.of(t, node, *keys), t.sizes(x)
    dropped = integers_of(node, "inserted_window_dims") + integers_of(node, keys[1])
    window_axes = [axis for axis in range(x.rank) if axis not in dropped]
    count = len(windows.batch)
    stated = _stated_labels(count, window_axes, integers_of(node, "update_window_dims"))
    own = dict(zip(stated, t.sizes(updates), strict=True))
    lengths = [own.get(axis, ONE) for axis in range(x.rank)]
    partial = (axis for axis in range(x.rank) if lengths[axis] != sizes[axis])
    axes = sorted({*windows.starts, *windows.paired, *partial})
    rest = [axis for axis in range(x.rank) if axis not in axes]
    positions, rows = windows.positions(axes, sizes, lengths), _merged(t, x, axes)
    total, *row = map(t.number, t.sizes(rows))
    fits = b.expr(True)
    for position, (axis, start) in enumerate(windows.starts.items()):
        inside = (start >= 0) & (start <= t.number(sizes[axis] - lengths[axis]))
        fits = fits & inside if position else inside
    may_drop = fits.constant is None or not fits.constant.all()
    if may_drop:
        positions = b.where(windows.per_element(fits, positions.rank - count), positions, total)
        rows = b.concat([rows, b.zeros([1, *row], x.dtype)], 0)
    order = [stated.index(label) for label in _labels(count, axes, (), rest) if label in stated]
    number = b.product(list(map(t.number, t.sizes(positions))))
    updates = b.reshape(t.transposed(updates, order), [number, *row])
    if op == "UnsortedSegmentProd":
        rows *= b.op(op, updates, b.reshape(positions, [number]), b.expr(rows.size(0), INT32))
    else:
        rows = b.op(op, rows, b.reshape(positions, [number, 1]), updates)
    moved = reshaped(t, whole(rows[:-1] if may_drop else rows), [sizes[a] for a in axes + rest])
    return t.transposed(t.spread(moved), [(axes + rest).index(axis) for axis in range(x.rank)])
