"""What each of LiteRT's integer kernels asks of its tensors."""

from dataclasses import dataclass
from typing import Literal

from ai_edge_litert import schema_py_generated as schema

from prelite.quantization.numbers import Encoding


@dataclass(frozen=True)
class Kernel:
    kind: Literal["rescales", "moves", "joins", "weighs", "lstm", "loop"]
    """One that moves values keeps its operand's encoding, and one that joins needs its result's."""
    versions: tuple[int, int | None]
    """Of the op for 8 and for 16 bits, if it has that."""
    channels: int = 0
    """The axis of its weights along which the results lie."""
    fixed: tuple[Encoding, Encoding] | None = None
    """The encoding that its result must have."""
    saturates: float | None = None
    """Beyond this, in 8 bits, its operand makes no difference."""


_UNIT = Encoding("int8", 1 / 256, -128), Encoding("int16", 2**-15)
_SIGNED_UNIT = Encoding("int8", 1 / 128), _UNIT[1]
_BY_NAME = {
    "FULLY_CONNECTED": Kernel("weighs", (12, 12)),
    "CONV_2D": Kernel("weighs", (3, 4)),
    "DEPTHWISE_CONV_2D": Kernel("weighs", (3, 5), channels=3),
    "TRANSPOSE_CONV": Kernel("weighs", (3, 3)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Kernel("lstm", (1, None)),
    "WHILE": Kernel("loop", (1, 1)),
    "LOGISTIC": Kernel("rescales", (2, 3), fixed=_UNIT, saturates=6.5),
    "TANH": Kernel("rescales", (2, 3), fixed=_SIGNED_UNIT, saturates=3.25),
    "SOFTMAX": Kernel("rescales", (2, 3), fixed=_UNIT),
    "L2_NORMALIZATION": Kernel("rescales", (2, None), fixed=_SIGNED_UNIT),
    "LOG_SOFTMAX": Kernel("rescales", (2, None), fixed=(Encoding("int8", 1 / 16, 127),) * 2),
    **dict.fromkeys(("ADD", "MUL"), Kernel("rescales", (2, 4))),
    **dict.fromkeys(("SUB", "MEAN", "BATCH_MATMUL", "RELU", "RELU6"), Kernel("rescales", (2, 3))),
    "LEAKY_RELU": Kernel("rescales", (1, 2)),
    **dict.fromkeys(("HARD_SWISH", "PRELU"), Kernel("rescales", (1, None))),
    **dict.fromkeys(
        ("SUM", "SQUARED_DIFFERENCE", "RSQRT", "GELU", "ABS", "ARG_MAX", "ARG_MIN"),
        Kernel("rescales", (2, None)),
    ),
    **dict.fromkeys(("RESHAPE", "EXPAND_DIMS", "SQUEEZE", "SHAPE"), Kernel("moves", (1, 1))),
    **dict.fromkeys(("GATHER", "SLICE", "SPLIT", "UNPACK"), Kernel("moves", (2, 4))),
    **dict.fromkeys(("TRANSPOSE", "STRIDED_SLICE"), Kernel("moves", (2, 5))),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), Kernel("moves", (2, 4))),
    **dict.fromkeys(
        ("MAX_POOL_2D", "AVERAGE_POOL_2D", "PAD", "REDUCE_MAX", "REDUCE_MIN", "MIRROR_PAD"),
        Kernel("moves", (2, 3)),
    ),
    **dict.fromkeys(
        ("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"),
        Kernel("moves", (2, None)),
    ),
    "SPLIT_V": Kernel("moves", (2, 2)),
    **dict.fromkeys(("REVERSE_V2", "TILE", "BROADCAST_TO"), Kernel("moves", (3, None))),
    "CONCATENATION": Kernel("joins", (2, 3)),
    **dict.fromkeys(("PACK", "MAXIMUM", "MINIMUM"), Kernel("joins", (2, 4))),
    "SELECT": Kernel("joins", (2, 2)),
    "SELECT_V2": Kernel("joins", (1, 1)),
    "DYNAMIC_UPDATE_SLICE": Kernel("joins", (1, 4)),
}
KERNELS = {getattr(schema.BuiltinOperator, name): kernel for name, kernel in _BY_NAME.items()}
NO_INT16_ON_MICRO = tuple(
    getattr(schema.BuiltinOperator, name) for name in ("GATHER", "WHILE", "DYNAMIC_UPDATE_SLICE")
)
"""Its GATHER takes no int16, so a loop there reads and writes its sequences as floats."""
