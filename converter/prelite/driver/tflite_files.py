"""A TFLite file that the user hands over, as a path or as bytes."""

import os
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from prelite.common.files import read_file
from prelite.formats.recognition import check_downloaded
from prelite.tflite import flatbuffer
from prelite_passes.errors import PreliteError

File = str | os.PathLike[str] | bytes


def read_tflite(file: File) -> tuple[bytes, schema.ModelT]:
    if not isinstance(file, bytes):
        check_downloaded(Path(file))
    content, place = (file, "") if isinstance(file, bytes) else (read_file(Path(file)), str(file))
    try:
        model = flatbuffer.parse(content)
    except PreliteError as error:
        raise PreliteError(error.message, place, error.hint) from None
    if not model.subgraphs:
        raise PreliteError("the TFLite file holds no graph", place)
    return content, model
