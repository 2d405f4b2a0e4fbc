"""What each runtime takes. No other code compares a runtime's name: it asks these tables."""

from dataclasses import dataclass
from typing import Literal

from prelite_passes.ir import DType
from prelite_passes.ops.tfl import BY_COUNTERPART
from prelite_passes.targets.compiled import COMPILED
from prelite_passes.targets.gpu import GPU
from prelite_passes.targets.interpreter import INTERPRETER
from prelite_passes.targets.micro import MICRO
from prelite_passes.targets.table import Condition, RuntimeTable

__all__ = ["DEFAULT_TARGET", "MAX_RANK", "RUNTIMES", "Runtime", "RuntimeTable", "Target"]

Runtime = Literal["interpreter", "compiled", "micro", "gpu"]
RUNTIMES = {table.name: table for table in (INTERPRETER, COMPILED, MICRO, GPU)}

MAX_RANK = 5
"""Most kernels or XNNPACK refuse a tensor of a higher rank."""

_CONVERTED_TO = BY_COUNTERPART | {
    "Erf": "tfl.gelu",
    "RFFT": "tfl.rfft2d",
}
"""For an op of TensorFlow's, the op that the converter makes of it."""


@dataclass(frozen=True)
class Target:
    """The runtime that a file is made for, and whether it will compute in integers."""

    runtime: str = INTERPRETER.name
    integers: bool = False
    """Activations will be quantized, so a rule should not spend ops on a float's last bits."""

    @property
    def table(self) -> RuntimeTable:
        return RUNTIMES[self.runtime]

    def lacks(self, op: str, dtype: DType | None = None, given: Condition | None = None) -> bool:
        """Whether the runtime refuses this op of either dialect, or gets it wrong."""
        converted = _CONVERTED_TO.get(op, op)
        return "." in converted and not self.table.takes(converted, dtype, given)


DEFAULT_TARGET = Target()
