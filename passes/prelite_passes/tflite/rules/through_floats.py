"""Quantized ops that a runtime which computes them in floats takes only as float ops."""

from prelite_passes.ir import Type
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.ops.tfl import is_quantized, named
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed
from prelite_passes.tflite.lacking import legalizes

_OPS = """
    arg_min batch_matmul fully_connected l2_normalization leaky_relu log_softmax prelu relu_0_to_1
    softmax
"""


@legalizes(
    *sorted(named(_OPS)),
    because="the other rules have no scales for the tensors that they add",
    only_if=lambda target, node: (
        target.table.computes_in_float16
        and is_quantized(node)
        and not target.table.takes_node(node)
    ),
    examples=[
        example(fixed(2, 5), op="tfl.l2_normalization", quantize="int8", absolute=0.02),
        example(fixed(2, 4), 1, op="tfl.arg_min", output_type=INT32, quantize="int8"),
    ],
    last=True,
)
def in_floats(
    b: TfliteBuilder, *operands: Expr | None, fused_activation_function: str | None, beta: float
) -> Expr:
    node = b.node
    floats = (
        b.op(opcodes.DEQUANTIZE, x) if x is not None and x.value.type.quantization else x
        for x in operands
    )
    scaled = node.output.type.with_shape(None)
    (y,) = b.same_op(*floats, to=Type(FLOAT32) if scaled.quantization else scaled)
    return b.op(opcodes.QUANTIZE, y, to=scaled) if scaled.quantization else y
