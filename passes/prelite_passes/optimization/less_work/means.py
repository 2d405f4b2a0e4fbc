"""Taking a mean, a sum or an average pool ahead of the linear layer that it follows."""

import math

from prelite_passes.ir import Module, Node
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import ACTIVATIONS, named
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import is_pointwise, operand_axes
from prelite_passes.optimization.less_work.editing import (
    Edit,
    activation_of,
    copy_of,
    each_node,
    edit_functions,
    elements,
)
from prelite_passes.optimization.less_work.picks import reshaped
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import Expr, require
from prelite_passes.targets import Target

_POOL = "tfl.average_pool_2d"
_REDUCTIONS = named("mean sum") | {_POOL}
_LAYERS = named("conv_2d fully_connected")
_LEAST_UNITS = 16
"""With fewer, reducing the layer's input can cost more than the layer does."""


def _follows_a_layer(node: Node) -> bool:
    return node.op in _REDUCTIONS and node.inputs[0].node.op in _LAYERS


@rewrites_graph(because="a linear layer of a mean is the mean of the layer, on far fewer rows")
def means_before_layers(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    return edit_functions(module, context, target, budget, *each_node(_follows_a_layer, _swap))


def _swap(edit: Edit, node: Node) -> None:
    editor = edit.editor
    layer = editor.sole_source(node.inputs[0], _LAYERS)
    if not (layer and activation_of(layer) == "NONE" and is_pointwise(editor, layer)):
        return
    x, before, after = layer.inputs[0], editor.dims(layer.output), editor.dims(node.output)
    require(all(map(tensors.is_float, (x, layer.output, node.output))), "it lacks a scale")
    require(activation_of(node) in ("NONE", *ACTIVATIONS), "kernels differ on its activation")
    require(after and editor.is_large(layer.output), "it gains too little")
    require(2 * elements(after) <= elements(before), "it keeps most rows")
    require(elements(after[-1:]) >= min(_LEAST_UNITS, elements(editor.dims(x)[-1:])), "few units")
    if node.op == _POOL:
        reduced = copy_of(edit.before(node), node, [x], fused_activation_function="NONE")
    else:
        keeps_channels = operand_axes(editor, node, len(after) - 1) == {0: len(before) - 1}
        require(keeps_channels, "it reduces the channels")
        reduced = copy_of(edit.before(node), node, [x, node.inputs[1]], keep_dims=True)
    rows, b = reduced.shape[:-1], edit.before(node, layer)
    operands = [b.wrap(each) for each in (reduced.value, *layer.inputs[1:])]
    if node.op == "tfl.sum":
        require(not editor.target.table.computes_in_float16, "a sum of inputs may overflow")
        if tensors.operand(layer, 2):
            summed = (axis for axis, size in enumerate(rows) if size == 1)
            count = math.prod(b.wrap(x).need_size(axis, "a summed size") for axis in summed)
            operands[2] = b.expr(operands[2].need_constant("the bias") * count)
    y: Expr = copy_of(b, layer, operands, fused_activation_function=activation_of(node))
    edit.replace(node.output, y if y.rank == len(after) else reshaped(editor, b, y, after))
