"""`prelite.finish`: make the fused LSTMs exact in a file that the user converted."""

import copy
import io
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from prelite.common.files import read_file
from prelite.driver.tflite_files import File, read_tflite
from prelite.formats.saved_model.writer import MANIFEST_FILE
from prelite.tflite import finish as cure
from prelite.tflite import flatbuffer
from prelite.tflite.fused_lstm import find_fused_lstms
from prelite_passes.errors import PreliteError
from prelite_passes.recurrent.manifest import Manifest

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
    """`file` is a path or bytes, and `source` the folder from `prepare` that it was made from."""
    content, model = read_tflite(file)
    manifest = None if source is None else _manifest_for(model, Path(source))
    count = len(find_fused_lstms(model))
    warnings = [_ASSUMPTION] if count and manifest is None else []
    cure.finish(model, manifest)
    return Finished(_with_attachments(flatbuffer.serialize(model), content), count, warnings)


def _with_attachments(finished: bytes, original: bytes) -> bytes:
    """TFLite's metadata tools append label files and the like, as a zip archive."""
    if not zipfile.is_zipfile(io.BytesIO(original)):
        return finished
    result = io.BytesIO(finished)
    with zipfile.ZipFile(io.BytesIO(original)) as old, zipfile.ZipFile(result, "a") as new:
        for member in old.infolist():
            new.writestr(copy.copy(member), old.read(member))
    return result.getvalue()


def _manifest_for(model: schema.ModelT, folder: Path) -> Manifest:
    """The entries of the signatures that were converted."""
    if not (folder / MANIFEST_FILE).is_file():
        raise PreliteError(
            f"not a prepared model: there is no {MANIFEST_FILE}",
            str(folder),
            "name the folder that `prelite prepare` wrote",
        )
    manifest = Manifest.from_json(read_file(folder / MANIFEST_FILE))
    # Signatures that share a subgraph share its ops, so one of them counts.
    names = {each.subgraphIndex: each.signatureKey.decode() for each in model.signatureDefs or ()}
    layers = [layer for layer in manifest.layers if layer.signature in names.values()]
    return Manifest(layers) if names else manifest
