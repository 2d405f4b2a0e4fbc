"""The attributes of a composite, in the form in which a delegate reads them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from prelite.formats.tflite import tables
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array


def pack(attributes: Mapping[str, Any]) -> Array:
    builder = flexbuffers.Builder()
    _add(builder, attributes)
    return np.frombuffer(builder.Finish(), np.uint8)


def _add(builder: flexbuffers.Builder, value: Any) -> None:
    """Add a value to the flexbuffer.

    The library's own `Add` takes only ASCII keys, and only text that is valid UTF-8.
    """
    if isinstance(value, Mapping):
        with builder.Map():
            for key, each in value.items():
                builder.Key(tables.bytes_of(key))
                _add(builder, each)
    elif isinstance(value, list | tuple):
        with builder.Vector():
            for each in value:
                _add(builder, each)
    elif isinstance(value, str):
        stored = tables.bytes_of(value)
        builder.Add(value if stored.decode(errors="replace") == value else stored)
    elif isinstance(value, bool | int | float):
        builder.Add(value)
    else:
        raise PreliteError("a composite's attributes must be numbers, text, lists or dictionaries")
