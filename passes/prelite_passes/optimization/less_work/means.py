"""Taking a mean, a sum or an average pool ahead of the linear layer that it follows."""

import math

from prelite_passes.ir import Module, Node
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import ACTIVATIONS, activation_of, named
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import (
    Edit,
    copy_of,
    each_node,
    edit_functions,
    elements,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import RESHAPES, is_pointwise, operand_axes
from prelite_passes.optimization.less_work.picks import reshaped
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.emitter import Operand
from prelite_passes.rewrite.rules import require
from prelite_passes.targets import Target

_POOL = "tfl.average_pool_2d"
_REDUCTIONS = named("mean sum") | {_POOL}
_LAYERS = named("conv_2d fully_connected")
_LEAST_UNITS = 16
"""With fewer units, reducing the layer's input can cost more than the layer does."""


def _follows_a_layer(node: Node) -> bool:
    if node.op not in _REDUCTIONS:
        return False
    source = node.inputs[0].node
    return (source.inputs[0].node if source.op in RESHAPES else source).op in _LAYERS


@rewrites_graph(because="a linear layer of a mean is the mean of the layer, on far fewer rows")
def means_before_layers(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    return edit_functions(module, context, target, budget, *each_node(_follows_a_layer, _swap))


def _swap(edit: Edit, node: Node) -> None:
    editor = edit.editor
    reshape = editor.sole_source(node.inputs[0], RESHAPES)
    layer = editor.sole_source((reshape or node).inputs[0], _LAYERS)
    if not (layer and activation_of(layer) == "NONE" and is_pointwise(editor, layer)):
        return
    given, made, before, after = map(
        editor.dims, (layer.inputs[0], layer.output, node.inputs[0], node.output)
    )
    values = layer.inputs[0], layer.output, node.output
    require(all(map(tensors.is_float, values)), "the reduced input would need a scale")
    require(activation_of(node) in ("NONE", *ACTIVATIONS), "kernels differ on its activation")
    require(after and before[-1:] == made[-1:], "the channels are not last")
    require(editor.is_large(layer.output) and 2 * elements(after) <= elements(before), "no gain")
    require(elements(after[-1:]) >= min(_LEAST_UNITS, elements(given[-1:])), "it has few units")
    b = edit.before(node)
    x = reshaped(editor, b, b.wrap(layer.inputs[0]), [*before[:-1], given[-1]])
    if node.op == _POOL:
        reduced = copy_of(b, node, [x], fused_activation_function="NONE")
    else:
        keeps_channels = operand_axes(editor, node, len(after) - 1) == {0: len(before) - 1}
        require(keeps_channels, "it reduces the channels")
        reduced = copy_of(b, node, [x, node.inputs[1]], keep_dims=True)
    others: list[Operand] = list(layer.inputs[1:])
    if node.op == "tfl.sum":
        require(not editor.target.table.computes_in_float16, "a sum of inputs may overflow")
        if bias := tensors.operand(layer, 2):
            summed = (axis for axis, size in enumerate(reduced.shape[:-1]) if size == 1)
            count = math.prod(x.need_size(axis, "a summed size") for axis in summed)
            others[1] = b.wrap(bias).need_constant("the bias") * count
    if missing := len(given) - reduced.rank:
        require(missing > 0, "the reshape adds axes")
        first, *rest = reduced.fact.dims or ()
        reduced = reshaped(editor, b, reduced, [first, *[1] * missing, *rest])
    y = copy_of(b, layer, [reduced, *others], fused_activation_function=activation_of(node))
    edit.replace(node.output, reshaped(editor, b, y, after))
