"""TFLite Model Metadata: the flatbuffer that tells an app what a file's ports mean.

A table is a dictionary of the fields that it has, under the names that the format gives them.
A union is a pair of its member's name and that table.
"""

import struct
from collections.abc import Iterator
from typing import Any

import flatbuffers
import numpy as np

from prelite.formats.tflite import tables
from prelite.formats.tflite.flatbuffer import damaged
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.metadata import METADATA

Table = dict[str, Any]

RGB, GRAYSCALE = 1, 2
AXIS_LABELS, VALUE_LABELS, VOCABULARY = 2, 3, 5
"""The types of an associated file."""

_ENTRY, _IDENTIFIER = "TFLITE_METADATA", b"M001"
_SCALARS = {"byte": "<b", "ubyte": "<B", "int": "<i", "uint": "<I", "float": "<f"}
_UNIONS = {
    "Properties": ("Feature", "Image", "BoundingBox", "Audio"),
    "Options": (
        *("Normalization", "ScoreCalibration", "ScoreThresholding"),
        *("BertTokenizer", "SentencePieceTokenizer", "RegexTokenizer"),
    ),
}
"""The members of each union, which are numbered from 1."""
_TABLES = {
    "Model": "name description version subgraph_metadata:[SubGraph] author license "
    "associated_files:[File] min_parser_version",
    "SubGraph": "name description input_tensor_metadata:[Tensor] output_tensor_metadata:[Tensor] "
    "associated_files:[File] input_process_units:[Unit] output_process_units:[Unit] "
    "input_tensor_groups:[Group] output_tensor_groups:[Group] custom_metadata:[Custom]",
    "Tensor": "name description dimension_names:[string] content:Content process_units:[Unit] "
    "stats:Stats associated_files:[File]",
    "File": "name description type:byte locale version",
    "Group": "name tensor_names:[string]",
    "Custom": "name data:[ubyte]",
    "Stats": "max:[float] min:[float]",
    "Content": "content_properties:Properties range:Range",
    "Range": "min:int max:int",
    "Feature": "",
    "Image": "color_space:byte default_size:Size",
    "Size": "width:uint height:uint",
    "BoundingBox": "index:[uint] type:byte coordinate_type:byte",
    "Audio": "sample_rate:uint channels:uint",
    "Unit": "options:Options",
    "Normalization": "mean:[float] std:[float]",
    "ScoreCalibration": "score_transformation:byte default_score:float",
    "ScoreThresholding": "global_score_threshold:float",
    "BertTokenizer": "vocab_file:[File]",
    "SentencePieceTokenizer": "sentencePiece_model:[File] vocab_file:[File]",
    "RegexTokenizer": "delim_regex_pattern vocab_file:[File]",
}
"""The fields of each table, in the order of their slots. One without a type is a string."""
_VECTOR_ALIGNMENT = 16
_MAX_EXPANSION = 4
"""How many times its size the metadata may unpack to, since many offsets can lead to one table."""


def model_metadata_of(module: Module) -> Table | None:
    entries = module.graph.attrs.get(METADATA, ())
    if not (entry := next((each for each in entries if each["name"] == _ENTRY), None)):
        return None
    content = tables.bytes_in(entry["data"]).tobytes()
    try:
        if content[4:8] != _IDENTIFIER:
            raise ValueError
        model: Table = _Reader(content).value("Model", 0)
    except (struct.error, ValueError, IndexError):
        raise damaged("its Model Metadata cannot be read") from None
    return model


def set_model_metadata(module: Module, model: Table) -> None:
    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, "Model", model), file_identifier=_IDENTIFIER)
    entry = {"name": _ENTRY, "data": tables.byte_tensor(bytes(builder.Output()))}
    others = (each for each in module.graph.attrs.get(METADATA, ()) if each["name"] != _ENTRY)
    module.graph.attrs[METADATA] = (*others, entry)


def unit_of(port: Table, kind: str) -> Table | None:
    """The options of a port's first process unit of this kind."""
    units = (unit["options"] for unit in port.get("process_units", ()) if "options" in unit)
    return next((options for own, options in units if own == kind), None)


def properties_of(port: Table, kind: str) -> Table | None:
    """Return the properties of the port's content, or None unless it is of this kind."""
    own, properties = port.get("content", {}).get("content_properties", ("", None))
    return dict(properties) if own == kind else None


