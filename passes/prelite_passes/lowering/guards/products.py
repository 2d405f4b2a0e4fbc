"""Guards for matrix products and convolutions, and for what the converter folds into them."""

import numpy as np

from prelite_passes.ir import Node, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.types import FLOAT32
from prelite_passes.lowering.guards.graph_view import (
    ACTIVATIONS,
    ARITHMETIC,
    BOUNDS,
    PRODUCTS,
    GraphView,
    is_reshape,
    past_elementwise,
    past_elementwise_and_reshapes,
    past_moves,
    past_reshapes,
)

_TRANSPOSED_CONVOLUTION = "Conv2DBackpropInput"
LAYERS = PRODUCTS | {
    *("Conv2D", "DepthwiseConv2dNative", _TRANSPOSED_CONVOLUTION),
    *("SpaceToBatchND", "BatchToSpaceND"),  # The converter joins them into a dilated convolution.
}


def activation_after_product(graph: GraphView, node: Node) -> None:
    """Hides a product from the activation that follows it, where the converter would lose that.

    The converter fuses an activation into a product, and loses it when it drops a transpose. That
    happens to a product with no bias whose right factor is computed, or whose left factor is
    transposed.
    """
    position = int(node.op in BOUNDS and graph.is_constant(node.inputs[0]))
    if node.op in BOUNDS and not graph.computed_and_constant(node):
        return
    product = graph.producer(node.inputs[position], past_moves)
    if product.op in PRODUCTS and (
        not _is_stored(graph, product.inputs[-1]) or _has_transposed_left_factor(graph, product)
    ):
        graph.hide(node, position)


def _is_stored(graph: GraphView, value: Value) -> bool:
    """Whether the converter, which knows less than the analysis, is sure to see a constant."""
    source = graph.producer(value, past_moves)
    if source.op == "ReadVariableOp":
        return graph.is_constant(value) and source.inputs[0].node.op != ARGUMENT
    return source.op == "Const"


def _has_transposed_left_factor(graph: GraphView, product: Node) -> bool:
    is_adjoint = product.attrs.get("transpose_a") or product.attrs.get("adj_x")
    source = graph.producer(product.inputs[0], past_elementwise_and_reshapes)
    return bool(is_adjoint) or "Einsum" in (product.op, source.op) or source.op == "Transpose"


def open_product_as_left_factor(graph: GraphView, node: Node) -> None:
    """Hides a product with an open shape from the product whose left factor it is.

    The converter drops the transposes around a product, and crashes if its shape is open.
    """
    inner = graph.producer(node.inputs[0], past_moves)
    if inner.op not in PRODUCTS or graph.analysis[inner.output].sizes is not None:
        return
    is_batched = len(graph.dims(node.output)) > 2
    if is_batched and all(_has_transposed_left_factor(graph, each) for each in (node, inner)):
        graph.hide(node, 0)


def reshaped_transpose_as_right_factor(graph: GraphView, node: Node) -> None:
    """Hides a right factor that is transposed and then reshaped.

    The converter folds both ops into a batched product, and mistakes which axes they join.
    """
    last = graph.producer(node.inputs[1], past_elementwise)
    if len(graph.dims(node.output)) > 2 and is_reshape(graph, last):
        first = graph.producer(last.inputs[0], past_elementwise_and_reshapes)
        if first.op == "Transpose":
            graph.hide(node, 1)


def einsum_that_joins_axes(graph: GraphView, node: Node) -> None:
    """Transposes an Einsum's right factor whose axes will be joined, and puts a barrier after it.

    Otherwise the converter transposes and reshapes that factor, and then folds those ops wrongly.
    """
    if len(node.inputs) != 2 or _is_stored(graph, factor := node.inputs[1]):
        return
    operands, _, result = node.attrs["equation"].partition("->")
    left, right = operands.split(",")
    letters = right.removeprefix("...")
    summed = [each for each in left if each in letters and each not in result]
    free = [each for each in letters if each not in left]
    batch = [each for each in left if each in letters and each in result]
    wanted, leading = [*batch, *summed, *free], len(graph.dims(factor)) - len(letters)
    is_plain = len(set(letters)) == len(letters) == len(wanted) and leading >= 0
    if max(len(summed), len(free)) < 2 or not is_plain:
        return
    if wanted != list(letters):
        order = [*range(leading), *(leading + letters.index(each) for each in wanted)]
        graph.replace(node, 1, graph.builder(node).transpose(factor, order))
        node.attrs["equation"] = f"{left},{right.replace(letters, ''.join(wanted))}->{result}"
    graph.hide(node, 1)


