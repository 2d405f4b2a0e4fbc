"""`prelite.prepare`: the rewritten SavedModel, for a converter script of the user's own."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prelite.driver.context import new_context
from prelite.driver.preparation import chosen_signatures
from prelite.formats.saved_model.writer import write_saved_model
from prelite.formats.sources import Model, as_saved_model
from prelite_passes.cleanup.input_shapes import format_input_shape
from prelite_passes.pipeline.remarks import Layer, Remark
from prelite_passes.presets.for_tflite import PrepareForTflite
from prelite_passes.recurrent.fused import manifest_of


@dataclass(frozen=True)
class Preparation:
    folder: Path
    layers: Sequence[Layer]
    remarks: Sequence[Remark]
    needs_finish: bool
    """Whether the converter will write a fused LSTM, which is inexact until `finish`."""


def prepare(
    model: Model,
    output: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    recurrent: str = "auto",
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
) -> Preparation:
    """Write the model to the folder `output`, with its object graph, variables and assets."""
    shapes = (format_input_shape(name, tuple(dims)) for name, dims in (input_shapes or {}).items())
    passes = PrepareForTflite(batch_size, ";".join(shapes), recurrent)
    with tempfile.TemporaryDirectory(prefix="prelite-") as scratch:
        module = as_saved_model(model, Path(scratch), feeds, fetches)
        signatures = chosen_signatures(module, list(module.signatures))
        context = new_context()
        passes.run(module, context)
        manifest = manifest_of(module, context, signatures)
        write_saved_model(module, Path(output), manifest)
    layers = list(dict.fromkeys(context.remarks.layers))  # Each signature repeats them.
    return Preparation(Path(output), layers, context.remarks.entries, bool(manifest.layers))