def descriptions_of_ports(module: Module) -> list[str]:
    """What the metadata says of each port of the first subgraph, in words."""
    (graph, *_) = (model_metadata_of(module) or {}).get("subgraph_metadata") or [{}]
    lines = []
    for side in "input", "output":
        for port in graph.get(f"{side}_tensor_metadata", ()):
            units = [*port.get("process_units", ()), *graph.get(f"{side}_process_units", ())]
            unions = [port.get("content", {}).get("content_properties")]
            parts = [_in_words(*u) for u in (*unions, *(u.get("options") for u in units)) if u]
            parts += dict.fromkeys(files_named_in([port, units]))
            lines.append(f"{side} {port.get('name', '')}: {', '.join(parts)}")
    return lines


def _in_words(kind: str, fields: Table) -> str:
    numbers = (
        f"{key} {','.join(f'{each:g}' for each in np.ravel(fields[key]))}"
        for key in ("mean", "std", "sample_rate", "channels")
        if key in fields
    )
    return " ".join([kind, *numbers])


def files_named_in(value: Any) -> Iterator[str]:
    """The names of the packed files that a table refers to, at any depth."""
    if isinstance(value, dict):
        for key in "associated_files", "vocab_file", "sentencePiece_model":
            yield from (file.get("name", "") for file in value.get(key, ()))
        value = list(value.values())
    for each in value if isinstance(value, list | tuple) else ():
        yield from files_named_in(each)


def _fields(table: str) -> Iterator[tuple[int, str, str]]:
    """The slot, the name and the type of each field. A union's member is in the slot before."""
    slot = -1
    for name, _, type in (field.partition(":") for field in _TABLES[table].split()):
        slot += 2 if type in _UNIONS else 1
        yield slot, name, type or "string"


def _write(builder: flatbuffers.Builder, type: str, value: Any) -> Any:
    """Write a string, a vector or a table, and return its offset."""
    if type == "string":
        return builder.CreateString(tables.bytes_of(value))
    if type in _TABLES:
        return _write_table(builder, type, value)
    if (element := type.strip("[]")) in _SCALARS:
        array = np.array(value, _SCALARS[element])
        builder.Prep(_VECTOR_ALIGNMENT, array.nbytes)
        return builder.CreateNumpyVector(array)
    offsets = [_write(builder, element, each) for each in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def _write_table(builder: flatbuffers.Builder, table: str, values: Table) -> Any:
    slots: list[tuple[int, str, Any]] = []
    for slot, name, type in _fields(table):
        if (value := values.get(name)) is None:
            continue
        if type in _UNIONS:
            slots.append((slot - 1, "ubyte", _UNIONS[type].index(value[0]) + 1))
            type, value = value
        slots.append((slot, type, value if type in _SCALARS else _write(builder, type, value)))
    prepend = {
        "byte": builder.PrependInt8Slot,
        "ubyte": builder.PrependUint8Slot,
        "int": builder.PrependInt32Slot,
        "uint": builder.PrependUint32Slot,
        "float": builder.PrependFloat32Slot,
    }
    builder.StartObject(slots[-1][0] + 1 if slots else 0)
    for slot, type, value in slots:
        prepend.get(type, builder.PrependUOffsetTRelativeSlot)(slot, value, None)
    return builder.EndObject()


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._bytes_left = _MAX_EXPANSION * len(content)

    def value(self, type: str, at: int) -> Any:
        """The scalar at this position, or what the offset there leads to."""
        if type in _SCALARS:
            return self._number(_SCALARS[type], at)
        start = at + self._number("<I", at)
        if type in _TABLES:
            return self._table(type, start)
        length, first = self._number("<I", start), start + 4
        if type == "string":
            self._count(length)
            return tables.text_of(struct.unpack_from(f"{length}s", self._content, first)[0])
        size = struct.calcsize(_SCALARS.get(element := type.strip("[]"), "<I"))
        self._count(length * size)
        return [self.value(element, first + index * size) for index in range(length)]

    def _table(self, table: str, start: int) -> Table:
        vtable = start - self._number("<i", start)
        count = self._number("<H", vtable) // 2 - 2

        def position(slot: int) -> int | None:
            offset = self._number("<H", vtable + 4 + 2 * slot) if slot < count else 0
            return start + offset if offset else None

        values: Table = {}
        for slot, name, type in _fields(table):
            if (at := position(slot)) is None:
                continue
            if type not in _UNIONS:
                values[name] = self.value(type, at)
            elif (tag := position(slot - 1)) and (number := self.value("ubyte", tag)):
                values[name] = (member := _UNIONS[type][number - 1]), self.value(member, at)
        return values

    def _number(self, format: str, at: int) -> Any:
        if at < 0:
            raise IndexError
        return struct.unpack_from(format, self._content, at)[0]

    def _count(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ValueError
