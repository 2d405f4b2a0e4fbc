"""Sorts an op's name and attributes into the fields of a node."""

from typing import NamedTuple

from prelite.formats.mlir.text.attribute_parser import Entries
from prelite.formats.mlir.text.dense import Blobs
from prelite.formats.mlir.text.dictionary import Dictionary
from prelite.formats.mlir.text.op_names import CALL, CONTROL_FLOW, TERMINATORS, ir_name
from prelite.formats.mlir.text.origins import OpOrigin
from prelite.formats.mlir.text.strings import unquote
from prelite_passes.ir import Location


class Description(NamedTuple):
    """What ops with the same name and attributes have in common."""

    origin: OpOrigin
    source: Dictionary
    name: str
    device: str


def describe(name: str, entries: Entries, blobs: Blobs, location: Location) -> Description:
    op, fields = ir_name(name), {}
    for key in () if name in TERMINATORS else ("name", "device"):
        entry = entries.get(key)
        is_string = entry and entry.text.startswith('"') and entry.text.endswith('"')
        # A property called `name` belongs to the op's meaning.
        if entry and is_string and not (key == "name" and entry.is_property):
            fields[key] = entries.pop(key)
    if name in CONTROL_FLOW:
        if (entry := entries.get("is_stateless")) and entry.text in ("true", "false"):
            fields["is_stateless"] = entries.pop("is_stateless")
            op = f"Stateless{op}" if entry.text == "true" else op
    elif name == CALL and "callee" in entries and "f" not in entries:
        entries["f"] = entries.pop("callee")
    return Description(
        OpOrigin(name, op),
        Dictionary(entries, blobs, location, fields),
        unquote(fields["name"].text) if "name" in fields else "",
        unquote(fields["device"].text) if "device" in fields else "",
    )
