"""The schema's tables as attribute values, for the fields that no pass needs to understand."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, DType, Tensor

MAX_BYTES = 2**31 - 1
TABLE = "table"
"""The key under which a dictionary names the table that it stands for."""


def members(enumeration: type) -> dict[int, str]:
    """The names in one of the schema's enumerations, by number."""
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


DTYPES = {code: DType.named(name.lower()) for code, name in members(schema.TensorType).items()}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def type_code(dtype: object) -> int:
    if not isinstance(dtype, DType) or dtype not in _CODES:
        raise PreliteError(f"TFLite has no element type {dtype}")
    return _CODES[dtype]


def text_of(raw: bytes | None) -> str:
    """Decode a name. It need not be UTF-8, and goes back into the file as it was."""
    return (raw or b"").decode(errors="surrogateescape")


def bytes_of(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def byte_tensor(raw: bytes | memoryview | Array) -> Tensor:
    return Tensor.of(np.frombuffer(raw, np.uint8))


def flattened(array: Array) -> Array:
    """Return the array as one contiguous vector.

    Text can state one value for a constant of any size, so the size is checked first.
    """
    if array.nbytes > MAX_BYTES:
        raise PreliteError(f"this constant has {array.nbytes:,} bytes, and TFLite takes 2 GB")
    return np.ascontiguousarray(array).reshape(-1)


def bytes_in(tensor: Any) -> Array:
    if not isinstance(tensor, Tensor) or tensor.array is None or tensor.array.dtype.hasobject:
        raise PreliteError("stored bytes are missing, or are not a tensor of numbers")
    return flattened(tensor.array).view(np.uint8)


@cache
def fields_in(table: type) -> dict[str, tuple[str, Any]]:
    """Map each field's name in the schema to its name in the object API and its default."""
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", field).lower(): (field, default)
        for field, default in vars(table()).items()
    }


def other_fields(table: Any, handled: Collection[str] = ()) -> dict[str, Any]:
    """The table's fields that are not at their defaults, less those that the caller handles."""
    found = {}
    for key, (field, default) in fields_in(table.__class__).items():
        value = None if key in handled else getattr(table, field)
        if value is not None and (default is None or value != default):
            found[key] = _as_attribute(value)
    return found


def _as_attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return Tensor.of(value)
    if isinstance(value, bytes):
        return text_of(value)
    if isinstance(value, list):
        return tuple(map(_as_attribute, value))
    if isinstance(value, bool | int | float):
        return value
    return {TABLE: type(value).__name__.removesuffix("T"), **other_fields(value)}


def set_other_fields(table: Any, values: Mapping[str, Any]) -> Any:
    """The inverse of `other_fields`. It returns `table`."""
    known = fields_in(table.__class__)
    for key, value in values.items():
        if key not in known:
            name = type(table).__name__.removesuffix("T")
            raise PreliteError(f"TFLite's table {name} has no field '{key}'")
        setattr(table, known[key][0], _as_field(value))
    return table


def _as_field(value: Any) -> Any:
    if isinstance(value, Tensor):
        # Only for a list does the schema, and not the array, decide how wide the elements are.
        return None if value.array is None else flattened(value.array).tolist()
    if isinstance(value, str):
        return bytes_of(value)
    if isinstance(value, tuple):
        return list(map(_as_field, value))
    if isinstance(value, Mapping):
        if (table := getattr(schema, f"{value.get(TABLE)}T", None)) is None:
            raise PreliteError(f"TFLite has no table '{value.get(TABLE)}'")
        return set_other_fields(table(), {key: v for key, v in value.items() if key != TABLE})
    return value
