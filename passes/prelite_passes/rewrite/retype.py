"""Making the attributes and declarations that repeat a value's type agree with it again."""

from prelite_passes.ir import Function, Node, ShapeAttr
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.opcodes import CONTROL_FLOW


def restate_shapes(node: Node, *, always: bool = False) -> None:
    """Update the attributes that list the node's result shapes.

    With `always`, the node gets `_output_shapes` even if it had none.
    """
    shapes = tuple(ShapeAttr(value.type.shape) for value in node.outputs)
    if node.op != ARGUMENT and (always or "_output_shapes" in node.attrs):
        node.attrs["_output_shapes"] = shapes
    if node.op in CONTROL_FLOW and node.attrs.get("output_shapes"):
        node.attrs["output_shapes"] = shapes


def restate_results(function: Function) -> None:
    for result, value in zip(function.results, function.body.results, strict=False):
        if result.type.dtype != value.type.dtype and value.type.dtype is not None:
            result.type = value.type
