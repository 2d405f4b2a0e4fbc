"""Keeping LiteRT from computing an op in the memory of its operand."""

from prelite_passes.ir import Module, Type
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import INT32
from prelite_passes.ops.tfl import named

_IN_PLACE = named("add div dynamic_update_slice mul softmax sub")


def preserve_operands(module: Module) -> None:
    """Put a SHAPE after each op that may run in place, as a second reader of its operands.

    TensorFlow's calibrator reads an op's operands again after the op has run. Without this, the
    range of `x` in `x * 1000` would cover that of the product.
    """
    for function in module.functions:
        nodes, function.body.nodes = function.body.nodes, []
        for node in nodes:
            function.body.nodes.append(node)
            for value in dict.fromkeys(node.inputs) if node.op in _IN_PLACE else ():
                if tensors.is_float(value) and value.node.op not in opcodes.PSEUDO_OPS:
                    name, type = f"{node.name}/reader", Type(INT32, (len(value.type.shape or ()),))
                    reader = tensors.new_operator("tfl.shape", name, [value], type, out_type=INT32)
                    function.body.nodes.append(reader.node)
