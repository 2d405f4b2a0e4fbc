"""`prelite.inspect`: what a model holds, and what converting it would do."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prelite.api.convert import convert
from prelite.driver.preparation import prepare_for_converter
from prelite.driver.target import Target
from prelite.formats.sources import Model, as_saved_model
from prelite.workers.process import TENSORFLOW
from prelite_passes.analysis import interfaces
from prelite_passes.analysis.fingerprint import equal_signatures
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import DType, Module, Value
from prelite_passes.pipeline.remarks import Layer

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    alias_of: str | None


@dataclass(frozen=True)
class Blocker:
    message: str
    where: str
    hint: str


@dataclass(frozen=True)
class Inspection:
    signatures: dict[str, Signature]
    twins: dict[str, dict[str, str]]
    """For each interface, the device that each of its functions prefers."""
    composites: list[str]
    layers: Sequence[Layer]
    blockers: list[Blocker]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"


def inspect(
    model: Model,
    *,
    batch_size: int | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    signatures: Sequence[str] | None = None,
    recurrent: str = "auto",
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    allow_custom_ops: bool = False,
    allow_flex: bool = False,
    runtime: str = "interpreter",
    trust: bool = False,
    progress: Callable[[str], object] = lambda stage: None,
) -> Inspection:
    """Describe the model, and try `convert` with these options to learn what blocks it."""
    options: dict[str, Any] = {
        "batch_size": batch_size,
        "input_shapes": input_shapes or {},
        "signatures": [signatures] if isinstance(signatures, str) else signatures,
        "recurrent": recurrent,
        "trust": trust,
    }
    layers: Sequence[Layer] = []
    blockers = []
    TENSORFLOW.start()
    with tempfile.TemporaryDirectory(prefix="prelite-") as scratch:
        progress("reading")
        module = as_saved_model(model, Path(scratch), feeds, fetches)
        folder = module.origin.folder
        try:
            layers = convert(
                folder,
                **options,
                allow_custom_ops=allow_custom_ops,
                allow_flex=allow_flex,
                runtime=runtime,
                progress=progress,
            ).report.layers
        except UsageError:
            raise
        except PreliteError as error:
            blockers.append(Blocker(error.message, error.where, error.hint))
            with suppress(PreliteError):  # The passes themselves are what blocks.
                options["no_fusion"] = Target(runtime).no_fusion
                layers = prepare_for_converter(folder, Path(scratch), **options).remarks.layers
        composites = sorted(f.name for f in module.functions if interfaces.is_composite(f))
        return Inspection(_signatures(module), _twins(module), composites, layers, blockers)


def _signatures(module: Module) -> dict[str, Signature]:
    aliases = equal_signatures(module)
    return {
        name: Signature(_tensors(each.inputs), _tensors(each.outputs), aliases.get(name))
        for name, each in module.signatures.items()
    }


def _tensors(values: Mapping[str, Value]) -> dict[str, Tensor]:
    return {name: Tensor(_dtype(value), value.type.shape) for name, value in values.items()}


def _dtype(value: Value) -> str:
    dtype = value.type.dtype
    if not isinstance(dtype, DType) or dtype.numpy is None:
        return str(dtype)
    return "string" if dtype.numpy.kind == "O" else dtype.numpy.name


def _twins(module: Module) -> dict[str, dict[str, str]]:
    twins: dict[str, dict[str, str]] = {}
    for function in sorted(module.functions, key=lambda function: function.name):
        if interfaces.is_implementation(function) and interfaces.kind_of(function) == "inference":
            family = twins.setdefault(interfaces.implemented_api(function) or "", {})
            family[function.name] = interfaces.preferred_device(function) or ""
    return twins
