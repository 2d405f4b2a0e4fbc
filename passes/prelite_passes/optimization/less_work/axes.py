"""The axes along which an op treats each position apart from the others."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from prelite_passes.ir import Node, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.facts import Dim, Symbol
from prelite_passes.ops.families import BROADCASTING_IN_BOTH_DIALECTS, REDUCTIONS, UNARY
from prelite_passes.ops.tfl import counterparts_of, named
from prelite_passes.optimization.editing import Editor

Axes = dict[int, int]
"""Maps the position of an operand to one of its axes.

An operand that is not listed is read whole.
"""

ELEMENTWISE = frozenset(
    {*counterparts_of(UNARY), *BROADCASTING_IN_BOTH_DIALECTS}
    | named("dequantize gelu hard_swish prelu quantize relu_0_to_1 relu_n1_to_1")
)
RESHAPES = named("expand_dims reshape squeeze")
CONVOLUTIONS = named("conv_2d depthwise_conv_2d")
LAYERS = CONVOLUTIONS | {"tfl.fully_connected"}
RESIZES = named("resize_bilinear resize_nearest_neighbor")
_ALONG_THE_LAST_AXIS = named("l2_normalization log_softmax softmax")
_BY_SAMPLE = named("average_pool_2d conv_3d depth_to_space max_pool_2d space_to_depth") | RESIZES


def operand_axes(editor: Editor, node: Node, axis: int) -> Axes | None:
    """Return the axis of each operand that corresponds to `axis` of the node's result.

    Position n of the result must depend only on position n of those axes. If the op mixes
    positions, the result is None.
    """
    rule = _RULES.get(node.op)
    axes = rule(editor, node, axis) if rule else None
    size = editor.dims(node.output)[axis]
    sizes = (editor.dims(node.inputs[at])[each:][:1] for at, each in (axes or {}).items())
    return axes if all(each == (size,) for each in sizes) else None


def numbers_in(value: Value) -> list[int] | None:
    array = tensors.stored_array(value)
    return None if array is None else list(array.ravel().tolist())


def _broadcast(editor: Editor, node: Node, axis: int, operands: Sequence[Value] = ()) -> Axes:
    dims, axes = editor.dims(node.output), {}
    for position, value in enumerate(operands or node.inputs):
        own = editor.dims(value)
        at = axis - len(dims) + len(own)
        if at >= 0 and (own[at] != 1 or dims[axis] == 1):
            axes[position] = at
    return axes


def _select(editor: Editor, node: Node, axis: int) -> Axes | None:
    """Treat SELECT as broadcasting, unless its condition has a lower rank.

    Such a condition picks along the first axis.
    """
    is_plain = len(editor.dims(node.inputs[0])) == len(editor.dims(node.output))
    return _broadcast(editor, node, axis) if is_plain else None


def _product(dims: Sequence[Dim]) -> tuple[int, Counter[Dim]]:
    known = math.prod(dim for dim in dims if isinstance(dim, int))
    return known, Counter(dim for dim in dims if isinstance(dim, Symbol))


def _reshape(editor: Editor, node: Node, axis: int) -> Axes | None:
    old, new = editor.dims(node.inputs[0]), editor.dims(node.output)
    for at in (at for at, dim in enumerate(old) if dim == new[axis]):
        if _product(old[:at]) == _product(new[:axis]) or _product(old[at:]) == _product(new[axis:]):
            return {0: at}
    return None


def _transpose(editor: Editor, node: Node, axis: int) -> Axes | None:
    order = numbers_in(node.inputs[1])
    return {0: order[axis] % len(order)} if order else None


def _reduction(editor: Editor, node: Node, axis: int) -> Axes | None:
    rank = len(editor.dims(node.inputs[0]))
    if (listed := numbers_in(node.inputs[1])) is None or not rank:
        return None
    kept = [each for each in range(rank) if each not in listed and each - rank not in listed]
    if node.attrs.get("keep_dims"):
        return {0: axis} if axis in kept else None
    return {0: kept[axis]}


def _output_channels(node: Node) -> Axes:
    return {1: 0, 2: 0} if tensors.operand(node, 2) else {1: 0}


def _dense(editor: Editor, node: Node, axis: int) -> Axes | None:
    x, weights, result = (editor.dims(each) for each in (*node.inputs[:2], node.output))
    if node.attrs.get("weights_format", "DEFAULT") != "DEFAULT":
        return None
    if axis == len(result) - 1:
        return _output_channels(node)
    return {0: axis} if len(x) == len(result) and x[-1] == weights[-1] else None


def _convolution(editor: Editor, node: Node, axis: int) -> Axes | None:
    x, weights = map(editor.dims, node.inputs[:2])
    if axis == 3:
        return _output_channels(node) if node.op == "tfl.conv_2d" and x[3] == weights[3] else None
    is_apart = not axis or (weights[axis] == 1 and node.attrs.get(stride_option(axis)) == 1)
    return {0: axis} if is_apart else None


def is_pointwise(editor: Editor, node: Node) -> bool:
    """Whether the node is a dense layer or a 1x1 convolution that keeps all sizes but the last."""
    if node.op not in LAYERS or not editor.is_movable(node):
        return False
    axes = range(len(editor.dims(node.output)) - 1)
    return bool(axes) and all(operand_axes(editor, node, axis) == {0: axis} for axis in axes)


def stride_option(axis: int) -> str:
    return "stride_h" if axis == 1 else "stride_w"


def _matrix_product(editor: Editor, node: Node, axis: int) -> Axes:
    rank = len(editor.dims(node.output))
    if axis < rank - 2:
        return _broadcast(editor, node, axis)
    side = axis - rank + 2
    is_adjoint = bool(node.attrs.get(("adj_x", "adj_y")[side]))
    return {side: len(editor.dims(node.inputs[side])) - 2 + (side ^ is_adjoint)}


def _join(editor: Editor, node: Node, axis: int) -> Axes | None:
    joined = node.attrs.get("axis", 0) % len(editor.dims(node.output))
    at = axis - (node.op == "tfl.pack" and axis > joined)
    return None if axis == joined else dict.fromkeys(range(len(node.inputs)), at)


def _pad(editor: Editor, node: Node, axis: int) -> Axes | None:
    amounts = numbers_in(node.inputs[1])
    return {0: axis} if amounts and not any(amounts[2 * axis : 2 * axis + 2]) else None


def _tile(editor: Editor, node: Node, axis: int) -> Axes | None:
    counts = numbers_in(node.inputs[1])
    return {0: axis} if counts and counts[axis] == 1 else None


def _gather(editor: Editor, node: Node, axis: int) -> Axes | None:
    table, indices = map(editor.dims, node.inputs)
    if node.attrs.get("batch_dims") or not table:
        return None
    at = node.attrs.get("axis", 0) % len(table)
    if at <= axis < at + len(indices):
        return {1: axis - at}
    return {0: axis if axis < at else axis - len(indices) + 1}


def _but_the_last(editor: Editor, node: Node, axis: int) -> Axes | None:
    return {0: axis} if axis < len(editor.dims(node.output)) - 1 else None


_RULES: dict[str, Callable[[Editor, Node, int], Axes | None]] = {
    **dict.fromkeys(ELEMENTWISE, _broadcast),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(counterparts_of({*REDUCTIONS, "ArgMax", "ArgMin"}), _reduction),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(_ALONG_THE_LAST_AXIS, _but_the_last),
    **dict.fromkeys(_BY_SAMPLE, lambda editor, node, axis: None if axis else {0: 0}),
    **dict.fromkeys(named("concatenation pack"), _join),
    **dict.fromkeys(named("mirror_pad pad padv2"), _pad),
    "tfl.batch_matmul": _matrix_product,
    "tfl.broadcast_to": lambda editor, node, axis: _broadcast(editor, node, axis, node.inputs[:1]),
    "tfl.fully_connected": _dense,
    "tfl.gather": _gather,
    "tfl.select": _select,
    "tfl.tile": _tile,
    "tfl.transpose": _transpose,
}
