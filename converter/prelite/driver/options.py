"""All that a user can ask of a conversion, checked once."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

from prelite.runtimes.litert import RUNTIMES
from prelite.verification.quantized import NOISE_LIMITS
from prelite_passes.cleanup.input_shapes import MAX_SIZE, NO_SHAPES, InputShapes
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ops.targets import Runtime
from prelite_passes.recurrent.forms import AUTO, FASTEST, Forms

CustomObjects = Mapping[str, Any] | str | os.PathLike[str] | None

_CALIBRATED = ("int8", "int16x8")


@dataclass(frozen=True)
class Options:
    batch_size: int | None = None
    input_shapes: InputShapes = NO_SHAPES
    signatures: tuple[str, ...] = ()
    """Empty for all of them."""
    feeds: tuple[str, ...] = ()
    fetches: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    custom_objects: str | Mapping[str, Any] | None = None
    """Or the file or module that has them."""
    forms: Forms = AUTO
    streaming: bool = False
    runtime: Runtime = "interpreter"
    quantize: str | None = None
    quantize_io: bool = False
    allow_custom_ops: bool = False
    allow_flex: bool = False
    verify: bool = True
    tolerance: float | None = None
    trust: bool = False
    no_fusion: str = ""
    """Why no LSTM may be the fused op. It is set by an earlier attempt, never by the user."""

    @classmethod
    def of(
        cls,
        *,
        input_shapes: Mapping[str, Sequence[int | None]] | None = None,
        signatures: Sequence[str] | None = None,
        feeds: Sequence[str] = (),
        fetches: Sequence[str] = (),
        tags: str | Sequence[str] = (),
        custom_objects: CustomObjects = None,
        recurrent: str = "auto",
        may_time: bool = True,
        **plain: Any,
    ) -> Self:
        """From the keywords of the public functions."""
        return cls(
            input_shapes=InputShapes.of(input_shapes),
            signatures=_names(signatures),
            feeds=_names(feeds),
            fetches=_names(fetches),
            tags=_names(tags.split(",") if isinstance(tags, str) else tags),
            custom_objects=os.fspath(custom_objects)
            if isinstance(custom_objects, os.PathLike)
            else custom_objects,
            forms=Forms.parse(recurrent, also=(FASTEST,) if may_time else ()),
            **plain,
        )

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise UsageError(f"the batch size must be at least 1, not {self.batch_size}")
        if self.batch_size is not None and self.batch_size > MAX_SIZE:
            raise UsageError(f"the batch size must be from 1 to {MAX_SIZE}, not {self.batch_size}")
        if self.runtime not in RUNTIMES:
            hint = f"the runtimes are {', '.join(RUNTIMES)}"
            raise UsageError(f"'{self.runtime}' is no runtime", hint=hint)
        if self.quantize is not None and self.quantize not in NOISE_LIMITS:
            hint = f"the modes are {', '.join(NOISE_LIMITS)}"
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


def _names(given: Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given or ()))
