"""From a source model to the SavedModel that the converter is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from prelite.driver.context import new_context
from prelite.formats.io import load
from prelite.formats.saved_model.serving import keep_for_serving
from prelite.formats.saved_model.trust import check_harmless
from prelite.formats.saved_model.vocabularies import embed_vocabularies
from prelite.formats.saved_model.writer import write_saved_model
from prelite.formats.sources import Model, as_saved_model
from prelite_passes.analysis.cycles import check_acyclic
from prelite_passes.analysis.fingerprint import equal_signatures
from prelite_passes.analysis.flow import Readers, inference_functions, live_nodes
from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.input_domains import domain_of
from prelite_passes.cleanup.input_shapes import format_input_shape
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Module, Value
from prelite_passes.ir.module import Stream
from prelite_passes.pipeline import Context, Remarks
from prelite_passes.presets.for_tflite import PrepareForTflite
from prelite_passes.recurrent.cudnn import CUDNN_OPS
from prelite_passes.recurrent.fused import manifest_of
from prelite_passes.recurrent.manifest import Manifest

_ROUTINE = ("inline-functions", "lower-recurrences", "stream-recurrences")
"""Passes whose remarks tell someone who only converts nothing beyond the list of layers."""


@dataclass(frozen=True)
class InputSpec:
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    index_limit: int | None = None
    """The values index a table of this many rows."""
    mask_value: float | None = None
    """The value that marks padding."""


@dataclass(frozen=True)
class Prepared:
    folder: Path
    source: Path
    """The SavedModel to verify against."""
    tags: tuple[str, ...]
    signatures: dict[str, dict[str, InputSpec]]
    aliases: dict[str, str]
    """For a signature that is not in `folder`, the equal one that is."""
    manifest: Manifest
    remarks: Remarks
    op_homes: dict[str, str]
    """For each op, a place where the source model has it."""
    streams: dict[str, Stream] = field(default_factory=dict)
    whole_folder: Path | None = None
    """For a streaming model that TensorFlow cannot run here, its prepared form without that."""


def prepare_for_converter(
    model: Model,
    scratch: Path,
    *,
    batch_size: int | None,
    input_shapes: Mapping[str, Sequence[int | None]],
    signatures: Sequence[str] | None,
    recurrent: str = "auto",
    no_fusion: str = "",
    streaming: Literal["off", "blocks", "steps"] = "off",
    trust: bool = False,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
) -> Prepared:
    shapes = (format_input_shape(name, tuple(shape)) for name, shape in input_shapes.items())
    passes = PrepareForTflite(
        batch_size, ";".join(shapes), recurrent, no_fusion=no_fusion, streaming=streaming
    )
    module = as_saved_model(model, scratch, feeds, fetches)
    origin = module.origin
    if not trust:
        check_harmless(module)
    context = new_context()
    keep_for_serving(module, chosen_signatures(module, signatures))
    check_acyclic(module)
    aliases = equal_signatures(module)
    keep_for_serving(module, [name for name in module.signatures if name not in aliases])
    op_homes = _op_homes(module)
    whole_folder = None
    if streaming != "off" and not op_homes.keys().isdisjoint(CUDNN_OPS):
        whole = load(origin.folder)
        keep_for_serving(whole, list(module.signatures))
        PrepareForTflite(recurrent="loop").run(whole, new_context())
        write_saved_model(whole, whole_folder := scratch / "whole")
    passes.run(module, context)
    embed_vocabularies(module, context)
    manifest = manifest_of(module, context, module.signatures)
    write_saved_model(module, scratch / "prepared", manifest)
    specs = _input_specs(module, context)
    remarks = context.remarks
    return Prepared(
        scratch / "prepared",
        origin.folder,
        tuple(origin.meta_graph.meta_info_def.tags),
        specs | {alias: specs[name] for alias, name in aliases.items()},
        aliases,
        manifest,
        replace(
            remarks,
            entries=[
                each
                for each in remarks.entries
                if each.source not in _ROUTINE or each.severity != "remark"
            ],
        ),
        op_homes,
        {
            name: s
            for name in (*specs, *aliases)
            if (s := module.signatures[aliases.get(name, name)].stream)
        },
        whole_folder,
    )


def chosen_signatures(module: Module, names: Sequence[str] | None) -> list[str]:
    if not module.signatures:
        raise PreliteError(
            "the SavedModel has no signature",
            str(module.origin.folder),
            "save it with tf.saved_model.save(model, path, signatures=...)",
        )
    chosen = list(dict.fromkeys(names or module.signatures))
    for name in chosen:
        if name not in module.signatures:
            known = ", ".join(module.signatures)
            raise PreliteError(f"no signature is named '{name}'", hint=f"the model has: {known}")
        declared, dense = module.origin.meta_graph.signature_def[name], module.signatures[name]
        if others := {*declared.inputs, *declared.outputs} - {*dense.inputs, *dense.outputs}:
            raise PreliteError(
                f"'{min(others)}' of the signature '{name}' is sparse or ragged",
                hint="export a signature that takes and gives dense tensors",
            )
    return chosen


def _op_homes(module: Module) -> dict[str, str]:
    homes: dict[str, str] = {}
    for function in (*inference_functions(module), *module.functions):
        for node in live_nodes(module, function):
            if node.op not in homes:
                homes[node.op] = function.where(node)
    return homes


def _input_specs(module: Module, context: Context) -> dict[str, dict[str, InputSpec]]:
    analysis, readers = Analysis(module, context), Readers(module)

    def spec(name: str, value: Value) -> InputSpec:
        dtype = value.type.dtype
        if not isinstance(dtype, DType) or dtype.numpy is None:
            raise PreliteError(f"the input '{name}' is of type {dtype}, which TFLite cannot take")
        domain = domain_of(value, analysis, readers)
        return InputSpec(dtype.numpy, value.type.shape, domain.index_limit, domain.mask_value)

    return {
        name: {key: spec(key, value) for key, value in signature.inputs.items()}
        for name, signature in module.signatures.items()
    }
