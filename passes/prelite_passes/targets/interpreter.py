"""LiteRT's interpreter, with XNNPACK."""

from prelite_passes.ir import Node
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ops.tfl import named
from prelite_passes.targets.conditions import has_int32_bias, is_hybrid
from prelite_passes.targets.element_types import only_quantized, only_types, without_types
from prelite_passes.targets.table import Row, RuntimeTable, Support

_STABLEHLO_KERNELS = named(
    "stablehlo_add stablehlo_and stablehlo_case stablehlo_composite stablehlo_gather "
    "stablehlo_maximum stablehlo_minimum stablehlo_multiply stablehlo_pad stablehlo_reduce_window "
    "stablehlo_rng_bit_generator stablehlo_scatter stablehlo_shift_left"
)
_WITHOUT_KERNEL = named("call concat_embeddings delegate placeholder_for_greater_op_codes")
_KERNEL_TYPES = {
    "bool": "logical_and logical_not logical_or reduce_all reduce_any",
    "float32": "ceil cos floor l2_pool_2d round sin square",
    "float32 int8": "elu",
    "float32 int8 int16": "batch_matmul exp log rsqrt sqrt",
    "float32 int8 int16 int32": "abs floor_div",
    "float32 int8 int16 int32 int64": "floor_mod neg",
    "float32 int8 int16 int32 int64 uint8": """
        add greater greater_equal less less_equal maximum mean minimum mul pack reduce_max
        reduce_min reduce_prod split split_v sub sum
    """,
    "float32 int8 int16 int32 uint8": "div quantize",
    "float32 int8 int16 int32 uint8 bool": "resize_nearest_neighbor unpack",
    "float32 int8 int16 uint8": """
        average_pool_2d conv_2d depthwise_conv_2d fully_connected gelu leaky_relu logistic
        max_pool_2d prelu relu relu6 resize_bilinear softmax tanh transpose_conv
    """,
    "float32 int8 int32": "squared_difference",
    "float32 int8 int32 int64 uint8": "depth_to_space space_to_depth",
    "float32 int8 int32 uint8 bool": "arg_max arg_min",
    "float32 int8 uint8": "hard_swish l2_normalization log_softmax relu_0_to_1 relu_n1_to_1",
    "float32 int32": "add_n pow sign",
    "float32 int32 int64": "cumsum zeros_like",
    "int8 int16 uint8": "dequantize",
}
_REFUSED_WITHOUT_SCALE = {
    "int8": "abs squared_difference",
    "int8 int16": "log rsqrt softmax sqrt",
    "int8 int16 uint8": "conv_2d depthwise_conv_2d fully_connected logistic sub transpose_conv",
    "int8 uint8": """
        add equal greater greater_equal l2_normalization less less_equal log_softmax not_equal
    """,
    "int16": "tanh",
}
_WRONG_WITHOUT_SCALE = {
    "int8 int16 uint8": "div relu relu6 sum",
    "int8 uint8": "mul",
    "int16": "not_equal",
}
_CUSTOM_OPS = """
    AudioSpectrogram Convolution2DTransposeBias Mfcc NumericVerify TFLite_Detection_PostProcess
"""
_SLOWER_THAN_A_LOOP = "runs a quantized loop faster than {ops}"
_ONLY_FLOATS_IN_XNNPACK = named(
    "abs average_pool_2d exp gelu hard_swish log maximum minimum prelu relu relu6 relu_n1_to_1 "
    "rsqrt softmax sqrt squared_difference"
)
_SLOWER_THAN_FLOATS = (
    "leaves this form of {ops} to a plain kernel, and gives the float one to XNNPACK"
)
_INT8 = frozenset({"quantized int8"})


def _has_kernel(op: str) -> bool:
    is_stablehlo = op.startswith("tfl.stablehlo_")
    return op in _STABLEHLO_KERNELS if is_stablehlo else op not in _WITHOUT_KERNEL


def _has_right_zero_point(node: Node) -> bool:
    quantization = node.inputs[1].type.quantization
    return bool(quantization and quantization.zero_points.any())


INTERPRETER = RuntimeTable(
    name="interpreter",
    label="LiteRT",
    backend="XNNPACK",
    has_kernel=_has_kernel,
    custom_ops=frozenset(_CUSTOM_OPS.split()),
    rows=(
        *only_types(_KERNEL_TYPES),
        *only_quantized(Support.REFUSED, _REFUSED_WITHOUT_SCALE),
        *only_quantized(Support.WRONG, _WRONG_WITHOUT_SCALE),
        without_types("reduce_prod", "quantized uint8"),
        Row(
            Support.REFUSED,
            named("depthwise_conv_2d"),
            "has no {type} kernel for {ops} with an int32 bias",
            frozenset({"quantized int16"}),
            has_int32_bias,
        ),
        Row(Support.SLOW, _ONLY_FLOATS_IN_XNNPACK, _SLOWER_THAN_FLOATS, _INT8),
        Row(Support.SLOW, named("batch_matmul"), _SLOWER_THAN_FLOATS, _INT8, _has_right_zero_point),
        Row(Support.SLOW, named("depthwise_conv_2d"), _SLOWER_THAN_FLOATS, when=is_hybrid),
        Row(Support.SLOW, frozenset({opcodes.FUSED_LSTM}), _SLOWER_THAN_A_LOOP, _INT8),
        Row(Support.SLOW, frozenset({opcodes.FUSED_LSTM}), _SLOWER_THAN_A_LOOP, when=is_hybrid),
    ),
    modes=("dynamic", "float16", "int4", "int8", "int16x8"),
)
