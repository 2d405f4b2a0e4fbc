"""What a conversion did, for people and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from prelite.driver.fastest import Timing
from prelite.verification.verify import Verification
from prelite_passes.ir.module import Stream
from prelite_passes.pipeline.remarks import Layer, Remark

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Input:
    dtype: str
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Input]
    outputs: list[str]
    alias_of: str | None
    stream: Stream | None = None


@dataclass(frozen=True)
class Quantization:
    mode: str
    float_ops: dict[str, int]
    """For a calibrated mode, the ops that still work on floats."""
    ports: dict[str, dict[str, tuple[float, int]]]
    """For each signature, the scale and zero point of each quantized input and output."""


@dataclass(frozen=True)
class Micro:
    arena_size: int
    ops: list[str]


@dataclass(frozen=True)
class Report:
    size: int
    signatures: dict[str, Signature]
    builtin_ops: dict[str, int]
    flex_ops: dict[str, int]
    custom_ops: dict[str, int]
    layers: Sequence[Layer]
    counts: dict[str, int]
    remarks: Sequence[Remark]
    verification: Verification
    runtime: str = "interpreter"
    quantization: Quantization | None = None
    micro: Micro | None = None
    timings: Sequence[Timing] = ()
    reproduce: Sequence[str] = ()
    """The flags that make the choice of `fastest` again."""
    advice: Sequence[str] = ()

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"
