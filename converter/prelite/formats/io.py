"""Loading and saving a module in whichever format a path or a flag names."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from prelite.files import read_file, write_file
from prelite.formats.endpoints import set_endpoints
from prelite.formats.graphdef.encoding import parse_binary, parse_text, to_binary, to_text
from prelite.formats.graphdef.reader import read_graph
from prelite.formats.graphdef.writer import write_graph
from prelite.formats.saved_model.reader import SavedModelOrigin, read_saved_model
from prelite.formats.saved_model.writer import write_saved_model
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import Module
from prelite_passes.ir.verifier import verify

SAVED_MODEL = "saved_model"
_EXTENSIONS = {".pb": "graphdef", ".pbtxt": "pbtxt"}


def format_by_extension(path: Path) -> str | None:
    return _EXTENSIONS.get(path.suffix.lower())


def input_format(path: Path) -> str:
    if path.is_dir():
        return SAVED_MODEL
    if not path.exists():
        raise PreliteError("no such file or folder", str(path))
    if path.stem == "saved_model" and (path.parent / "variables").is_dir():
        raise PreliteError("this is one file of a SavedModel", str(path), "name its folder")
    if (format := format_by_extension(path)) is None:
        raise PreliteError(
            "cannot tell the format from the extension",
            str(path),
            f"give a SavedModel folder or one of {', '.join(_EXTENSIONS)}",
        )
    return format


def load(
    path: str | PathLike[str],
    *,
    format: str | None = None,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
) -> Module:
    """Read and verify a GraphDef or a SavedModel."""
    path = Path(path)
    format = format or input_format(path)
    if format != SAVED_MODEL:
        return loads(read_file(path), format, str(path), feeds=feeds, fetches=fetches)
    return _checked(read_saved_model(path), feeds, fetches)


def loads(
    content: bytes,
    format: str,
    file: str,
    *,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
) -> Module:
    _check_format(format)
    parse = parse_binary if format == "graphdef" else parse_text
    return _checked(read_graph(parse("GraphDef", content, file)), feeds, fetches)


def _check_format(format: str) -> None:
    if format not in (known := _EXTENSIONS.values()):
        raise UsageError(f"unsupported format '{format}'", hint=f"name one of {', '.join(known)}")


def _checked(module: Module, feeds: Sequence[str], fetches: Sequence[str]) -> Module:
    set_endpoints(module, feeds, fetches)
    verify(module)
    return module


def save(module: Module, path: str | PathLike[str], *, format: str | None = None) -> None:
    """Write atomically. A path with no known extension is a SavedModel folder."""
    path = Path(path)
    format = format or format_by_extension(path) or SAVED_MODEL
    if format != SAVED_MODEL:
        write_file(path, dumps(module, format))
    elif isinstance(module.origin, SavedModelOrigin):
        write_saved_model(module, path)
    else:
        raise UsageError(
            "only a SavedModel can be written as one",
            str(path),
            f"end the name in one of {', '.join(_EXTENSIONS)}",
        )


def dumps(module: Module, format: str) -> bytes:
    _check_format(format)
    return (to_binary if format == "graphdef" else to_text)(write_graph(module))
