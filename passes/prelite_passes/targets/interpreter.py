"""LiteRT's interpreter, with XNNPACK."""

from prelite_passes.ir.tfl import opcodes
from prelite_passes.ops.tfl import named
from prelite_passes.targets.conditions import is_hybrid
from prelite_passes.targets.table import Row, RuntimeTable, Support

_STABLEHLO_KERNELS = named(
    "stablehlo_add stablehlo_and stablehlo_case stablehlo_composite stablehlo_gather "
    "stablehlo_maximum stablehlo_minimum stablehlo_multiply stablehlo_pad stablehlo_reduce_window "
    "stablehlo_rng_bit_generator stablehlo_scatter stablehlo_shift_left"
)
_WITHOUT_KERNEL = named("call concat_embeddings delegate placeholder_for_greater_op_codes")
_SLOWER_THAN_A_LOOP = "runs a quantized loop faster than {ops}"


def _has_kernel(op: str) -> bool:
    is_stablehlo = op.startswith("tfl.stablehlo_")
    return op in _STABLEHLO_KERNELS if is_stablehlo else op not in _WITHOUT_KERNEL


INTERPRETER = RuntimeTable(
    name="interpreter",
    label="LiteRT",
    backend="XNNPACK",
    has_kernel=_has_kernel,
    custom_ops=frozenset(
        {"AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess"}
    ),
    rows=(
        Row(
            Support.SLOW,
            frozenset({opcodes.FUSED_LSTM}),
            _SLOWER_THAN_A_LOOP,
            frozenset({"quantized int8"}),
        ),
        Row(Support.SLOW, frozenset({opcodes.FUSED_LSTM}), _SLOWER_THAN_A_LOOP, when=is_hybrid),
    ),
    modes=("dynamic", "float16", "int8", "int16x8"),
)
