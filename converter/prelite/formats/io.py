"""Loading and saving a module in whichever format a path or a flag names.

The MLIR code is imported on first use, so that work on a GraphDef does not wait for it.
"""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from prelite.common.files import read_file, write_file
from prelite.formats import recognition
from prelite.formats.collector import collector_paused
from prelite.formats.endpoints import set_endpoints
from prelite.formats.graphdef import wire
from prelite.formats.graphdef.chunks import binary_chunks
from prelite.formats.graphdef.encoding import parse_binary, parse_text, to_text
from prelite.formats.graphdef.reader import read_graph
from prelite.formats.graphdef.writer import write_graph
from prelite.formats.saved_model.reader import SavedModelOrigin, read_saved_model
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import Module
from prelite_passes.ir.op_forms import check_op_forms
from prelite_passes.ir.verifier import verify

if TYPE_CHECKING:
    from prelite.formats.mlir.text import PrintOptions

SAVED_MODEL = "saved_model"
MLIR = "mlir"
_EXTENSIONS = {".pb": "graphdef", ".pbtxt": "pbtxt", ".mlir": MLIR}


def format_by_extension(path: Path) -> str | None:
    return _EXTENSIONS.get(path.suffix.lower())


def input_format(path: Path) -> str:
    if recognition.saved_model_folder(path):
        return SAVED_MODEL
    if not path.exists():
        recognition.check_graph_file(path)
        raise PreliteError("no such file or folder", str(path))
    if (format := format_by_extension(path) or recognition.graph_format(path)) is None:
        recognition.check_graph_file(path)
        raise PreliteError(
            "cannot tell the format from the extension or the content",
            str(path),
            f"give a SavedModel folder or one of {', '.join(_EXTENSIONS)}",
        )
    return format


def read_graph_file(path: Path, format: str) -> bytes:
    recognition.check_graph_file(path)
    if format == "graphdef":
        recognition.check_protobuf_size(path)
    return read_file(path)


def load(
    path: str | PathLike[str],
    *,
    format: str | None = None,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    tags: Sequence[str] = (),
    trust: bool = False,
) -> Module:
    """Read and verify a GraphDef, a SavedModel or MLIR text.

    `tags` choose among a SavedModel's graphs. With `trust`, its assets may be links to elsewhere.
    """
    path = Path(path)
    format = format or input_format(path)
    if format != SAVED_MODEL:
        return loads(read_graph_file(path, format), format, str(path), feeds=feeds, fetches=fetches)
    from prelite.formats.saved_model.serving import check_assets

    module = read_saved_model(recognition.saved_model_folder(path) or path, tags)
    check_assets(module, follow_links=trust)
    return _checked(module, feeds, fetches)


def loads(
    content: bytes,
    format: str,
    file: str,
    *,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    first_line: int = 1,
) -> Module:
    _check_format(format)
    if format != MLIR:
        parse = parse_binary if format == "graphdef" else parse_text
        try:
            with collector_paused():
                module = read_graph(graph := parse("GraphDef", content, file))
        except PreliteError:
            recognition.check_not_meta_graph(content, file, parse_binary)
            raise
        if format == "graphdef" and len(content) >= wire.LARGE_FILE:
            module.graph.body.origin = wire.Encoded(graph, content)
        return _checked(module, feeds, fetches)
    from prelite.formats.mlir.checks import check_calls
    from prelite.formats.mlir.text import read_mlir

    if feeds or fetches:
        raise UsageError(
            "MLIR takes no --feed or --fetch: its functions have arguments and results"
        )
    module = read_mlir(content, file, first_line)
    verify(module)
    check_op_forms(module)
    check_calls(module)
    return module


def _check_format(format: str) -> None:
    if format not in (known := _EXTENSIONS.values()):
        raise UsageError(f"unsupported format '{format}'", hint=f"name one of {', '.join(known)}")


def _checked(module: Module, feeds: Sequence[str], fetches: Sequence[str]) -> Module:
    set_endpoints(module, feeds, fetches)
    verify(module)
    check_op_forms(module)
    return module


def is_mlir(module: Module) -> bool:
    return module.origin is not None and not isinstance(module.origin, SavedModelOrigin)


def save(
    module: Module,
    path: str | PathLike[str],
    *,
    format: str | None = None,
    options: "PrintOptions | None" = None,
) -> None:
    """Write atomically. A path with no known extension is a SavedModel folder."""
    path = Path(path)
    format = format or format_by_extension(path) or SAVED_MODEL
    if format != SAVED_MODEL:
        write_file(path, chunks(module, format, options))
    elif isinstance(module.origin, SavedModelOrigin):
        from prelite.formats.saved_model.writer import write_saved_model

        write_saved_model(module, path)
    elif is_mlir(module):
        from prelite.formats.mlir.to_graph import to_graph
        from prelite.formats.saved_model.package import package

        graph = to_graph(module)
        package(graph.module, graph.initializers, path)
    else:
        raise UsageError(
            "a GraphDef cannot be written as a SavedModel",
            str(path),
            f"end the name in one of {', '.join(_EXTENSIONS)}",
        )


def dumps(module: Module, format: str, options: "PrintOptions | None" = None) -> bytes:
    return b"".join(chunks(module, format, options))


def chunks(
    module: Module, format: str, options: "PrintOptions | None" = None
) -> Iterator[wire.Piece]:
    """The file, piece by piece. The module stays as it is."""
    _check_format(format)
    if format == MLIR:
        from prelite.formats.mlir.export import to_mlir
        from prelite.formats.mlir.text import PrintOptions, print_chunks

        pieces = print_chunks(
            module if is_mlir(module) else to_mlir(module), options or PrintOptions()
        )
        return map(str.encode, pieces)
    if is_mlir(module):
        from prelite.formats.mlir.to_graph import to_graph, with_init_node

        module = with_init_node(to_graph(module))
    with collector_paused():
        if format == "graphdef":
            return iter(binary_chunks(module))
        return iter([to_text(write_graph(module))])
