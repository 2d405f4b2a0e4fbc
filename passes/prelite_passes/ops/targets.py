"""What a file is made for, and what each runtime takes."""

from dataclasses import dataclass
from typing import Literal

from prelite_passes.ir import DType
from prelite_passes.ir.types import BOOL, INT32

Runtime = Literal["interpreter", "compiled", "micro"]

MAX_RANK = 5
"""Beyond it, most kernels or XNNPACK refuse a tensor."""

_SMALL = ("int8", "uint8", "int16", "uint16")
_ARITHMETIC = (
    *("Add", "AddV2", "AddN", "Sub", "Mul", "Div", "FloorDiv", "FloorMod", "Neg", "Abs", "Square"),
    *("Maximum", "Minimum", "Sign", "Sum", "Prod", "Max", "Min", "Cumsum", "SquaredDifference"),
    *("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"),
)
LACKING_TYPES = dict.fromkeys(_ARITHMETIC, _SMALL)
"""By op, the integer types that LiteRT has no kernel for, or takes to be quantized."""
LACKING_ON_MICRO = frozenset({"Any", "OneHot", "Pow", "RFFT", "Select", "Sign", "Tile", "Erf"})
"""Of the ops that the interpreter takes, those for which a rule has another way."""
_TYPES_ON_MICRO = ("GatherV2", BOOL), ("Unpack", BOOL), ("SelectV2", BOOL), ("SelectV2", INT32)


@dataclass(frozen=True)
class Target:
    runtime: str = "interpreter"
    integers: bool = False
    """Activations will be quantized, so a rule should not spend ops on a float's last bits."""

    def lacks(self, op: str, dtype: DType | None = None) -> bool:
        if self.runtime == "micro" and (op in LACKING_ON_MICRO or (op, dtype) in _TYPES_ON_MICRO):
            return True
        return str(dtype) in LACKING_TYPES.get(op, ())


DEFAULT_TARGET = Target()
