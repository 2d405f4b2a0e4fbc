"""MLIR's text, read into the IR and printed from it without TensorFlow."""

from prelite.formats.mlir.text.dense import is_elided
from prelite.formats.mlir.text.module_printer import print_chunks, print_mlir
from prelite.formats.mlir.text.options import PrintOptions
from prelite.formats.mlir.text.origins import MlirOrigin
from prelite.formats.mlir.text.reader import read_mlir
from prelite.formats.mlir.text.types import parse_type, resource_of, subtypes, type_text

__all__ = [
    "MlirOrigin",
    "PrintOptions",
    "is_elided",
    "parse_type",
    "print_chunks",
    "print_mlir",
    "read_mlir",
    "resource_of",
    "subtypes",
    "type_text",
]
