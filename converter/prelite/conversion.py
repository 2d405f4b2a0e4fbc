"""From a TensorFlow model to a verified TFLite file."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from prelite.preparation import InputSpec, Prepared, prepare_for_converter
from prelite.report import Input, Report, Signature
from prelite.sources import Model
from prelite.tflite import flatbuffer, verification
from prelite.tflite.calibration import quantize as quantize_to_integers
from prelite.tflite.deployment import with_deployment
from prelite.tflite.finish import finish
from prelite.tflite.pieces import Pieces
from prelite.tflite.runtimes import LITERT
from prelite.tflite.samples import Data, Samples, read_arrays
from prelite.tflite.source import Source
from prelite.tflite.target import Target
from prelite.tflite.verification import Verification
from prelite.worker import TENSORFLOW
from prelite_passes.errors import PreliteError, UsageError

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
    TENSORFLOW.start()
    with tempfile.TemporaryDirectory(prefix="prelite-") as scratch:
        progress("preparing")
        prepare = partial(
            prepare_for_converter,
            model,
            batch_size=batch_size,
            input_shapes=input_shapes or {},
            signatures=[signatures] if isinstance(signatures, str) else signatures,
            recurrent=recurrent,
            streaming=("blocks" if runtime == "interpreter" else "steps") if streaming else "off",
            feeds=feeds,
            fetches=fetches,
        )
        prepared = prepare(Path(scratch), no_fusion=target.no_fusion)
        if reason := target.objection(prepared.manifest):
            prepared = prepare(Path(tempfile.mkdtemp(dir=scratch)), no_fusion=reason)
        target.check_inputs(
            {
                name: specs
                for name, specs in prepared.signatures.items()
                if name not in prepared.aliases
            }
        )
        pieces = Pieces(prepared.signatures, prepared.streams)
        samples = Samples.fit(arrays, pieces.whole_signatures()) if arrays else None

        progress("converting")
        if verify:
            LITERT.start()
        converted = TENSORFLOW.call(
            "converter.convert",
            prepared.folder,
            prepared.tags,
            [name for name in prepared.signatures if name not in prepared.aliases],
            allow_custom_ops=allow_custom_ops,
            allow_flex=allow_flex,
            op_homes=prepared.op_homes,
            quantize=quantize,
        )
        if quantize and samples and target.is_calibrated:
            progress("calibrating")
            own = (
                pieces.split(calls)
                for calls in samples
                if calls[0].signature not in prepared.aliases
            )
            converted = quantize_to_integers(
                converted, prepared.manifest, own, quantize, quantize_io=quantize_io
            )
        result = flatbuffer.parse(finish(converted, prepared.manifest))
        _name_signatures(result, prepared)
        content = flatbuffer.serialize(result)

        outcome = Verification("skipped", notes=["verification was turned off"])
        if verify:
            progress("verifying")
            outcome = verification.verify(
                content,
                Source(prepared.source, prepared.tags),
                pieces.whole_signatures(),
                stand_in=_stand_in(prepared),
                pieces=pieces,
                runtime=runtime,
                tolerance=target.limit,
                given=samples.spread(_VERIFIED_SAMPLES) if samples else None,
            )
    report = _report(result, len(content), prepared, outcome)
    return Conversion(content, with_deployment(report, content, target))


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
