"""Convolutions of floats with int8 weights, where rounding the input gains nothing."""

from typing import Any

import numpy as np

from prelite_passes.ir import Node
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, lowers
from prelite_passes.targets import Target
from prelite_passes.targets.conditions import is_hybrid
from prelite_passes.targets.table import Support


def _is_faster_in_floats(target: Target, node: Node) -> bool:
    x, weights = node.inputs[:2]
    if not (is_hybrid(node) and tensors.is_constant(weights) and str(weights.type.dtype) == "int8"):
        return False
    has_groups_of_one = tensors.default_shape(weights)[-1] == 1 < tensors.default_shape(x)[-1]
    return has_groups_of_one or target.table.verdict(node).support == Support.SLOW


def _example(op: str, *shape: int, quantize: str = "dynamic", **options: Any) -> Example:
    random, filters = np.random.default_rng(0), shape[0 if op == "conv_2d" else -1]
    operands = fixed(2, 3, 3, 128), random.normal(0, 0.1, shape), random.normal(size=filters)
    options |= {"stride_h": 1, "stride_w": 1}
    return example(*operands, op=f"tfl.{op}", quantize=quantize, absolute=0.05, **options)


@lowers(
    "tfl.conv_2d",
    "tfl.depthwise_conv_2d",
    because="XNNPACK has no depthwise kernel for floats with int8 weights, and widens weights once",
    only_if=_is_faster_in_floats,
    quantized=True,
    examples=[
        _example("depthwise_conv_2d", 1, 3, 3, 128, depth_multiplier=1),
        _example("conv_2d", 128, 3, 3, 1),
    ],
    counter_examples=[
        _example("conv_2d", 8, 1, 1, 128),
        _example("depthwise_conv_2d", 1, 3, 3, 128, depth_multiplier=1, quantize="int8"),
    ],
)
def depthwise_in_floats(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> list[Expr]:
    return b.same_op(x, b.final(opcodes.DEQUANTIZE, weights)[0], bias)
