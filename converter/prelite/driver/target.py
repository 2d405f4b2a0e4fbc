"""The runtime and the number format that a file is made for, and what they rule out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from prelite.driver.preparation import InputSpec
from prelite.runtimes.litert import RUNTIMES
from prelite.verification.comparison import TOLERANCE
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.recurrent.manifest import Manifest

LIMITS = {"dynamic": 0.05, "float16": 0.01, "int8": 0.1, "int16x8": 0.05}
"""For each mode, the error that verification allows on outputs of size up to 1."""

_CALIBRATED = ("int8", "int16x8")


@dataclass(frozen=True)
class Target:
    runtime: str = "interpreter"
    quantize: str | None = None
    quantize_io: bool = False
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.runtime not in RUNTIMES:
            hint = f"the runtimes are {', '.join(RUNTIMES)}"
            raise UsageError(f"'{self.runtime}' is no runtime", hint=hint)
        if self.quantize is not None and self.quantize not in LIMITS:
            hint = f"the modes are {', '.join(LIMITS)}"
            raise UsageError(f"'{self.quantize}' is no mode of quantization", hint=hint)
        if self.quantize_io and not self.is_calibrated:
            raise UsageError("--quantize-io needs --quantize int8 or int16x8")
        if self.quantize_io and (self.runtime, self.quantize) == ("compiled", "int16x8"):
            message = "CompiledModel's Python API has no int16 buffers to verify with"
            raise UsageError(message, hint="leave out --quantize-io, or use --quantize int8")
        if self.tolerance is not None and not 0 < self.tolerance < math.inf:
            raise UsageError(f"the tolerance must be a positive number, not {self.tolerance}")
        if self.runtime == "micro" and self.quantize and not self.is_calibrated:
            message = f"Micro has no kernels for {self.quantize} weights"
            raise UsageError(message, hint="use --quantize int8 or int16x8")
        if self.runtime == "micro" and not find_spec("tflite_micro"):
            hint = "run: pip install 'prelite[micro]'"
            raise PreliteError("--runtime micro needs the tflite-micro package", hint=hint)

    @property
    def is_calibrated(self) -> bool:
        return self.quantize in _CALIBRATED

    @property
    def limit(self) -> float:
        return self.tolerance or LIMITS.get(self.quantize or "", TOLERANCE)

    @property
    def no_fusion(self) -> str:
        """Why no LSTM can be the fused op, if that is so."""
        if self.runtime == "compiled":
            return "CompiledModel refuses the fused op's variable tensors"
        if self.quantize == "int16x8":
            return "int16x8 is written as a loop"
        return ""

    def objection(self, manifest: Manifest) -> str:
        """Why these fused ops will not do after all, if that is so."""
        if all(layer.hidden and layer.cell for layer in manifest.layers):
            return ""
        if self.is_calibrated:  # The quantizer would give the cell 8 bits, and the kernel reads 16.
            return "the model computes an initial state, which the integer fused op cannot take"
        if self.runtime == "micro":
            return "the model computes an initial state, and handing it over needs ops Micro lacks"
        return ""

    def check_inputs(self, signatures: Mapping[str, Mapping[str, InputSpec]]) -> None:
        if self.runtime != "micro":
            return
        for specs in signatures.values():
            for name, spec in specs.items():
                if spec.shape is None or None in spec.shape:
                    only_batch = spec.shape is not None and None not in spec.shape[1:]
                    raise PreliteError(
                        f"Micro needs static shapes, and that of the input '{name}' is open",
                        hint=f"give --batch-size 1{'' if only_batch else ' and --input-shape'}",
                    )
        if len(signatures) > 1:
            raise PreliteError(
                f"Micro runs one signature, and the model has {', '.join(signatures)}",
                hint="choose one with --signature",
            )
