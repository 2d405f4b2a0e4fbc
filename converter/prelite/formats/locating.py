"""Which kind of model a path stands for, and which file to read it from."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from prelite.formats import io
from prelite.formats.checkpoint_files import is_checkpoint
from prelite.formats.json_files import read_json
from prelite.formats.recognition import SAVED_MODEL_FILES, is_json, is_keras, saved_models_in
from prelite_passes.errors import PreliteError


class Kind(Enum):
    SAVED_MODEL = auto()
    KERAS = auto()
    ARCHITECTURE = auto()
    TFJS_LAYERS = auto()
    TFJS_GRAPH = auto()
    META_GRAPH = auto()
    GRAPH_FILE = auto()
    """A GraphDef or MLIR."""


GRAPHS = (Kind.TFJS_GRAPH, Kind.META_GRAPH, Kind.GRAPH_FILE)
_EARLY_GRAPH, _EARLY_MANIFEST = "tensorflowjs_model.pb", "weights_manifest.json"


@dataclass(frozen=True)
class Located:
    kind: Kind
    path: Path
    document: Any = None
    """The content of a JSON file."""


def locate(path: Path) -> Located:
    if is_keras(path):
        return Located(Kind.KERAS, path)
    if path.is_dir():
        return _in_folder(path)
    if path.name == _EARLY_GRAPH and path.is_file():
        # Before version 1.0 the graph was binary. Read alone, it would have zeros for weights.
        document = {"weightsManifest": read_json(path.with_name(_EARLY_MANIFEST))}
        return Located(Kind.TFJS_GRAPH, path, document)
    if is_json(path):
        if found := _described(path):
            return found
        message = "this JSON describes neither a TensorFlow.js model nor a Keras model"
        raise PreliteError(message, str(path))
    if is_checkpoint(path):
        return Located(Kind.META_GRAPH, path)
    is_saved_model = io.input_format(path) == io.SAVED_MODEL
    return Located(Kind.SAVED_MODEL if is_saved_model else Kind.GRAPH_FILE, path)


def _in_folder(folder: Path) -> Located:
    """Find the model in a folder.

    An Estimator's folder has checkpoints too, but its export is what was meant for serving.
    """
    if any((folder / name).exists() for name in SAVED_MODEL_FILES):
        return Located(Kind.SAVED_MODEL, folder)
    if (usual := folder / "model.json").is_file() and (found := _described(usual)):
        return found
    if (folder / _EARLY_GRAPH).is_file():
        return locate(folder / _EARLY_GRAPH)
    described: list[Located] = []
    for file in sorted(each for each in folder.glob("*.json") if each.is_file()):
        with suppress(PreliteError):  # It may be anything else, such as a list of labels.
            described += filter(None, [_described(file)])
    if len(described) > 1:
        names = ", ".join(each.path.name for each in described[:10])
        hint = f"name one, such as {described[0].path}"
        raise PreliteError(f"the folder holds several models ({names})", str(folder), hint)
    if described:
        return described[0]
    is_training = is_checkpoint(folder) and not saved_models_in(folder)
    return Located(Kind.META_GRAPH if is_training else Kind.SAVED_MODEL, folder)


def _described(file: Path) -> Located | None:
    if not isinstance(document := read_json(file), dict):
        return None
    if isinstance(topology := document.get("modelTopology"), dict):
        return Located(Kind.TFJS_GRAPH if "node" in topology else Kind.TFJS_LAYERS, file, document)
    is_architecture = "class_name" in document and "config" in document
    return Located(Kind.ARCHITECTURE, file, document) if is_architecture else None
