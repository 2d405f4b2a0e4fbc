"""The ops that the GPU back end has, and the forms of them that it refuses."""

from prelite_passes.ops.tfl import named
from prelite_passes.targets.table import Row

KERNELS = named(
    """
    abs add arg_max average_pool_2d batch_matmul broadcast_to cast ceil concatenation conv_2d cos
    cumsum depth_to_space depthwise_conv_2d dequantize div dynamic_update_slice elu embedding_lookup
    equal exp floor floor_div floor_mod fully_connected gather gelu greater greater_equal hard_swish
    leaky_relu less less_equal log logical_and logical_not logical_or logistic max_pool_2d maximum
    mean minimum mirror_pad mul neg not_equal one_hot pack pad padv2 pow prelu quantize reduce_max
    reduce_min reduce_prod relu relu6 reshape resize_bilinear resize_nearest_neighbor reverse_v2
    round rsqrt select select_v2 sign sin slice softmax space_to_depth split split_v sqrt square
    squared_difference strided_slice sub sum tanh tile topk_v2 transpose transpose_conv unpack
    """
)
ROWS: tuple[Row, ...] = ()
