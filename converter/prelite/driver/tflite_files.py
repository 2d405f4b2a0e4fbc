"""Opening a TFLite file that is given as a path or as bytes."""

import os
from pathlib import Path

from prelite.common.files import read_file
from prelite.formats.recognition import check_downloaded
from prelite.formats.tflite.reader import read_tflite
from prelite_passes.ir import Module

File = str | os.PathLike[str] | bytes


def open_tflite(file: File) -> tuple[bytes, Module]:
    """Return the file's bytes, and a module whose constants are views of them."""
    if isinstance(file, bytes):
        return file, read_tflite(file)
    check_downloaded(Path(file))
    content = read_file(Path(file))
    return content, read_tflite(content, str(file))
