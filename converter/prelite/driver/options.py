"""The options of a conversion, which are validated when they are created."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from numbers import Integral
from typing import Any, Self

import numpy as np

from prelite.formats.tflite.releases import release_table
from prelite.formats.word_lists import Tokenizer, WordList, read_labels, read_vocabulary
from prelite.verification.quantized import NOISE_LIMITS
from prelite_passes.cleanup.input_shapes import MAX_SIZE, NO_SHAPES, InputShapes
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.quantization.modes import CALIBRATED_MODES
from prelite_passes.quantization.pixels import Normalization
from prelite_passes.recurrent.forms import AUTO, FASTEST, Forms
from prelite_passes.targets import RUNTIMES, Runtime, RuntimeTable

CustomObjects = Mapping[str, Any] | str | os.PathLike[str] | None
PerChannel = float | Sequence[float] | None

_RELEASE = re.compile(r"\d+\.\d+(\.\d+)?", re.ASCII)
_PORT_TYPES = {"int8": ("int8", "uint8"), "int16x8": ("int16",)}


@dataclass(frozen=True)
class Options:
    batch_size: int | None = None
    input_shapes: InputShapes = NO_SHAPES
    signatures: tuple[str, ...] = ()
    """The signatures to convert. If none is named, all are converted."""
    feeds: tuple[str, ...] = ()
    fetches: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    custom_objects: str | Mapping[str, Any] | None = None
    """The user's own Keras classes by name, or the Python file or module that defines them."""
    forms: Forms = AUTO
    streaming: bool = False
    state: str = "ports"
    runtime: Runtime = "interpreter"
    quantize: str | None = None
    io_type: str = "float32"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """The model wants `(pixel - mean) / std`. Each is empty, one number or one for each channel."""
    sample_rate: int | None = None
    metadata: bool = False
    labels: tuple[str, ...] = ()
    vocabulary: Tokenizer | None = None
    int32_ids: bool = False
    """Whether the source is to take its ids as int32, because the file to verify does."""
    keep_float: tuple[str, ...] = ("auto",)
    allow_custom_ops: bool = False
    allow_flex: bool = False
    keep_composites: bool = False
    oldest_runtime: str | None = None
    """The oldest release of TFLite that has to run the file, such as 2.14."""
    optimize: bool = True
    strip: bool = False
    verify: bool = True
    tolerance: float | None = None
    trust: bool = False
    no_fusion: str = ""
    """The reason why no LSTM may be fused. Metadata or an earlier attempt sets it."""
    opens_xla_modules: bool = True
    """Whether StableHLO is translated. It is not if an earlier attempt has failed with that."""
    skipped_rewrites: tuple[str, ...] = ()
    """The rewrites for speed that an earlier attempt has failed with."""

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
        quantize_io: bool = False,
        io_type: str | None = None,
        keep_float: str | Sequence[str] = "auto",
        mean: PerChannel = None,
        std: PerChannel = None,
        metadata: bool = False,
        labels: WordList | None = None,
        vocabulary: WordList | None = None,
        **fields: Any,
    ) -> Self:
        """Make the options from the keywords of the public functions."""
        if quantize_io and fields.get("quantize") not in CALIBRATED_MODES:
            raise UsageError("--quantize-io needs --quantize int8 or int16x8")
        if quantize_io and io_type is None:
            io_type = _PORT_TYPES[fields["quantize"]][0]
        options = cls(
            metadata=metadata or labels is not None or vocabulary is not None,
            labels=() if labels is None else read_labels(labels),
            vocabulary=None if vocabulary is None else read_vocabulary(vocabulary),
            io_type=io_type or "float32",
            mean=_numbers("--mean", mean),
            std=_numbers("--std", std),
            keep_float=_names(keep_float) or ("auto",),
            input_shapes=InputShapes.of(input_shapes),
            signatures=_names(signatures),
            feeds=_names(feeds),
            fetches=_names(fetches),
            tags=_names(tags.split(",") if isinstance(tags, str) else tags),
            custom_objects=os.fspath(custom_objects)
            if isinstance(custom_objects, os.PathLike)
            else custom_objects,
            forms=Forms.parse(recurrent, also=(FASTEST,) if may_time else ()),
            **fields,
        )
        if options.is_for_mediapipe and "fused" not in options.forms:
            return replace(options, no_fusion="the file has metadata, and MediaPipe refuses the op")
        return options

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise UsageError(f"the batch size must be at least 1, not {self.batch_size}")
        if self.batch_size is not None and self.batch_size > MAX_SIZE:
            raise UsageError(f"the batch size must be from 1 to {MAX_SIZE}, not {self.batch_size}")
        if self.state not in ("ports", "variables"):
            raise UsageError(f"--state is ports or variables, not '{self.state}'")
        if self.state == "variables" and not self.streaming:
            raise UsageError("--state variables needs --streaming")
        if self.runtime not in RUNTIMES:
            hint = f"the runtimes are {', '.join(RUNTIMES)}"
            raise UsageError(f"unknown --runtime value '{self.runtime}'", hint=hint)
        if self.quantize is not None and self.quantize not in NOISE_LIMITS:
            hint = f"the modes are {', '.join(NOISE_LIMITS)}"
            raise UsageError(f"unknown --quantize value '{self.quantize}'", hint=hint)
        if self.io_type not in ("float32", "int8", "uint8", "int16"):
            hint = "the types are float32, int8, uint8 and int16"
            raise UsageError(f"unknown --io-type value '{self.io_type}'", hint=hint)
        if self.quantize:  # Without it, a source that is quantized already may set the mode.
            self.check_port_type()
        self._check_preprocessing()
        release = self.oldest_runtime
        if release is not None and not (isinstance(release, str) and _RELEASE.fullmatch(release)):
            raise UsageError(f'--oldest-runtime takes a version such as "2.14", not {release!r}')
        if self.keep_float != ("auto",) and self.quantize in (None, "float16"):
            raise UsageError("--keep-float needs --quantize dynamic, int4, int8 or int16x8")
        if "none" in self.keep_float and len(self.keep_float) > 1:
            raise UsageError("--keep-float none cannot be combined with other values")
        if message := self.table.refused_port_types.get(self.io_type):
            raise UsageError(message, hint="leave the ports float, or use --quantize int8")
        if self.tolerance is not None and not 0 < self.tolerance < math.inf:
            raise UsageError(f"the tolerance must be a positive number, not {self.tolerance}")
        for table in self.tables:
            if self.quantize and self.quantize not in table.modes:
                message = f"{table.label} has no kernels for {self.quantize} weights"
                raise UsageError(message, hint=f"use --quantize {' or '.join(table.modes)}")
        if (package := self.table.package) and not find_spec(package[0]):
            message = f"--runtime {self.runtime} needs the {package[0].replace('_', '-')} package"
            raise PreliteError(message, hint=package[1])

    def check_port_type(self) -> None:
        if self.io_type not in ("float32", *_PORT_TYPES.get(self.quantize or "", ("uint8",))):
            hint = "--quantize int8 takes int8 and uint8 ports, and int16x8 takes int16"
            raise UsageError(f"--io-type {self.io_type} does not fit this mode", hint=hint)

    def _check_preprocessing(self) -> None:
        if any(each <= 0 for each in self.std):
            raise UsageError(f"--std must be positive, not {min(self.std):g}")
        if len({len(self.mean), len(self.std)} - {0, 1}) > 1:
            raise UsageError(f"--mean has {len(self.mean)} numbers, and --std {len(self.std)}")
        rate = self.sample_rate
        if rate is not None and not (isinstance(rate, Integral) and 0 < rate <= MAX_SIZE):
            raise UsageError(f"--sample-rate must be a positive whole number, not {rate}")

    def check_apply_to_tflite(self) -> None:
        """Refuse the flags that need a TensorFlow graph, for a source that is a TFLite file."""
        given = {
            "--batch-size": self.batch_size,
            "--input-shape": self.input_shapes.entries,
            "--feed": self.feeds,
            "--fetch": self.fetches,
            "--tags": self.tags,
            "--custom-objects": self.custom_objects,
            "--recurrent": self.forms != AUTO,
            "--streaming": self.streaming,
            "--keep-composites": self.keep_composites,
        }
        if flag := next((flag for flag, value in given.items() if value), None):
            hint = "leave it out, or give the model that the file was converted from"
            raise UsageError(
                f"{flag} needs a TensorFlow model, and this is a TFLite file", hint=hint
            )

    @property
    def table(self) -> RuntimeTable:
        """The table of what the chosen runtime supports."""
        return RUNTIMES[self.runtime]

    @property
    def is_for_mediapipe(self) -> bool:
        """Whether the file has to suit MediaPipe, which runs no streams and no files for Micro."""
        return self.metadata and not (self.table.has_arena or self.streaming)

    @property
    def oldest_release(self) -> RuntimeTable | None:
        return release_table(self.oldest_runtime) if self.oldest_runtime else None

    @property
    def tables(self) -> list[RuntimeTable]:
        """The tables of the runtime and of the oldest release. The file has to satisfy each."""
        return [table for table in (self.table, self.oldest_release) if table]

    @property
    def is_calibrated(self) -> bool:
        return self.quantize in CALIBRATED_MODES

    @property
    def normalization(self) -> Normalization | None:
        """The model's mean and std, or None if neither flag is given."""
        is_given = self.mean or self.std
        return Normalization(self.mean or (0.0,), self.std or (1.0,)) if is_given else None


def _numbers(flag: str, given: PerChannel) -> tuple[float, ...]:
    try:
        numbers = np.ravel(np.array(() if given is None else given, float))
    except (TypeError, ValueError):
        raise UsageError(f"{flag} takes numbers, not {given!r}") from None
    if not (abs(numbers) <= np.finfo(np.float32).max).all():
        raise UsageError(f"{flag} takes finite numbers, not {given}")
    return tuple(numbers.tolist())


def _names(given: Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given or ()))
