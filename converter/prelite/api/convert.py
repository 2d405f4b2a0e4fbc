"""From a TensorFlow model to a verified TFLite file."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from prelite.common.calls import Call, Tensors
from prelite.driver import fastest
from prelite.driver.deployment import with_deployment
from prelite.driver.preparation import InputSpec, Prepared, prepare_for_converter
from prelite.driver.report import Input, Report, Signature
from prelite.driver.target import Target
from prelite.formats.sources import Model, as_saved_model
from prelite.quantization.calibration import quantize as quantize_to_integers
from prelite.runtimes.litert import LITERT
from prelite.tflite import flatbuffer
from prelite.tflite.finish import finish
from prelite.verification import verify as verifier
from prelite.verification.inputs import input_series
from prelite.verification.reference import Source
from prelite.verification.samples import Data, Samples, read_arrays
from prelite.verification.streams import Pieces
from prelite.verification.verify import Verification
from prelite.workers.process import TENSORFLOW
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.recurrent.forms import Forms

_FLEX = "Flex"
_VERIFIED_SAMPLES = 16


@dataclass(frozen=True)
class Conversion:
    """The bytes of a TFLite file, and the report on it."""

    content: bytes = field(repr=False)
    report: Report


def convert(
    model: Model,
    *,
    batch_size: int | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    signatures: Sequence[str] | None = None,
    recurrent: str = "auto",
    streaming: bool = False,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    allow_custom_ops: bool = False,
    allow_flex: bool = False,
    quantize: str | None = None,
    calibration: Data | None = None,
    quantize_io: bool = False,
    tolerance: float | None = None,
    runtime: str = "interpreter",
    verify: bool = True,
    trust: bool = False,
    progress: Callable[[str], object] = lambda stage: None,
) -> Conversion:
    """Convert the model at a path, or a Keras model, a `tf.Module` or a function.

    The options are those of `prelite convert`; `progress` is told each stage as it begins. Raises
    `PreliteError` if the model does not convert, or if the result does not match it.
    """
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"the batch size must be at least 1, not {batch_size}")
    target = Target(runtime, quantize, quantize_io, tolerance)
    if target.is_calibrated and calibration is None:
        hint = "give --calibration DATA.npz, with one array of samples for each input"
        raise UsageError(f"--quantize {quantize} needs calibration data", hint=hint)
    arrays = None if calibration is None else read_arrays(calibration)
    job = _Job(
        target,
        arrays,
        progress,
        preparation={
            "trust": trust,
            "batch_size": batch_size,
            "input_shapes": input_shapes or {},
            "signatures": [signatures] if isinstance(signatures, str) else signatures,
            "streaming": ("blocks" if runtime == "interpreter" else "steps")
            if streaming
            else "off",
        },
        allowed={"allow_custom_ops": allow_custom_ops, "allow_flex": allow_flex},
    )
    Forms.parse(recurrent, also=(fastest.FASTEST,))  # Wrong usage should not wait for TensorFlow.
    TENSORFLOW.start()
    if verify:
        LITERT.start()
    with tempfile.TemporaryDirectory(prefix="prelite-") as folder:
        scratch, choice = Path(folder), None
        if fastest.asks_for_fastest(recurrent):
            model = as_saved_model(model, scratch, feeds, fetches).origin.folder
            feeds = fetches = ()
            choice = fastest.choose(recurrent, runtime, partial(job.trial, model, scratch))
            recurrent = choice.recurrent
        built = job.build(model, scratch, recurrent, feeds, fetches)
        outcome = Verification("skipped", notes=["verification was turned off"])
        if verify:
            outcome = job.verify(built)
    report = _report(built.model, len(built.content), built.prepared, outcome)
    report = replace(report, advice=fastest.advice(report.layers, recurrent))
    if choice:
        report = replace(report, timings=choice.timings, reproduce=choice.flags)
    return Conversion(built.content, with_deployment(report, built.content, target))


@dataclass(frozen=True)
class _Built:
    prepared: Prepared
    pieces: Pieces
    samples: Samples | None
    model: schema.ModelT
    content: bytes


@dataclass(frozen=True)
class _Job:
    """What stays the same from one attempt at a model to the next."""

    target: Target
    arrays: Tensors | None
    progress: Callable[[str], object]
    preparation: Mapping[str, Any]
    allowed: Mapping[str, bool]

    def build(
        self,
        model: Model,
        scratch: Path,
        recurrent: str,
        feeds: Sequence[str] = (),
        fetches: Sequence[str] = (),
    ) -> _Built:
        target = self.target

        def prepare(no_fusion: str) -> Prepared:
            options = {
                "recurrent": recurrent,
                "feeds": feeds,
                "fetches": fetches,
                **self.preparation,
            }
            folder = Path(tempfile.mkdtemp(dir=scratch))
            return prepare_for_converter(model, folder, no_fusion=no_fusion, **options)

        self.progress("preparing")
        prepared = prepare(target.no_fusion)
        if reason := target.objection(prepared.manifest):
            prepared = prepare(reason)
        own = {k: specs for k, specs in prepared.signatures.items() if k not in prepared.aliases}
        target.check_inputs(own)
        pieces = Pieces(prepared.signatures, prepared.streams)
        samples = Samples.fit(self.arrays, pieces.whole_signatures()) if self.arrays else None

        self.progress("converting")
        converted = TENSORFLOW.call(
            "converter.convert",
            prepared.folder,
            prepared.tags,
            list(own),
            op_homes=prepared.op_homes,
            quantize=target.quantize,
            **self.allowed,
        )
        if target.quantize and samples and target.is_calibrated:
            self.progress("calibrating")
            series = (pieces.split(calls) for calls in samples if calls[0].signature in own)
            converted = quantize_to_integers(
                converted,
                prepared.manifest,
                series,
                target.quantize,
                quantize_io=target.quantize_io,
            )
        result = flatbuffer.parse(finish(converted, prepared.manifest))
        _name_signatures(result, prepared)
        return _Built(prepared, pieces, samples, result, flatbuffer.serialize(result))

    def verify(self, built: _Built) -> Verification:
        self.progress("verifying")
        return verifier.verify(
            built.content,
            Source(built.prepared.source, built.prepared.tags),
            built.pieces.whole_signatures(),
            stand_in=_stand_in(built.prepared),
            pieces=built.pieces,
            runtime=self.target.runtime,
            tolerance=self.target.limit,
            given=built.samples.spread(_VERIFIED_SAMPLES) if built.samples else None,
        )

    def trial(self, model: Model, scratch: Path, recurrent: str) -> fastest.Trial:
        built = self.build(model, scratch, recurrent)
        calls = [
            Call(name, next(input_series(specs))[0])
            for name, specs in built.prepared.signatures.items()
            if name not in built.prepared.aliases
        ]
        return fastest.Trial(built.content, built.prepared.remarks.layers, calls)


def _stand_in(prepared: Prepared) -> Source:
    return Source(prepared.whole_folder or prepared.folder, prepared.tags, prepared.aliases)


def _name_signatures(result: schema.ModelT, prepared: Prepared) -> None:
    written = flatbuffer.output_names(result).keys() | prepared.aliases.keys()
    if lost := prepared.signatures.keys() - written:
        raise PreliteError(
            f"the TFLite converter left out the signature {', '.join(sorted(lost))}",
            hint="choose the others with --signature",
        )
    flatbuffer.add_aliases(result, prepared.aliases)


def _report(result: schema.ModelT, size: int, prepared: Prepared, outcome: Verification) -> Report:
    builtin, custom = (sorted(counts.items()) for counts in flatbuffer.count_ops(result))
    outputs = flatbuffer.output_names(result)
    return Report(
        size=size,
        signatures={
            name: Signature(
                _inputs(specs),
                outputs[name],
                prepared.aliases.get(name),
                prepared.streams.get(name),
            )
            for name, specs in prepared.signatures.items()
        },
        builtin_ops=dict(builtin),
        flex_ops={op.removeprefix(_FLEX): n for op, n in custom if op.startswith(_FLEX)},
        custom_ops={op: n for op, n in custom if not op.startswith(_FLEX)},
        layers=prepared.remarks.layers,
        counts=dict(prepared.remarks.counts),
        remarks=prepared.remarks.entries,
        verification=outcome,
    )


def _inputs(specs: Mapping[str, InputSpec]) -> dict[str, Input]:
    return {
        name: Input("string" if spec.dtype.kind == "O" else spec.dtype.name, spec.shape)
        for name, spec in specs.items()
    }