def reshape_as_transposed_left_factor(graph: GraphView, node: Node) -> None:
    """Hides a left factor that is reshaped and then transposed.

    The converter drops reshapes around a batch of one product, as if nothing were transposed.
    """
    if graph.dims(node.inputs[1])[:-2] != (1,):
        return
    left = graph.producer(node.inputs[0], past_elementwise)
    if left.op == "Transpose":
        left = graph.producer(left.inputs[0], past_elementwise)
    elif not node.attrs.get("adj_x"):
        return
    source = graph.origin(left.inputs[0], past_reshapes) if is_reshape(graph, left) else None
    if source and len(graph.dims(source)) > 2:
        graph.hide(node, 0)


def widened_input_of_layer(graph: GraphView, node: Node) -> None:
    """Hides from a layer an input that a constant broadcasts to a larger shape.

    The converter folds the constant into the layer, and forgets its broadcast.
    """
    for position, value in enumerate(node.inputs):
        if _is_widening(graph, graph.producer(value, _past_folded_constants)):
            graph.hide(node, position)


def widened_result_of_layer(graph: GraphView, node: Node) -> None:
    """Hides a layer from an op whose constant broadcasts its result to a larger shape.

    The converter folds the constant into the layer, and forgets its broadcast.
    """
    if _is_widening(graph, node):
        position = int(graph.is_constant(node.inputs[0]))
        if graph.producer(node.inputs[position], _past_fused_ops).op in LAYERS:
            graph.hide(node, position)


def _past_fused_ops(graph: GraphView, node: Node) -> Value | None:
    if node.op in ACTIVATIONS:
        return node.inputs[graph.is_constant(node.inputs[0])]
    return _past_folded_constants(graph, node)


def _is_widening(graph: GraphView, node: Node) -> bool:
    positions = node.op in ARITHMETIC - {"BiasAdd"} and graph.computed_and_constant(node)
    return bool(positions and graph.widens(node.inputs[positions[1]], node.inputs[positions[0]]))


def _past_folded_constants(graph: GraphView, node: Node) -> Value | None:
    if _is_widening(graph, node):
        return None
    if node.op in ARITHMETIC and (positions := graph.computed_and_constant(node)):
        return node.inputs[positions[0]]
    return past_moves(graph, node)


def constant_with_one_element(graph: GraphView, node: Node) -> None:
    """Reshapes a constant with one element, which the converter takes for one per channel.

    The converter folds a scalar correctly into the layer after it, and a full vector into a
    transposed convolution before it. So the constant gets that shape, and no fold is lost.
    """
    positions = graph.computed_and_constant(node)
    if not positions or node.op == "BiasAdd" or _is_widening(graph, node):
        return
    x, constant = (node.inputs[at] for at in positions)
    dims, sizes = graph.dims(x), graph.dims(constant)
    if x.type.dtype != FLOAT32 or not dims or set(sizes) - {1}:
        return
    source = graph.producer(x, _past_folded_constants)
    follows_convolution = source.op == _TRANSPOSED_CONVOLUTION
    if follows_convolution and graph.dims(source.output) != dims:
        graph.hide(node, positions[0])
    shape = (dims[-1],) if follows_convolution and isinstance(dims[-1], int) else ()
    if sizes != shape and (array := graph.array(constant)) is not None:
        graph.replace(node, positions[1], graph.builder(node).expr(np.full(shape, array.flat[0])))
