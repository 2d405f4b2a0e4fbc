"""What each of LiteRT's integer kernels demands of its tensors' scales."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from prelite_passes.ops.tfl import named
from prelite_passes.quantization.encoding import Encoding


class Scaling(Enum):
    FREE = auto()
    """Each operand and each result may have a scale of its own."""
    SAME_AS_INPUT = auto()
    """The result keeps the scale of the operand."""
    SAME_AS_OUTPUT = auto()
    """All operands must have the scale of the result."""
    WEIGHTED = auto()
    """It has constant weights, with a scale for each channel, and a bias."""
    LSTM = auto()
    LOOP = auto()


@dataclass(frozen=True)
class Kernel:
    scaling: Scaling
    has_int16: bool = True
    channel_axis: int = 0
    """The axis of its weights along which its output channels lie."""
    weight_rank: int = 4
    data_position: int = 0
    """Where a weighted op has its input. The weights are always its second operand."""
    bias_position: int = 2
    fixed_result: Mapping[str, Encoding] = field(default_factory=dict)
    """By integer type, the encoding that its result must have."""
    saturates_at: float | None = None
    """In 8 bits, an operand beyond this magnitude gives the same result as this one."""


def _fixed(*encodings: Encoding) -> dict[str, Encoding]:
    return {each.dtype: each for each in encodings}


_FROM_0_TO_1 = _fixed(Encoding("int8", 1 / 256, -128), Encoding("int16", 2**-15))
_FROM_MINUS_1_TO_1 = _fixed(Encoding("int8", 1 / 128), Encoding("int16", 2**-15))
_GROUPS = {
    "fully_connected": Kernel(Scaling.WEIGHTED, weight_rank=2),
    "conv_2d": Kernel(Scaling.WEIGHTED),
    "depthwise_conv_2d": Kernel(Scaling.WEIGHTED, channel_axis=3),
    "transpose_conv": Kernel(Scaling.WEIGHTED, data_position=2, bias_position=3),
    "unidirectional_sequence_lstm": Kernel(Scaling.LSTM, has_int16=False),
    "while": Kernel(Scaling.LOOP),
    "logistic": Kernel(Scaling.FREE, fixed_result=_FROM_0_TO_1, saturates_at=6.5),
    "tanh": Kernel(Scaling.FREE, fixed_result=_FROM_MINUS_1_TO_1, saturates_at=3.25),
    "softmax": Kernel(Scaling.FREE, fixed_result=_FROM_0_TO_1),
    "l2_normalization": Kernel(Scaling.FREE, has_int16=False, fixed_result=_FROM_MINUS_1_TO_1),
    "log_softmax": Kernel(
        Scaling.FREE, has_int16=False, fixed_result=_fixed(Encoding("int8", 1 / 16, 127))
    ),
    "add batch_matmul leaky_relu mean mul relu relu6 sub": Kernel(Scaling.FREE),
    "abs arg_max arg_min gelu hard_swish prelu rsqrt squared_difference sum": Kernel(
        Scaling.FREE, has_int16=False
    ),
    "average_pool_2d expand_dims gather max_pool_2d mirror_pad pad reduce_max reduce_min reshape "
    "resize_bilinear resize_nearest_neighbor shape slice split split_v squeeze strided_slice "
    "transpose unpack": Kernel(Scaling.SAME_AS_INPUT),
    "batch_to_space_nd broadcast_to depth_to_space reverse_v2 space_to_batch_nd space_to_depth "
    "tile": Kernel(Scaling.SAME_AS_INPUT, has_int16=False),
    "concatenation dynamic_update_slice maximum minimum pack select select_v2": Kernel(
        Scaling.SAME_AS_OUTPUT
    ),
}
KERNELS = {op: kernel for names, kernel in _GROUPS.items() for op in sorted(named(names))}
WEIGHTED = {op: kernel for op, kernel in KERNELS.items() if kernel.scaling == Scaling.WEIGHTED}
