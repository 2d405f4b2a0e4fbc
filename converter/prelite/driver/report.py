"""The report on a conversion, and its JSON form."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from prelite.driver.fastest import Timing
from prelite.formats.tflite.c_source import Micro
from prelite.quantization.search import LayerError
from prelite.verification.result import Verification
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
    layers: Sequence[LayerError] = ()
    """The layers, sorted by quantization error with the largest first."""
    remedies: Sequence[str] = ()
    weight_share: float | None = None
    """The fraction of the weights that are quantized, or None if the file has no weights."""


@dataclass(frozen=True)
class Deployment:
    min_runtime_version: str | None
    outside_xnnpack: dict[str, int] | None
    """The ops that XNNPACK does not take, or None if LiteRT cannot load the file."""
    runtimes: dict[str, str | None] = field(default_factory=dict)
    """For each runtime, None if it takes the whole file, and otherwise why it does not."""
    cpu_share: float | None = None
    """With `--runtime gpu`, an estimate of the fraction of the work that stays on the CPU."""
    helpful_flags: dict[str, str] = field(default_factory=dict)
    """For each other runtime, the flags that may help. Its reason in `runtimes` names them too."""


@dataclass(frozen=True)
class Blocker:
    message: str
    where: str
    hint: str


@dataclass(frozen=True)
class Report:
    """After a failure, the fields that are not known are None or empty."""

    size: int | None = None
    signatures: dict[str, Signature] = field(default_factory=dict)
    builtin_ops: dict[str, int] = field(default_factory=dict)
    flex_ops: dict[str, int] = field(default_factory=dict)
    custom_ops: dict[str, int] = field(default_factory=dict)
    layers: Sequence[Layer] = ()
    counts: dict[str, int] = field(default_factory=dict)
    remarks: Sequence[Remark] = ()
    verification: Verification = field(default_factory=lambda: Verification("skipped"))
    runtime: str = "interpreter"
    quantization: Quantization | None = None
    micro: Micro | None = None
    timings: Sequence[Timing] = ()
    reproduce: Sequence[str] = ()
    """The flags that repeat what `--recurrent fastest` chose, without timing anything."""
    advice: Sequence[str] = ()
    blockers: Sequence[Blocker] = ()
    deployment: Deployment | None = None
    rewrites: dict[str, int] = field(default_factory=dict)
    """How often each rewrite for speed was applied."""

    def to_json(self) -> str:
        return as_json(self)


def as_json(result: Report | Verification) -> str:
    fields = asdict(result, dict_factory=_as_object)
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2) + "\n"


def _as_object(fields: Sequence[tuple[str, object]]) -> dict[str, object]:
    """Make a JSON object, without `helpful_flags`, which the reasons already contain."""
    return {name: _finite(value) for name, value in fields if name != "helpful_flags"}


def _finite(value: object) -> object:
    """Replace infinity by None, since JSON cannot represent it."""
    return None if value == math.inf else value
