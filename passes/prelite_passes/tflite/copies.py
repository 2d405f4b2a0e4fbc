"""Giving a function's result a tensor of its own."""

from collections.abc import Iterable

from prelite_passes.ir import Function, Node, Type, Value
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import BOOL, INT32

_TYPES_OF_MAXIMUM = ("float32", "int32", "int64", "uint8", "int8", "int16")


def has_elementwise_copy(value: Value) -> bool:
    """Whether the value's type can be copied by an elementwise op.

    Such a copy gets memory of the usual kind.
    """
    return str(value.type.dtype) in ("bool", *_TYPES_OF_MAXIMUM)


def is_copy(node: Node) -> bool:
    """Whether the node has one of the ops that make elementwise copies.

    The runtime never computes these ops before the graph runs, whatever their operands are.
    """
    return node.op in ("tfl.maximum", "tfl.logical_or")


def copy_results(function: Function, positions: Iterable[int]) -> int:
    """Make the function return a copy at each of these positions, and count the copies.

    The copies become the function's last ops.
    """
    names, count = Names(node.name for node in function.body.nodes), 0
    for position in positions:
        nodes = _copy(function.body.results[position], names)
        function.body.nodes += nodes
        function.body.results[position], count = nodes[-1].output, count + 1
    return count


def _copy(value: Value, names: Names) -> list[Node]:
    name, before = names.fresh("prelite/copy"), []
    op, other = "tfl.logical_or" if value.type.dtype == BOOL else "tfl.maximum", value
    if not has_elementwise_copy(value):
        sizes = Type(INT32, (None if value.type.shape is None else len(value.type.shape),))
        shape = names.fresh("prelite/shape")
        other = tensors.new_operator("tfl.shape", shape, [value], sizes, out_type=INT32)
        op, before = "tfl.reshape", [other.node]
    copy = tensors.new_operator(op, name, [value, other], value.type)
    tensors.set_fields(copy, shape=tensors.fields_of(value).get("shape"))
    return [*before, copy.node]
