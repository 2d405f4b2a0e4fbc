"""TFLite Micro, for microcontrollers."""

from prelite_passes.ops.tfl import named
from prelite_passes.targets import cmsis_nn, conditions
from prelite_passes.targets.element_types import only_quantized, only_types, without_types
from prelite_passes.targets.ranks import above_rank
from prelite_passes.targets.refused_forms import has_int64
from prelite_passes.targets.table import Row, RuntimeTable, Support

KERNELS = named(
    """
    abs add add_n arg_max arg_min assign_variable average_pool_2d batch_matmul batch_to_space_nd
    broadcast_args broadcast_to call_once cast ceil concatenation conv_2d cos cumsum depth_to_space
    depthwise_conv_2d dequantize div dynamic_update_slice elu embedding_lookup equal exp expand_dims
    fill floor floor_div floor_mod fully_connected gather gather_nd greater greater_equal hard_swish
    if l2_normalization l2_pool_2d leaky_relu less less_equal log log_softmax logical_and
    logical_not logical_or logistic max_pool_2d maximum mean minimum mirror_pad mul neg not_equal
    pack pad padv2 prelu quantize read_variable reduce_all reduce_max reduce_min relu relu6 reshape
    resize_bilinear resize_nearest_neighbor reverse_v2 round rsqrt select_v2 shape sin slice softmax
    space_to_batch_nd space_to_depth split split_v sqrt square squared_difference squeeze
    strided_slice sub sum svdf tanh transpose transpose_conv unidirectional_sequence_lstm unpack
    var_handle while zeros_like
    """
)
_LSTM = named("unidirectional_sequence_lstm")
_KERNEL_TYPES = {
    "bool": "logical_not reduce_all",
    "float32": "ceil cos exp floor floor_div floor_mod l2_pool_2d log neg round sin sqrt square",
    "float32 int8": """
        add_n arg_max arg_min batch_to_space_nd cumsum depth_to_space elu embedding_lookup gather
        gather_nd hard_swish l2_normalization log_softmax mirror_pad reduce_max reduce_min
        resize_bilinear space_to_batch_nd space_to_depth
    """,
    "float32 int8 int16": """
        abs average_pool_2d batch_matmul conv_2d depthwise_conv_2d expand_dims fully_connected
        leaky_relu logistic max_pool_2d mean prelu relu relu6 resize_nearest_neighbor rsqrt
        select_v2 softmax sum tanh transpose transpose_conv
    """,
    "float32 int8 int16 int32": """
        add dynamic_update_slice mul pad padv2 split split_v squared_difference sub unpack
    """,
    "float32 int8 int16 int32 bool": "cast slice strided_slice",
    "float32 int8 int16 int32 int64": "greater maximum minimum pack",
    "float32 int8 int16 int32 int64 bool": "concatenation",
    "float32 int8 int16 int32 uint8": "quantize",
    "float32 int8 int32": "div fill",
    "float32 int8 int32 int64": "greater_equal less less_equal zeros_like",
    "float32 int8 int32 int64 bool": "equal not_equal",
    "int8 int16 uint8": "dequantize",
}
_REFUSED_WITHOUT_SCALE = {
    "int8": """
        abs add_n cumsum equal greater greater_equal less less_equal log_softmax not_equal rsqrt
    """,
    "int8 int16": """
        add conv_2d depthwise_conv_2d fully_connected logistic softmax squared_difference sub
        transpose_conv
    """,
    "int16": "tanh",
}
_WRONG_WITHOUT_SCALE = {
    "int8": "div",
    "int8 int16": "mul relu relu6 sum",
}
_CUSTOM_OPS = """
    CIRCULAR_BUFFER SignalDelay SignalEnergy SignalFftAutoScale SignalFilterBank SignalFilterBankLog
    SignalFilterBankSpectralSubtraction SignalFilterBankSquareRoot SignalFramer SignalIrfft
    SignalOverlapAdd SignalPCAN SignalRfft SignalStacker SignalWindow TFLM_DECODE
    TFLite_Detection_PostProcess
"""

MICRO = RuntimeTable(
    name="micro",
    label="Micro",
    backend="Micro",
    has_kernel=KERNELS.__contains__,
    custom_ops=frozenset(_CUSTOM_OPS.split()),
    rows=(
        *only_types(_KERNEL_TYPES),
        *only_quantized(Support.REFUSED, _REFUSED_WITHOUT_SCALE),
        *only_quantized(Support.WRONG, _WRONG_WITHOUT_SCALE),
        without_types("dequantize", "float16"),
        without_types("expand_dims gather reshape slice squeeze strided_slice", "string"),
        Row(
            Support.WRONG,
            named("greater"),
            "miscomputes {ops} on {type}",
            frozenset({"int16", "quantized int16"}),
        ),
        Row(
            Support.WRONG,
            named("depthwise_conv_2d transpose_conv"),
            "miscomputes {ops} on {type} with an int32 bias",
            frozenset({"quantized int16"}),
            conditions.has_int32_bias,
        ),
        Row(
            Support.REFUSED,
            named("batch_matmul"),
            "needs operands of one type in {ops}",
            when=conditions.has_operands_of_two_types,
        ),
        Row(
            Support.REFUSED,
            named("prelu"),
            "needs int8 slopes in a quantized {ops}",
            when=conditions.has_int16_weights,
        ),
        Row(
            Support.REFUSED,
            named("conv_2d depthwise_conv_2d fully_connected svdf transpose_conv"),
            "has no kernel for {ops} with quantized weights and float activations",
            when=conditions.is_hybrid,
        ),
        Row(
            Support.WRONG,
            _LSTM,
            "miscomputes {ops} with quantized weights and float activations",
            when=conditions.is_hybrid,
        ),
        Row(
            Support.REFUSED,
            named("strided_slice"),
            "needs constant bounds in {ops}",
            when=conditions.has_computed_bounds,
        ),
        Row(
            Support.REFUSED,
            named(
                "broadcast_to expand_dims fill pad padv2 resize_bilinear resize_nearest_neighbor "
                "transpose"
            ),
            "needs constant sizes in {ops}",
            when=conditions.has_computed_sizes,
        ),
        Row(
            Support.REFUSED,
            _LSTM,
            "has no kernel for {ops} with diagonal recurrent weights",
            when=conditions.has_diagonal_weights,
        ),
        Row(
            Support.REFUSED,
            _LSTM,
            "has no kernel for {ops} with peepholes, a projection or layer normalization",
            when=conditions.has_lstm_extensions,
        ),
        above_rank(4, named("l2_normalization prelu strided_slice")),
        above_rank(5, named("batch_matmul broadcast_to pad padv2 slice transpose")),
        above_rank(6, named("concatenation reverse_v2")),
        Row(
            Support.REFUSED,
            named("arg_max arg_min cast gather"),
            "takes no int64 tensor in {ops}, which is what argmax gives by default",
            when=has_int64,
        ),
        *cmsis_nn.ROWS,
    ),
    modes=("int8", "int16x8"),
    takes_open_shapes=False,
    resizes_cheaply=False,
    takes_several_signatures=False,
    takes_computed_lstm_states=False,
    has_arena=True,
    package=(
        "tflite_micro",
        "on Linux for x86, the one system that has it, run: pip install 'prelite[micro]'",
    ),
)
