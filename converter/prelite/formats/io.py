"""Loading and saving a module in whichever format a path or a flag names.

The MLIR and TFLite code is imported on first use, so that work on a GraphDef does not wait for it.
"""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from prelite.common.files import read_file, write_file
from prelite.formats import recognition
from prelite.formats.c_names import refuse_c_name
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
from prelite_passes.ir.tfl.opcodes import is_tflite
from prelite_passes.ir.verifier import verify

if TYPE_CHECKING:
    from prelite.formats.mlir.text import PrintOptions

SAVED_MODEL = "saved_model"
MLIR = "mlir"
TFLITE = "tflite"
_EXTENSIONS = {".pb": "graphdef", ".pbtxt": "pbtxt", ".mlir": MLIR, ".tflite": TFLITE}


def format_by_extension(path: Path) -> str | None:
    return _EXTENSIONS.get(path.suffix.lower())


def input_format(path: Path) -> str:
    if recognition.saved_model_folder(path):
        return SAVED_MODEL
    if not path.exists():
        recognition.check_graph_file(path)
        raise PreliteError("no such file or folder", str(path))
    if recognition.is_tflite_file(path):
        return TFLITE
    if (format := format_by_extension(path) or recognition.graph_format(path)) is None:
        recognition.check_graph_file(path)
        raise PreliteError(
            "cannot tell the format from the extension or the content",
            str(path),
            f"give a SavedModel folder or one of {', '.join(_EXTENSIONS)}",
        )
    return format


def read_graph_file(path: Path, format: str) -> bytes:
    if format == TFLITE and recognition.is_tflite_file(path):
        recognition.check_downloaded(path)
    else:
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
    """Read and verify a GraphDef, a SavedModel, MLIR text or a TFLite file.

    `tags` choose among a SavedModel's graphs. With `trust`, its assets may be links to elsewhere.
    """
    path = Path(path)
    format = format or input_format(path)
    if format != SAVED_MODEL:
        return loads(read_graph_file(path, format), format, str(path), feeds=feeds, fetches=fetches)
    from prelite.formats.saved_model.serving import check_assets

    module = read_saved_model(recognition.saved_model_folder(path) or path, tags)
    check_assets(module, follow_links=trust)
    return checked(module, feeds, fetches)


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
    if format == TFLITE:
        from prelite.formats.tflite.reader import read_tflite

        if feeds or fetches:
            raise UsageError("a TFLite file takes no --feed or --fetch: its ports are fixed")
        return read_tflite(content, file)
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
        return checked(module, feeds, fetches)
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


def _check_dialect(module: Module, format: str) -> None:
    if format == TFLITE and not is_tflite(module):
        hint = "`prelite convert` turns a TensorFlow model into one"
        raise UsageError("only a module of tfl ops can be written as a TFLite file", hint=hint)
    if format not in (TFLITE, MLIR) and is_tflite(module):
        hint = "end the name in .tflite or .mlir"
        raise UsageError("a TFLite model cannot be written as a TensorFlow graph", hint=hint)


def checked(module: Module, feeds: Sequence[str] = (), fetches: Sequence[str] = ()) -> Module:
    set_endpoints(module, feeds, fetches)
    verify(module)
    check_op_forms(module)
    return module


def is_mlir(module: Module) -> bool:
    """Whether the module has functions and no graph, as it does from MLIR or from a TFLite file."""
    return module.origin is not None and not isinstance(module.origin, SavedModelOrigin)


def save(
    module: Module,
    path: str | PathLike[str],
    *,
    format: str | None = None,
    options: "PrintOptions | None" = None,
) -> None:
    """Write atomically. A path with no known extension is a SavedModel folder."""
    refuse_c_name(path := Path(path))
    format = format or format_by_extension(path) or SAVED_MODEL
    _check_dialect(module, format)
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
            "end the name in one of .pb, .pbtxt, .mlir",
        )


def dumps(module: Module, format: str, options: "PrintOptions | None" = None) -> bytes:
    return b"".join(chunks(module, format, options))


def chunks(
    module: Module, format: str, options: "PrintOptions | None" = None
) -> Iterator[wire.Piece]:
    """Return the module's file in this format, piece by piece. The module stays as it is."""
    _check_format(format)
    _check_dialect(module, format)
    if format == TFLITE:
        from prelite.formats.tflite.writer import checked_pieces

        return iter(checked_pieces(module))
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
