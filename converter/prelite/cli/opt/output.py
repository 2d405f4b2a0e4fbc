"""Where the results go, and in which format."""

import argparse
import sys
from collections.abc import Iterable
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

from prelite.cli.common import plain
from prelite.cli.opt.source import COMMENT, comment_of
from prelite.common.files import write_file
from prelite.formats import io
from prelite_passes.errors import UsageError
from prelite_passes.ir import Module

if TYPE_CHECKING:
    from prelite.formats.mlir.text import PrintOptions


class Output:
    def __init__(self, arguments: argparse.Namespace, source_format: str) -> None:
        self._path = None if arguments.output == "-" else Path(arguments.output)
        self._options = _print_options(arguments)
        named = arguments.emit or io.format_by_extension(Path(arguments.output))
        self._format: str = named or source_format
        if self._format == io.SAVED_MODEL:
            if self._path is None:
                raise UsageError(
                    "a SavedModel cannot go to stdout", hint="give -o FOLDER or --emit"
                )
            if self._path.is_char_device():  # A device, as in -o /dev/null, cannot hold a folder.
                self._format = "graphdef"
        self._marker = b""
        if arguments.split_input_file:
            self._marker = f"\n{comment_of(self._format, '--split-input-file')} -----\n".encode()
        self._parts: list[bytes] = []
        self._has_written = False

    def add(self, module: Module | None) -> None:
        """Take one chunk's result; None keeps the place of a chunk that has none."""
        self._has_written |= module is not None
        if self._marker:
            self._parts.append(io.dumps(module, self._format, self._options) if module else b"")
        elif module and self._path:
            io.save(module, self._path, format=self._format, options=self._options)
        elif module:
            _print(io.chunks(module, self._format, self._options))

    def finish(self, *, succeeded: bool) -> None:
        """End the output.

        If a part of a split input failed, the others still go to stdout, but no file is replaced.
        """
        if self._marker and self._path is None:
            _print([self._marker.join(self._parts)])
        elif self._marker and self._path and succeeded:
            write_file(self._path, self._marker.join(self._parts))
        elif self._path and succeeded and not self._has_written and self._format != io.SAVED_MODEL:
            write_file(self._path, b"")  # As mlir-opt does after an error that was expected.

    def render(self, module: Module) -> tuple[str, str]:
        """Return the module's text in its own format, and the mark that starts a comment there."""
        format = "mlir" if io.is_mlir(module) else "pbtxt"
        return io.dumps(module, format, self._options).decode(errors="replace"), COMMENT[format]


def _print_options(arguments: argparse.Namespace) -> "PrintOptions | None":
    generic, debug_info = arguments.mlir_print_op_generic, arguments.mlir_print_debuginfo
    limit = arguments.mlir_elide_elementsattrs_if_larger
    if not generic and not debug_info and limit is None:
        return None  # A GraphDef's run then never loads the MLIR package.
    from prelite.formats.mlir.text import PrintOptions

    return PrintOptions(generic=generic, debug_info=debug_info, elide_larger=limit)


def _print(pieces: Iterable[bytes | memoryview]) -> None:
    if sys.stdout.isatty():  # Names and strings come from the model, and must not drive a terminal.
        lines = b"".join(pieces).decode(errors="backslashreplace").split("\n")
        sys.stdout.write("\n".join(map(plain, lines)))
    elif isinstance(sys.stdout.buffer, FileIO):
        # Under PYTHONUNBUFFERED, a write that a full disk cuts short would pass for a whole one.
        with open(sys.stdout.fileno(), "wb", closefd=False) as buffered:
            buffered.writelines(pieces)
    else:
        sys.stdout.buffer.writelines(pieces)
