"""From a TensorFlow model to a verified TFLite file."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from prelite.preparation import InputSpec, Prepared, prepare_for_converter
from prelite.report import Input, Report, Signature
from prelite.tflite import flatbuffer, verification
from prelite.tflite.finish import finish
from prelite.tflite.source import Source
from prelite.tflite.verification import LITERT, Verification
from prelite.worker import TENSORFLOW
from prelite_passes.errors import PreliteError, UsageError

_FLEX = "Flex"


@dataclass(frozen=True)
class Conversion:
    """The bytes of a TFLite file, and the report on it."""

    content: bytes = field(repr=False)
    report: Report


def convert(
    model: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    signatures: Sequence[str] | None = None,
    recurrent: str = "auto",
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    allow_custom_ops: bool = False,
    allow_flex: bool = False,
    verify: bool = True,
    progress: Callable[[str], object] = lambda stage: None,
) -> Conversion:
    """Convert a SavedModel folder, a GraphDef or an MLIR file.

    The options are those of `prelite convert`; `progress` is told each stage as it begins. Raises
    `PreliteError` if the model does not convert, or if the result does not match it.
    """
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"the batch size must be at least 1, not {batch_size}")
    TENSORFLOW.start()
    with tempfile.TemporaryDirectory(prefix="prelite-") as scratch:
        progress("preparing")
        prepared = prepare_for_converter(
            Path(model),
            Path(scratch),
            batch_size=batch_size,
            input_shapes=input_shapes or {},
            signatures=[signatures] if isinstance(signatures, str) else signatures,
            recurrent=recurrent,
            feeds=feeds,
            fetches=fetches,
        )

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
                prepared.signatures,
                stand_in=Source(prepared.folder, prepared.tags, prepared.aliases),
            )
    return Conversion(content, _report(result, len(content), prepared, outcome))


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
            name: Signature(_inputs(specs), outputs[name], prepared.aliases.get(name))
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
