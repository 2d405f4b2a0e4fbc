"""`prelite.finish`: repair a file that the user converted from the output of `prepare`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prelite.common.files import read_file
from prelite.driver.context import new_context
from prelite.driver.tflite_files import File, open_tflite
from prelite.formats.saved_model.writer import MANIFEST_FILE
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.signatures import signatures_of
from prelite_passes.recurrent.manifest import Manifest
from prelite_passes.tflite.fused_lstms import fused_lstms
from prelite_passes.tflite.repairs import repair

_ASSUMPTION = (
    "with no --source, each fused LSTM is taken to start every call from zero, "
    "unless the file gives its initial state"
)


@dataclass(frozen=True)
class Finished:
    content: bytes = field(repr=False)
    fused_lstms: int
    warnings: Sequence[str]


def finish(file: File, *, source: str | os.PathLike[str] | None = None) -> Finished:
    """Repair the fused LSTMs, branches and loops of a converted file, and remove its barriers.

    `file` is a path or bytes. `source` is the folder from `prepare` that it was converted from.
    """
    _, module = open_tflite(file)
    manifest = None if source is None else _manifest_for(module, Path(source))
    count = len(fused_lstms(module))
    warnings = [_ASSUMPTION] if count and manifest is None else []
    repair(module, new_context(), manifest)
    return Finished(write_tflite(module), count, warnings)


def _manifest_for(module: Module, folder: Path) -> Manifest:
    """Read the folder's manifest, and keep the entries of the signatures that were converted."""
    if not (folder / MANIFEST_FILE).is_file():
        raise PreliteError(
            f"not a prepared model: there is no {MANIFEST_FILE}",
            str(folder),
            "name the folder that `prelite prepare` wrote",
        )
    manifest = Manifest.from_json(read_file(folder / MANIFEST_FILE))
    # Signatures that share a subgraph share its ops, so one of them counts.
    names = {entry.function: key for key, entry in signatures_of(module).items()}
    layers = [layer for layer in manifest.layers if layer.signature in names.values()]
    return Manifest(layers) if names else manifest
