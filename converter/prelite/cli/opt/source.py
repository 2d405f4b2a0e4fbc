"""The input, whole or in chunks."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prelite.common.files import decode_text
from prelite.formats import io
from prelite_passes.errors import UsageError
from prelite_passes.ir import Module

COMMENT = {"mlir": "//", "pbtxt": "#"}
"""What starts a comment in each text format."""


@dataclass(frozen=True)
class Source:
    file: str
    format: str
    content: bytes = b""
    """The input's bytes. They are empty for a SavedModel, which is read from its folder."""
    feeds: Sequence[str] = ()
    fetches: Sequence[str] = ()
    first_line: int = 1

    @classmethod
    def read(
        cls, name: str, format: str | None, feeds: Sequence[str], fetches: Sequence[str]
    ) -> "Source":
        if name == "-":
            return cls("<stdin>", format or "mlir", sys.stdin.buffer.read(), feeds, fetches)
        format = format or io.input_format(Path(name))
        content = b"" if format == io.SAVED_MODEL else io.read_graph_file(Path(name), format)
        return cls(name, format, content, feeds, fetches)

    def load(self) -> Module:
        if self.format == io.SAVED_MODEL:
            return io.load(self.file, format=self.format, feeds=self.feeds, fetches=self.fetches)
        # Protobuf's text parser always counts from line 1.
        padding = b"\n" * (self.first_line - 1) if self.format == "pbtxt" else b""
        return io.loads(
            padding + self.content,
            self.format,
            self.file,
            feeds=self.feeds,
            fetches=self.fetches,
            first_line=self.first_line,
        )

    def split(self) -> Iterator["Source"]:
        """The parts between marker lines, each with its line number in the whole file."""
        comment = comment_of(self.format, "--split-input-file")
        line = self.first_line
        text = decode_text(self.content, self.file)
        for part in re.split(rf"(?m)^[ \t]*{comment} -----.*\n?", text):
            yield replace(self, content=part.encode(), first_line=line)
            line += part.count("\n") + 1


def comment_of(format: str, flag: str) -> str:
    if format not in COMMENT:
        raise UsageError(f"{flag} works on text, not on {format}", hint="use mlir or pbtxt")
    return COMMENT[format]
