"""Group and instance norms, on the tensor's channels as they were before they formed groups.

Such a norm reshapes [batch, ..., channels] to [batch, ..., groups, members]. A tensor of that
shape is *large* here. A statistic or a weight is *small*: it has size 1 on the axes in between.
"""

import math
from functools import partial

import numpy as np

from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import is_quantized, named
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import Edit, Editor, edit_functions
from prelite_passes.optimization.fast_kernels.regions import (
    axes_of,
    regions,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import ELEMENTWISE
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import Expr, TfliteBuilder
from prelite_passes.rewrite.views import reshape_keeps, view
from prelite_passes.targets import Target

_RESHAPE, _REDUCTIONS = "tfl.reshape", named("mean sum")
_MOST_MEMBERS = 32
"""A longer last axis already fills the kernels' vectors."""
_LEAST_POSITIONS = 16
"""With fewer positions, the large tensors are hardly larger than the work added on small ones."""


@rewrites_graph(
    because="XNNPACK calls a kernel for each run of the last axis, which in a group is only a few "
    "numbers long"
)
def group_norm_by_channel(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    return edit_functions(module, context, target, budget, _reduces_groups, _sweep)


def _sweep(editor: Editor) -> None:
    links = {node: large for node in editor.nodes if (large := _large_operands(node))}
    for region in regions(editor, links):
        given = {value for node in region for value in links[node]} - {n.output for n in region}
        if any(map(_reduces_groups, region)) and all(_splits_channels(editor, v) for v in given):
            editor.attempt(partial(_replace, region, {v: v.node.inputs[0] for v in given}))


def _is_large(value: Value) -> bool:
    shape = value.type.shape or ()
    if len(shape) < 4 or not (shape[-2] and shape[-1]) or not tensors.is_float(value):
        return False
    positions = math.prod(size or _LEAST_POSITIONS for size in shape[1:-2])
    return shape[-1] <= _MOST_MEMBERS and positions >= _LEAST_POSITIONS


def _reduces_groups(node: Node) -> bool:
    if node.op not in _REDUCTIONS or not _is_large(node.inputs[0]):
        return False
    rank = len(node.inputs[0].type.shape or ())
    return (axes_of(node) or set()) >= {*range(1, rank - 2), rank - 1}


def _large_operands(node: Node) -> list[Value]:
    """Return the node's large operands, or an empty list if the op needs the grouped shape."""
    if _reduces_groups(node):
        return node.inputs[:1]
    if node.op not in ELEMENTWISE or is_quantized(node) or not _is_large(node.output):
        return []
    shape = node.output.type.shape or ()
    large = [each for each in node.inputs if _is_large(each)]
    fits = all((each.type.shape or ())[1:] == shape[1:] for each in large)
    others = (each for each in node.inputs if each not in large)
    return large if fits and all(_is_small(each, len(shape)) for each in others) else []


def _is_small(value: Value, rank: int) -> bool:
    if (shape := value.type.shape) is None or not tensors.is_float(value):
        return False
    return None not in shape[-2:] and set(shape[1 - rank : -2]) <= {1}


def _splits_channels(editor: Editor, value: Value) -> bool:
    if value.node.op != _RESHAPE:
        return False
    before, after = editor.dims(value.node.inputs[0]), editor.dims(value)
    return reshape_keeps(before, (*after[:-2], math.prod(tensors.default_shape(value)[-2:])))


def _replace(region: list[Node], merged: dict[Value, Value], edit: Edit) -> None:
    """Rebuild the region's ops on ungrouped channels.

    `merged` maps each large tensor to its ungrouped form.
    """
    editor, edit.removed = edit.editor, set(region)
    for node in region:
        b = edit.before(node)
        if node.op in _REDUCTIONS:
            edit.replace(node.output, _reduced(b, b.wrap(merged[node.inputs[0]])))
            continue
        result = b.wrap(node.output)
        (y,) = b.same_op(*(merged.get(v) or _spread(b, b.wrap(v), result) for v in node.inputs))
        merged[node.output] = y.value
        readers = [each for each in editor.uses.readers(node.output) if each not in edit.removed]
        undoing = [each for each in readers if _has_shape(editor, each, y)]
        for each in undoing:
            edit.replace(each.output, y)
        if len(undoing) < len(readers) or editor.uses.is_returned(node.output):
            edit.replace(node.output, b.reshape(y, [*y.sizes[:-1], *result.shape[-2:]]))


def _has_shape(editor: Editor, reader: Node, y: Expr) -> bool:
    """Whether `reader` is a RESHAPE to the shape of `y`."""
    if reader.op != _RESHAPE:
        return False
    dims, wanted = editor.dims(reader.output), editor.dims(y.value)
    return reshape_keeps(dims, wanted)


def _reduced(b: TfliteBuilder, x: Expr) -> Expr:
    """Apply the builder's reduction to each channel first, and then within each group."""
    (by_channel,) = b.same_op(x, list(range(1, x.rank - 1)), keep_dims=True)
    groups = tensors.default_shape(b.node.inputs[0])[-2:]
    return b.same_op(b.reshape(by_channel, [-1, *[1] * (x.rank - 2), *groups]), b.node.inputs[1])[0]


def _spread(b: TfliteBuilder, small: Expr, large: Expr) -> Expr:
    """Broadcast and reshape the small tensor so that it has one number for each channel."""
    if small.shape == ():
        return small
    groups = tensors.default_shape(large.value)[-2:]
    sizes = [*[1] * (large.rank - 3), math.prod(groups)]
    if (array := tensors.float_array(small.value)) is not None:
        spread = np.broadcast_to(array, (*array.shape[:-2], *groups))
        return b.expr(spread.reshape(-1, *sizes))
    if small.shape[-2:] != groups:
        small = small * np.ones(groups, np.float32)
    if small.rank < large.rank or small.shape[0] == 1:
        return view(b, small, [1, *sizes])
    return b.reshape(small, [-1, *sizes])
