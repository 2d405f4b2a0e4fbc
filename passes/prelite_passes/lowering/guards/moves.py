"""Guards for transposes, reshapes, tiles and slices."""

import numpy as np

from prelite_passes.ir import Node, Value
from prelite_passes.lowering.guards.graph_view import (
    PRODUCTS,
    GraphView,
    is_reshape,
    past_copies,
    past_elementwise,
    past_elementwise_and_reshapes,
    past_reshapes,
)

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def constant_before_transpose(graph: GraphView, node: Node) -> None:
    """Hides a transpose from a `c - x` or `c / x` that reads it, where `c` is a constant.

    The converter would move the transpose after that op, and swap the operands.
    """
    if graph.is_constant(node.inputs[0]) and _may_end_in_transpose(graph, node.inputs[1]):
        graph.hide(node, 1)


def _may_end_in_transpose(graph: GraphView, value: Value) -> bool:
    """Whether the value may come from a transpose once it is converted.

    The converter adds transposes to some products, and to ops whose channels come first.
    """
    source = graph.producer(value, _past_all_but_transposes)
    if source.op in PRODUCTS:
        return source.op == "Einsum" or graph.is_constant(source.inputs[0])
    return source.op == "Transpose" or str(source.attrs.get("data_format")).startswith("NC")


def _past_all_but_transposes(graph: GraphView, node: Node) -> Value | None:
    if node.op == "Transpose" or str(node.attrs.get("data_format")).startswith("NC"):
        return None
    return past_elementwise_and_reshapes(graph, node)


def transposes_around_reshape(graph: GraphView, node: Node) -> None:
    """Separates two transposes around a reshape that restore the shape but not the order.

    The converter drops two transposes if they restore the shape, whatever their orders are. It does
    so where a reshape between them removes leading axes of size 1.
    """
    middle = graph.producer(node.inputs[0], past_elementwise)
    if not is_reshape(graph, middle):
        return
    first = graph.producer(middle.inputs[0], past_elementwise_and_reshapes)
    if first.op != "Transpose":
        return
    before, between, reshaped, after = (
        [size for size in graph.analysis[each].shape or () if size != 1]
        for each in (first.inputs[0], first.output, node.inputs[0], node.output)
    )
    if (before, between) == (after, reshaped):
        there, back = _order_of_long_axes(graph, first), _order_of_long_axes(graph, node)
        if len(there) != len(back) or [there[axis] for axis in back] != sorted(there):
            graph.hide(node, 0)


def _order_of_long_axes(graph: GraphView, transpose: Node) -> list[int]:
    """A transpose's permutation, as if the axes of size 1 were not there."""
    order, dims = graph.array(transpose.inputs[1]), graph.dims(transpose.inputs[0])
    if order is None or len(order) != len(dims):
        return []
    axes = [int(axis) for axis in order if dims[axis] != 1]
    return [sorted(axes).index(axis) for axis in axes]


def reshape_of_transposed_matrix(graph: GraphView, node: Node) -> None:
    """Guards a reshape of a transposed matrix, by stating its sizes or hiding the transpose.

    The converter moves such a reshape before the transpose, and fails on a size of -1.
    """
    dims, sizes = graph.dims(node.inputs[0]), graph.analysis[node.output].sizes
    is_matrix = len(dims) == 2 and isinstance(dims[0], int)
    if not is_matrix or not _may_end_in_transpose(graph, node.inputs[0]):
        return
    if sizes is None:
        graph.hide(node, 0)
    elif (stated := graph.array(node.inputs[1])) is not None and -1 in stated:
        graph.replace(node, 1, graph.builder(node).expr(np.array(sizes, stated.dtype)))


def squeeze_counted_from_the_end(graph: GraphView, node: Node) -> None:
    """Counts the axes of a squeeze that follows a transpose from the front.

    The converter swaps a squeeze with a transpose, and misreads a negative axis.
    """
    axes, rank = node.attrs.get("squeeze_dims", ()), len(graph.dims(node.inputs[0]))
    if rank and min(axes, default=0) < 0 and _may_end_in_transpose(graph, node.inputs[0]):
        node.attrs["squeeze_dims"] = tuple(axis % rank for axis in axes)


def operands_with_open_sizes(graph: GraphView, node: Node) -> None:
    """Hides a tile or a reshape with open sizes from the binary op that reads it.

    The converter takes any two open sizes to be equal, and drops a tile or two reshapes.
    """
    sources = [graph.producer(each, past_copies) for each in node.inputs]
    for position, source in enumerate(sources):
        if source.op == "Tile" and None in (graph.analysis[source.output].shape or ()):
            graph.hide(node, position)
    sources = [graph.producer(each, past_elementwise) for each in node.inputs]
    if all(is_reshape(graph, each) for each in sources):
        first, second = (
            graph.analysis[graph.origin(each.inputs[0], past_elementwise_and_reshapes)]
            for each in sources
        )
        is_open = (first.shape or ()).count(None) > 1
        if is_open and first.shape == second.shape and first.dims != second.dims:
            graph.hide(node, 0)


def slice_up_to_an_offset(graph: GraphView, node: Node) -> None:
    """Hides a subtraction that computes the end of a slice.

    The converter takes an end of `begin - n` for `begin + n`.
    """
    if graph.producer(node.inputs[2], past_reshapes).op == "Sub":
        graph.hide(node, 2)


def slice_past_the_end(graph: GraphView, node: Node) -> None:
    """Adds a mask to a strided slice whose end may lie beyond its operand.

    The converter writes a strided slice that has no masks as SLICE, which does not clamp. A mask
    for an axis that does not exist means nothing, but keeps the converter from that.
    """
    if any(node.attrs.get(mask) for mask in _MASKS) or not graph.is_filled_with(node.inputs[3], 1):
        return
    dims, ends = graph.dims(node.inputs[0]), graph.array(node.inputs[2])
    pairs = zip(() if ends is None else ends, dims, strict=False)
    if any(not isinstance(dim, int) or end > dim for end, dim in pairs):
        node.attrs["end_mask"] = 1 << len(dims)


def elements_stacked_again(graph: GraphView, node: Node) -> None:
    """Hides a vector from a slice whose element is stacked again.

    The converter takes a stack of a vector's first elements for the whole vector.
    """
    last = graph.producer(node.inputs[-1], past_copies)
    if len(node.inputs) not in (3, 4) or not is_reshape(graph, last):
        return
    element = graph.producer(last.inputs[0], past_reshapes)
    if element.op in ("Slice", "StridedSlice"):
        dims = graph.dims(element.inputs[0])
        if len(dims) == 1 and dims != graph.dims(node.output):
            graph.hide(element, 0)
