"""Telling what a path holds when it is not the model that it was given as."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prelite_passes.errors import PreliteError

MAX_PROTOBUF_BYTES = 2**31 - 1
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
MAX_NESTED_FOLDERS = 1000

_Cause = tuple[str, str]
"""A message and its hint."""

_EMPTY = "the file is empty", "export or download the model again"
_LFS = "this is a Git LFS pointer, not the file itself", "run `git lfs pull`"
_UNPACK = "unpack it, and name the model inside"
_CONVERT = "give it to `prelite convert` or `prelite prepare`"
_CHECKPOINT = (
    "this is a checkpoint, which holds weights but no model to run",
    f"put its .meta file beside it and {_CONVERT}, or restore it and export a SavedModel",
)
_META_GRAPH = (
    "this is a MetaGraphDef, not a GraphDef",
    f"keep it as NAME.meta beside its checkpoint, and {_CONVERT}",
)
_KERAS = "this is a Keras file, not a graph", _CONVERT
_TFJS = "this is a TensorFlow.js model, not a graph file", _CONVERT
_ARCHITECTURE = "this describes a Keras model, not a graph", _CONVERT
_RENAMED = (
    "this is a SavedModel's file, not a GraphDef",
    "name the folder, with saved_model.pb in it",
)

_LFS_START = b"version https://git-lfs."
_TFLITE_START = rb"....TFL3"
_TEXT_START = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\r\n]*+)*+"
_TEXT_META_GRAPH = _TEXT_START + rb"(?:meta_info_def|graph_def)\b"
_STARTS: dict[bytes, _Cause] = {
    re.escape(_LFS_START): _LFS,
    rb"PK\x03\x04": ("this is a zip archive", _UNPACK),
    rb".{257}ustar(?:\x0000|  \x00)": ("this is a tar archive", _UNPACK),
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ": ("this is a compressed file or tar archive", _UNPACK),
    rb"\x89HDF": _KERAS,
    _TFLITE_START: ("this is a TFLite file", "name the model that it was converted from"),
    # These two open with their version, which is 1 for a SavedModel. A GraphDef opens with a node.
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]": (
        "this is an ONNX model",
        "name the TensorFlow model, or make one with a tool such as onnx2tf",
    ),
    rb"\x08\x01\x12": _RENAMED,
    _TEXT_START + rb"(?:saved_model_schema_version|meta_graphs)\b": _RENAMED,
    _TEXT_META_GRAPH: _META_GRAPH,
    _TEXT_START + rb"model_checkpoint_path\b": _CHECKPOINT,
    _TEXT_START + rb'{.*"(modelTopology|weightsManifest|convertedBy)"': _TFJS,
    _TEXT_START + rb'{.*"class_name"': _ARCHITECTURE,
}
_CHECKPOINT_INDEX_END = bytes.fromhex("57fb808b247547db")
SHARD = re.compile(r"(?P<stem>.*)\.data-\d{5}-of-(?P<count>\d{5})")


def is_keras(path: Path) -> bool:
    """Whether the path holds a Keras model, going by its content.

    A file that is too damaged to tell goes by its extension.
    """
    if path.is_dir():
        return (path / "config.json").is_file() and (path / "metadata.json").is_file()
    if not path.is_file():
        return False
    head, _ = _ends(path)
    if head.startswith(b"\x89HDF") or (head.startswith(b"PK") and b"metadata.json" in head):
        return True
    is_other = graph_format(path) or any(re.match(start, head, re.DOTALL) for start in _STARTS)
    is_zip = head.startswith(b"PK")
    return path.suffix.lower() in (".keras", ".h5", ".hdf5") and (is_zip or not is_other)


def is_tflite_file(model: object) -> bool:
    """Whether a model is a TFLite file or its bytes. The extension decides for a damaged file."""
    if not isinstance(model, str | os.PathLike):
        return isinstance(model, bytes)
    if not (path := Path(model)).is_file():
        return False
    head, _ = _ends(path)
    if re.match(_TFLITE_START, head, re.DOTALL):
        return True
    is_other = graph_format(path) or any(re.match(start, head, re.DOTALL) for start in _STARTS)
    return path.suffix.lower() == ".tflite" and not is_other


def is_json(path: Path) -> bool:
    """Whether the file holds JSON, even JSON that was encoded twice.

    The extension decides for a damaged file.
    """
    if not path.is_file():
        return False
    start = rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*"|"\{)'
    return bool(re.match(start, _ends(path)[0])) or path.suffix.lower() == ".json"


def is_hdf5(path: Path) -> bool:
    return path.is_file() and _ends(path)[0].startswith(b"\x89HDF")


def is_text_meta_graph(path: Path) -> bool:
    return bool(re.match(_TEXT_META_GRAPH, _ends(path)[0]))


def is_checkpoint_table(path: Path) -> bool:
    """Whether this is a checkpoint's index, or a whole checkpoint of version 1."""
    return path.is_file() and _ends(path)[1] == _CHECKPOINT_INDEX_END


def graph_format(path: Path) -> str | None:
    """The format of a GraphDef whose name does not tell."""
    head = _ends(path)[0] if path.is_file() else b""
    if re.match(_TEXT_START + rb"node\s*[{:]", head):
        return "pbtxt"
    # A binary GraphDef opens with a node, which has its name and then its op.
    is_binary = re.match(rb"\n[\x80-\xff]{0,4}.\n.[\w./>-]{1,127}\x12.[A-Z_]", head, re.DOTALL)
    return "graphdef" if is_binary else None


