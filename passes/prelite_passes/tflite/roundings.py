"""Repairing the QUANTIZE and DEQUANTIZE with which the converter rounds floats."""

from prelite_passes.ir import Module, Rewriter, Type
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import FLOAT32


def restore_dequantizes(module: Module) -> None:
    """Insert a DEQUANTIZE wherever a dense layer in floats reads a QUANTIZE directly.

    The converter can drop the one that was there.
    """
    for function in module.functions:
        with Rewriter(module, function) as rewriter:
            for node in function.body.nodes:
                if node.op != "tfl.fully_connected" or not tensors.is_float(node.output):
                    continue
                if (x := node.inputs[0]).node.op == opcodes.QUANTIZE:
                    name, type = rewriter.names.fresh(x.node.name), Type(FLOAT32, x.type.shape)
                    node.inputs[0] = tensors.new_operator(opcodes.DEQUANTIZE, name, [x], type)
                    tensors.set_fields(node.inputs[0], shape=tensors.fields_of(x).get("shape"))
                    rewriter.before(node).nodes.append(node.inputs[0].node)
