"""`prelite.inspect`: what a model holds, and what converting it would do."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from prelite.driver.conversion import run_conversion
from prelite.driver.deployment import in_words, objections_by_runtime
from prelite.driver.file_attempt import aliases_among
from prelite.driver.options import CustomObjects, Options, PerChannel
from prelite.driver.profiling import LayerProfile, TimedCall, profile_file
from prelite.driver.report import Blocker, Report
from prelite.driver.workspace import Progress, Workspace, open_workspace, quiet
from prelite.formats.sources import Model
from prelite.formats.tflite.model_metadata import descriptions_of_ports
from prelite.formats.tflite.packed_files import packed_file_names
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.versions import min_runtime_version
from prelite.samples import Data, read_arrays
from prelite_passes.analysis import interfaces
from prelite_passes.analysis.fingerprint import equal_signatures
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import DType, Module, Value
from prelite_passes.ir.tfl import metadata, opcodes
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.pipeline.remarks import Layer
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.tflite import summary

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class QuantizedTensor(Tensor):
    """A port of a TFLite file whose integers stand for `scale * (integer - zero_point)`."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    alias_of: str | None


@dataclass(frozen=True)
class FileContents:
    """What a TFLite file holds, and what runs it."""

    size: int
    constant_bytes: dict[str, int]
    """The bytes of constants for each element type. A shared buffer counts for each tensor."""
    builtin_ops: dict[str, int]
    custom_ops: dict[str, int]
    quantization: str | None
    metadata: list[str]
    packed_files: list[str]
    min_runtime_version: str | None
    runtimes: dict[str, str | None]
    """For each runtime, None if it takes the whole file, and otherwise why it does not."""
    port_descriptions: list[str] = field(default_factory=list)
    """What its Model Metadata says of each port."""


@dataclass(frozen=True)
class Inspection:
    signatures: dict[str, Signature]
    twins: dict[str, dict[str, str]]
    """For each interface, the device that each of its functions prefers."""
    composites: list[str]
    layers: Sequence[Layer]
    blockers: list[Blocker]
    file: FileContents | None = None
    """What the file holds if the model is a TFLite file, and otherwise None."""
    profile: list[LayerProfile] | None = None
    """The measured layers, slowest first. It is None without `profile=True`, or without a file."""
    timed_calls: list[TimedCall] = field(default_factory=list)
    report: Report = field(default_factory=Report, repr=False, compare=False)
    """The report of the trial conversion. The JSON leaves it out."""
    profiled: "Inspection | None" = field(default=None, repr=False, compare=False)
    """The inspection of the file that was profiled. The JSON leaves it out."""

    def to_json(self) -> str:
        fields = asdict(self)
        del fields["report"], fields["profiled"]
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2) + "\n"


def inspect(
    model: Model,
    *,
    batch_size: int | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    signatures: Sequence[str] | None = None,
    recurrent: str = "auto",
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    tags: str | Sequence[str] = (),
    custom_objects: CustomObjects = None,
    allow_custom_ops: bool = False,
    allow_flex: bool = False,
    runtime: str = "interpreter",
    trust: bool = False,
    streaming: bool = False,
    inputs: Data | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    sample_rate: int | None = None,
    quantize: str | None = None,
    calibration: Data | None = None,
    keep_float: str | Sequence[str] = "auto",
    optimize: bool = True,
    verify: bool = True,
    profile: bool = False,
    progress: Progress = quiet,
) -> Inspection:
    """Describe the model, and try `convert` with these options to learn what blocks it.

    `profile` measures each layer of the file that `convert` gives. A model that is a TFLite file
    is measured as it is, unless `quantize` is given.
    """
    options = Options.of(
        batch_size=batch_size,
        input_shapes=input_shapes,
        signatures=signatures,
        recurrent=recurrent,
        feeds=feeds,
        fetches=fetches,
        tags=tags,
        custom_objects=custom_objects,
        allow_custom_ops=allow_custom_ops,
        allow_flex=allow_flex,
        runtime=runtime,
        trust=trust,
        mean=mean,
        std=std,
        sample_rate=sample_rate,
        streaming=streaming,
        quantize=quantize,
        keep_float=keep_float,
        optimize=optimize,
        verify=verify,
    )
    arrays = (None if each is None else read_arrays(each) for each in (calibration, inputs))
    with open_workspace(model, options, progress, *arrays) as workspace:
        progress("reading")
        module = workspace.tflite[1] if workspace.is_tflite else workspace.load()
        try:
            conversion = run_conversion(workspace)
            content, report = conversion.content, conversion.report
        except UsageError:
            raise
        except PreliteError as error:
            content, report = b"", error.report
        if workspace.is_tflite:
            result = _inspect_file(*workspace.tflite, list(report.blockers))
            content = content if quantize else workspace.tflite[0]
        else:
            result = _inspect_model(module, report)
        result = replace(result, report=report)
        if not (profile and content):
            return result
        file = _with_profile(content, workspace)
        return replace(result, profile=file.profile, timed_calls=file.timed_calls, profiled=file)


