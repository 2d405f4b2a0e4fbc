"""TFLite Micro, for microcontrollers."""

from prelite_passes.ops.tfl import named
from prelite_passes.targets import conditions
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


def _without_types(ops: str, *types: str) -> Row:
    return Row(Support.REFUSED, named(ops), "has no {type} kernel for {ops}", frozenset(types))


MICRO = RuntimeTable(
    name="micro",
    label="Micro",
    backend="Micro",
    has_kernel=KERNELS.__contains__,
    custom_ops=frozenset({"CIRCULAR_BUFFER", "TFLite_Detection_PostProcess"}),
    rows=(
        _without_types("gather", "bool", "quantized int16"),
        _without_types("select_v2", "bool", "int32"),
        _without_types("unpack", "bool"),
        Row(
            Support.REFUSED,
            named("conv_2d depthwise_conv_2d fully_connected svdf transpose_conv") | _LSTM,
            "has no kernel for {ops} with quantized weights and float activations",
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
            _LSTM,
            "has no kernel for {ops} with diagonal recurrent weights",
            when=conditions.has_diagonal_weights,
        ),
        Row(
            Support.WRONG,
            _LSTM,
            "with CMSIS-NN drops an initial state of {ops} that is not zero",
            frozenset({"quantized int8"}),
            conditions.starts_from_other_than_zero,
        ),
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
