"""Running a 1x1 convolution ahead of the upsampling that it follows."""

from prelite_passes.ir import Module, Node
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.facts import Dim
from prelite_passes.ops.tfl import activation_of, named
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import (
    Edit,
    Editor,
    copy_of,
    each_node,
    edit_functions,
    elements,
    with_dims,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import LAYERS, RESIZES, is_pointwise, operand_axes
from prelite_passes.optimization.less_work.picks import reshaped
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import require
from prelite_passes.targets import Target

_REPEATING = named("reshape tile gather") | RESIZES
"""The ops that upsampling is made of.

Keras 3 writes nearest upsampling as tiles between reshapes.
"""
_PRODUCTS_PER_ELEMENT = 32
"""About how many multiplications of a convolution take as long as resizing one element."""


def _follows_a_resize(node: Node) -> bool:
    return node.op in LAYERS and node.inputs[0].node.op in _REPEATING


@rewrites_graph(
    because="a 1x1 convolution treats each pixel alike, and there are fewer before the upsampling"
)
def pointwise_before_upsampling(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    return edit_functions(module, context, target, budget, *each_node(_follows_a_resize, _swap))


def _steps_before(editor: Editor, layer: Node) -> list[Node]:
    """Return the chain of upsampling nodes that only the layer reads, in execution order.

    Each of them keeps the channels on the last axis.
    """
    steps, value = list[Node](), layer.inputs[0]
    while node := editor.sole_source(value, _REPEATING):
        x = node.inputs[0]
        last, own_last = (len(editor.dims(each)) - 1 for each in (value, x))
        keeps_channels = node.op in RESIZES or operand_axes(editor, node, last) == {0: own_last}
        is_alike = x.type.quantization == value.type.quantization
        if not (keeps_channels and is_alike) or tensors.real_array(x) is not None:
            break
        steps.append(node)
        value = x
    while steps and len(editor.dims(steps[-1].inputs[0])) != len(editor.dims(layer.output)):
        steps.pop()
    return steps[::-1]


def _growth(editor: Editor, node: Node) -> float:
    """Return the factor by which the node multiplies the pixels, or 0 if that is unknown."""
    old, new = (editor.analysis[each].shape or () for each in (node.inputs[0], node.output))
    if node.op == "tfl.reshape":
        return 1
    if None not in (*old[1:], *new[1:]) and old[0] == new[0]:
        return elements(n or 1 for n in new) / elements(n or 1 for n in old)
    source = node.inputs[1].node
    is_scaled = node.op in RESIZES and source.op == "tfl.mul"
    factors = [node.inputs[1]] if node.op == "tfl.tile" else source.inputs if is_scaled else []
    arrays = (each for each in map(tensors.stored_array, factors) if each is not None)
    return next((float(each.prod()) for each in arrays), 0)


def _swap(edit: Edit, layer: Node) -> None:
    editor = edit.editor
    if not (is_pointwise(editor, layer) and (steps := _steps_before(editor, layer))):
        return
    growth = 1.0
    for node in steps:
        growth *= _growth(editor, node)
    require(growth >= 2 and editor.is_large(layer.output), "it gains too little")
    channels, filters = (elements(editor.dims(v)[-1:]) for v in (layer.inputs[0], layer.output))
    saved = filters * (1 if layer.op == "tfl.depthwise_conv_2d" else channels) * (1 - 1 / growth)
    require(saved > (filters - channels) * _PRODUCTS_PER_ELEMENT, "the resize would cost more")
    blends = any(node.op == "tfl.resize_bilinear" for node in steps)
    require(not blends or tensors.is_float(layer.output), "the range is that of blended pixels")
    later = activation_of(layer) if blends else "NONE"
    operands = [steps[0].inputs[0], *layer.inputs[1:]]
    b = edit.before(layer)
    y = copy_of(b, layer, operands, **{"fused_activation_function": "NONE"} if blends else {})
    for node in steps:
        b = edit.before(layer, node)
        dims: list[Dim] = [*editor.dims(node.output)[:-1], filters]
        if node.op == "tfl.reshape":
            require(sum(not isinstance(dim, int) for dim in dims) < 2, "its shape is computed")
            y = reshaped(editor, b, b.wrap(y.value), dims)
        else:
            y = with_dims(
                b.same_op(y.value, *node.inputs[1:], to=y.value.type.with_shape(None))[0], dims
            )
    edit.replace(layer.output, b.activation(y, later))