def saved_model_folder(path: Path) -> Path | None:
    """The SavedModel that `path` stands for.

    That is a folder, the only SavedModel below it, or the folder of a `saved_model.pb`.
    """
    if path.is_dir():
        return inner[0] if len(inner := saved_models_in(path)) == 1 else path
    if path.name not in SAVED_MODEL_FILES or not path.is_file():
        return None
    # Frozen graphs go by this name too.
    start = rb"\n" if path.suffix == ".pb" else _TEXT_START + rb"node\b"
    return None if re.match(start, _ends(path)[0]) else path.parent


def saved_models_in(folder: Path) -> list[Path]:
    """The folder if it is a SavedModel, or else those below it. Links are not followed."""
    found = []
    for count, (root, folders, files) in enumerate(os.walk(folder)):
        if count == MAX_NESTED_FOLDERS:
            return []
        folders[:] = (name for name in folders if not name.startswith("."))
        if not set(files).isdisjoint(SAVED_MODEL_FILES):
            found.append(Path(root))
            folders.clear()
    return sorted(found)


def check_downloaded(path: Path) -> None:
    """Refuse an empty file or a Git LFS pointer, which a failed download leaves."""
    if path.is_file():
        head, _ = _ends(path)
        if not head or head.startswith(_LFS_START):
            raise _error(_LFS if head else _EMPTY, path)


def check_graph_file(path: Path) -> None:
    """Refuse a path that is known to be neither a GraphDef nor MLIR."""
    if SHARD.fullmatch(path.name) or (not path.exists() and Path(f"{path}.index").exists()):
        raise _error(_CHECKPOINT, path)
    if not path.is_file():  # A pipe can be read only once.
        return
    check_downloaded(path)
    head, tail = _ends(path)
    for start, cause in _STARTS.items():
        if re.match(start, head, re.DOTALL):
            raise _error(cause, path)
    if tail == _CHECKPOINT_INDEX_END:
        raise _error(_CHECKPOINT, path)
    if path.suffix.lower() == ".meta":
        raise _error(_META_GRAPH, path)


def check_not_meta_graph(content: bytes, file: str, parse: Callable[..., Any]) -> None:
    """Refuse a MetaGraphDef, given content that failed to load as a binary GraphDef.

    Only a full parse tells the two apart.
    """
    try:
        nodes = parse("MetaGraphDef", content, file).graph_def.node
    except PreliteError:
        return
    if nodes and all(node.op.isidentifier() for node in nodes):
        raise _error(_META_GRAPH, file)


def check_protobuf_size(path: Path) -> None:
    if path.is_file() and (size := path.stat().st_size) > MAX_PROTOBUF_BYTES:
        raise PreliteError(
            f"the file has {size:,} bytes, and a protobuf can hold at most 2 GB",
            str(path),
            "keep large weights in a SavedModel's variables",
        )


def saved_model_file(folder: Path) -> Path:
    """The file that holds the graph, or an error that says what the folder is instead."""
    for name in SAVED_MODEL_FILES:
        if (file := folder / name).exists():
            if _ends(file)[0].startswith(_LFS_START):
                raise _error(_LFS, file)
            return file
    if inner := saved_models_in(folder):
        newest = max(inner, key=lambda each: (len(each.name), each.name))
        names = ", ".join(each.relative_to(folder).as_posix() for each in inner[:10])
        message = f"not a SavedModel: the folder holds several versions or models ({names})"
        raise PreliteError(message, str(folder), f"name one, such as {newest}")
    if any(folder.glob("*.index")):
        raise _error(_CHECKPOINT, folder)
    if (folder / "model.json").is_file() and any(folder.glob("*shard*")):
        raise _error(_TFJS, folder)
    if is_keras(folder):
        raise _error(_KERAS, folder)
    raise PreliteError("not a SavedModel: the folder has no saved_model.pb", str(folder))


def check_variables(folder: Path) -> None:
    """Refuse a SavedModel that has variables, but not the files with their values."""
    if missing := missing_part(folder / "variables", "variables"):
        raise PreliteError(
            f"the SavedModel has variables, but variables/{missing} is missing",
            str(folder),
            "copy the whole folder, not saved_model.pb alone",
        )


def missing_part(folder: Path, stem: str) -> str | None:
    """The name of a file that a checkpoint lacks. One that was never downloaded is an error."""
    if not (index := folder / f"{stem}.index").exists():
        return index.name
    check_downloaded(index)
    matches = (SHARD.fullmatch(each.name) for each in sorted(folder.iterdir()))
    shards = {each[0]: int(each["count"]) for each in matches if each and each["stem"] == stem}
    for name in shards:  # A shard may rightly be empty.
        if _ends(folder / name)[0].startswith(_LFS_START):
            raise _error(_LFS, folder / name)
    return f"{stem}.data-*" if len(shards) < max(shards.values(), default=1) else None


def _ends(path: Path) -> tuple[bytes, bytes]:
    try:
        with path.open("rb") as stream:
            head = stream.read(4096)
            stream.seek(-min(len(head), len(_CHECKPOINT_INDEX_END)), os.SEEK_END)
            return head, stream.read()
    except OSError as error:
        raise PreliteError(f"cannot read: {error.strerror}", str(path)) from None


def _error(cause: _Cause, path: Path | str) -> PreliteError:
    return PreliteError(cause[0], str(path), cause[1])
