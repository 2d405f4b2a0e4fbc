"""Keras 2's layer norm, which is written as a batch norm whose channels are the rows."""

from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import is_plain
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import Edit, each_node, edit_functions
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import numbers_in
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import require
from prelite_passes.targets import Target

_OTHER = "it is another formula"


def _ends_a_norm(node: Node) -> bool:
    back = node.inputs[0].node if node.op == "tfl.reshape" else node
    is_turned = back is not node and back.op == "tfl.transpose"
    return is_turned and back.inputs[0].node.op == "tfl.add"


@rewrites_graph(
    because="a norm along the last axis needs no transposes, and lets a slice move past it"
)
def layer_norm_without_transposes(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    if not target.table.has_xnnpack:  # `legalize` has its own form of this norm for float16.
        return 0
    return edit_functions(module, context, target, budget, *each_node(_ends_a_norm, _along_rows))


def _operands(value: Value, op: str) -> list[Value]:
    require(value.node.op == f"tfl.{op}" and is_plain(value.node), _OTHER)
    return value.node.inputs


def _by_row(value: Value) -> Value:
    """Return the value before any reshapes that only add or drop leading axes of size 1."""
    while value.node.op == "tfl.reshape":
        shapes = (each.type.shape for each in (value, value.node.inputs[0]))
        require(all(each and set(each[:-1]) <= {1} for each in shapes), _OTHER)
        value = value.node.inputs[0]
    return value


def _is_filled(value: Value, number: float) -> bool:
    array = tensors.float_array(value.node.inputs[1] if value.node.op == "tfl.fill" else value)
    return array is not None and bool((array == number).all())


def _averaged(value: Value) -> Value:
    x, axes = _operands(value, "mean")
    require(numbers_in(axes) == [0, 1, 2], _OTHER)
    return x


def _along_rows(edit: Edit, node: Node) -> None:
    """Rewrite Keras 2's layer norm as a norm along the last axis.

    The pattern is `t * gain + (0 - mean * gain)`, where `t` has the shape [1, size, 1, rows].
    """
    editor = edit.editor
    total, back = _operands(node.inputs[0], "transpose")
    product, shift = _operands(total, "add")
    turned, gain = _operands(product, "mul")
    rows, order = _operands(turned, "transpose")
    require((numbers_in(order), numbers_in(back)) == ([0, 2, 3, 1], [0, 3, 1, 2]), _OTHER)
    zeros, offset = map(_by_row, _operands(_by_row(shift), "sub"))
    mean, same_gain = map(_by_row, _operands(offset, "mul"))
    require(_is_filled(zeros, 0) and (gain := _by_row(gain)) is same_gain, _OTHER)
    if gain.node.op == "tfl.mul":
        ones, gain = _operands(gain, "mul")
        require(_is_filled(ones, 1), _OTHER)
    variance, epsilon = _operands(_operands(gain, "rsqrt")[0], "add")
    deviations = _operands(_averaged(variance), "squared_difference")
    require(_averaged(mean) is turned and deviations == [turned, mean], _OTHER)
    require(editor.dims(epsilon) == () and tensors.is_constant(epsilon), _OTHER)
    x, (first, _, size, last) = _operands(rows, "reshape")[0], editor.dims(rows)
    dims = editor.dims(x)
    require((first, last, dims[-1:], editor.dims(node.output)) == (1, 1, (size,), dims), _OTHER)
    b = edit.before(node, total.node)
    centre = b.mean(b.wrap(x), len(dims) - 1, keep=True)
    spread = b.mean(b.op("tfl.squared_difference", x, centre), len(dims) - 1, keep=True)
    edit.replace(node.output, (b.wrap(x) - centre) * b.op("tfl.rsqrt", spread + epsilon))