def inspect_converted(
    content: bytes,
    inputs: Data | None,
    mean: PerChannel,
    std: PerChannel,
    sample_rate: int | None,
    progress: Progress,
) -> Inspection:
    """Describe and profile a file that has just been converted, without converting it again."""
    options = Options.of(mean=mean, std=std, sample_rate=sample_rate)
    arrays = None if inputs is None else read_arrays(inputs)
    with open_workspace(content, options, progress, inputs=arrays) as workspace:
        return _with_profile(content, workspace)


def _with_profile(content: bytes, workspace: Workspace) -> Inspection:
    found = profile_file(content, module := read_tflite(content), workspace)
    file = _inspect_file(content, module, [])
    return replace(file, profile=found.layers, timed_calls=found.calls)


def _inspect_model(module: Module, report: Report) -> Inspection:
    composites = sorted(f.name for f in module.functions if interfaces.is_composite(f))
    return Inspection(
        _signatures(module), _twins(module), composites, report.layers, list(report.blockers)
    )


def _inspect_file(content: bytes, module: Module, blockers: list[Blocker]) -> Inspection:
    entries, nodes = entry_points(module), list(opcodes.all_operators(module))
    aliases = aliases_among(entries)
    signatures = {
        name: Signature(_tensors(each.inputs), _tensors(each.outputs), aliases.get(name))
        for name, each in entries.items()
    }
    composites = {n.attrs.get("composite_name", "") for n in nodes if n.op == opcodes.COMPOSITE}
    builtin, custom = summary.count_ops(module)
    constants = summary.constant_bytes(value for node in nodes for value in node.inputs)
    contents = FileContents(
        len(content),
        dict(constants.most_common()),
        dict(sorted(builtin.items())),
        dict(sorted(custom.items())),
        summary.quantization_mode(module),
        [entry["name"] for entry in module.graph.attrs.get(metadata.METADATA, ())],
        packed_file_names(module),
        min_runtime_version(module),
        in_words(objections_by_runtime(module)),
        _port_descriptions(module),
    )
    return Inspection(signatures, {}, sorted(composites), [], blockers, contents)


def _port_descriptions(module: Module) -> list[str]:
    """Return what the Model Metadata says of each port, or a note if it cannot be read.

    A file runs whatever its metadata holds, so damage there does not stop the inspection.
    """
    try:
        return descriptions_of_ports(module)
    except PreliteError:
        return ["the Model Metadata cannot be read"]


def _signatures(module: Module) -> dict[str, Signature]:
    aliases = equal_signatures(module)
    return {
        name: Signature(_tensors(each.inputs), _tensors(each.outputs), aliases.get(name))
        for name, each in module.signatures.items()
    }


def _tensors(values: Mapping[str, Value]) -> dict[str, Tensor]:
    return {name: _tensor(value) for name, value in values.items()}


def _tensor(value: Value) -> Tensor:
    if found := Encoding.of_value(value):
        return QuantizedTensor(_dtype(value), value.type.shape, found.scale, found.zero_point)
    return Tensor(_dtype(value), value.type.shape)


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
