"""What each of LiteRT's integer kernels demands of its tensors' scales."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from prelite_passes.ops.tfl import named
from prelite_passes.quantization.encoding import Encoding

INTEGER_TYPE = "tfl.integer_type"
"""An attribute that holds the type in which an op is to compute, in a file without floats."""
TABLE = "tfl.table"
"""An attribute that marks the last op of a formula that is to become a table."""


class Scaling(Enum):
    FREE = auto()
    """Each operand and each result may have a scale of its own."""
    SAME_AS_INPUT = auto()
    """The result keeps the scale of the operand."""
    SAME_AS_OUTPUT = auto()
    """All operands must have the scale of the result."""
    WEIGHTED = auto()
    """The op has constant weights, with a scale for each channel, and a bias."""
    COMPARISON = auto()
    """The operands get one scale, and their stored integers are compared."""
    CAST = auto()
    """The op turns plain integers or Booleans into the stored integers of a quantized tensor."""
    LSTM = auto()
    LOOP = auto()


@dataclass(frozen=True)
class Kernel:
    scaling: Scaling
    prefers_float: tuple[str, ...] = ()
    """The types in which the kernel is too coarse, or may fail a call.

    It is used in them only if `plan-integers` has prepared the op.
    """
    channel_axis: int = 0
    """The axis of the op's weights along which its output channels lie."""
    weight_rank: int = 4
    data_position: int = 0
    """Where a weighted op has its input. The weights are always its second operand."""
    bias_position: int = 2
    fixed_result: Mapping[str, Encoding] = field(default_factory=dict)
    """By integer type, the encoding that the op's result must have."""
    saturates_at: float | None = None
    """In 8 bits, an operand beyond this magnitude gives the same result as this one."""


def _fixed(*encodings: Encoding) -> dict[str, Encoding]:
    return {each.dtype: each for each in encodings}


_FROM_0_TO_1 = _fixed(Encoding("int8", 1 / 256, -128), Encoding("int16", 2**-15))
_FROM_MINUS_1_TO_1 = _fixed(Encoding("int8", 1 / 128), Encoding("int16", 2**-15))
_BOTH = "int8", "int16"
_GROUPS = {
    "fully_connected": Kernel(Scaling.WEIGHTED, weight_rank=2),
    "conv_2d": Kernel(Scaling.WEIGHTED),
    "depthwise_conv_2d": Kernel(Scaling.WEIGHTED, channel_axis=3),
    "transpose_conv": Kernel(Scaling.WEIGHTED, data_position=2, bias_position=3),
    "unidirectional_sequence_lstm": Kernel(Scaling.LSTM),
    "while": Kernel(Scaling.LOOP),
    "logistic": Kernel(Scaling.FREE, fixed_result=_FROM_0_TO_1, saturates_at=6.5),
    "tanh": Kernel(Scaling.FREE, fixed_result=_FROM_MINUS_1_TO_1, saturates_at=3.25),
    "softmax": Kernel(Scaling.FREE, fixed_result=_FROM_0_TO_1),
    "l2_normalization": Kernel(Scaling.FREE, fixed_result=_FROM_MINUS_1_TO_1),
    "log_softmax": Kernel(Scaling.FREE, fixed_result=_fixed(Encoding("int8", 1 / 16, 127))),
    "abs add arg_max arg_min batch_matmul hard_swish leaky_relu mean mul relu relu6 sub": Kernel(
        Scaling.FREE
    ),
    "gelu prelu rsqrt squared_difference sum": Kernel(Scaling.FREE, prefers_float=("int16",)),
    "div elu exp log sqrt": Kernel(Scaling.FREE, _BOTH),
    "equal greater greater_equal less less_equal not_equal": Kernel(Scaling.COMPARISON, _BOTH),
    "cast": Kernel(Scaling.CAST, _BOTH),
    "fill gather_nd topk_v2": Kernel(Scaling.SAME_AS_INPUT, _BOTH),
    "padv2": Kernel(Scaling.SAME_AS_OUTPUT, _BOTH),
    "average_pool_2d expand_dims gather max_pool_2d mirror_pad pad reduce_max reduce_min reshape "
    "resize_bilinear resize_nearest_neighbor shape slice split split_v squeeze strided_slice "
    "transpose unpack": Kernel(Scaling.SAME_AS_INPUT),
    "batch_to_space_nd broadcast_to depth_to_space reverse_v2 space_to_batch_nd space_to_depth "
    "tile": Kernel(Scaling.SAME_AS_INPUT),
    "concatenation dynamic_update_slice maximum minimum pack select select_v2": Kernel(
        Scaling.SAME_AS_OUTPUT
    ),
}
KERNELS = {op: kernel for names, kernel in _GROUPS.items() for op in sorted(named(names))}
WEIGHTED = {op: kernel for op, kernel in KERNELS.items() if kernel.scaling == Scaling.WEIGHTED}
