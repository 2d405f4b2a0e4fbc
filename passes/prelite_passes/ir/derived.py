"""The attributes that only repeat a node's operands' and results' types."""

from collections.abc import Mapping, Sequence
from typing import Any

from prelite_passes.ir.definitions import OpDefinition, Port
from prelite_passes.ir.graph import Node, Value
from prelite_passes.ir.types import AttrRef


def missing_attributes(node: Node, definition: OpDefinition) -> dict[str, Any]:
    found: dict[str, Any] = {}
    _derive(definition.outputs, node.outputs, node.attrs, found)
    _derive(definition.inputs, node.inputs, node.attrs, found)
    return {key: value for key, value in found.items() if key not in node.attrs}


def _derive(
    ports: Sequence[Port], values: Sequence[Value], attrs: Mapping[str, Any], found: dict[str, Any]
) -> None:
    start = 0
    for port, count in zip(ports, port_lengths(ports, len(values), found, attrs), strict=False):
        dtypes = tuple(value.type.dtype for value in values[start : start + count])
        start += count
        if port.type.number_attr:
            found.setdefault(port.type.number_attr, count)
        if None in dtypes:
            continue
        if port.type.type_list_attr:
            found.setdefault(port.type.type_list_attr, dtypes)
        elif isinstance(port.type.dtype, AttrRef) and dtypes:
            dtype = dtypes[0]
            found.setdefault(port.type.dtype.name, getattr(dtype, "base", dtype))


def port_lengths(
    ports: Sequence[Port], total: int, found: Mapping[str, Any], attrs: Mapping[str, Any]
) -> list[int]:
    """Return how many of `total` values each port takes, or nothing if that is ambiguous."""
    lengths: list[int | None] = []
    open_keys = []
    for port in ports:
        key = port.type.number_attr or port.type.type_list_attr
        known = attrs.get(key, found.get(key)) if key else 1
        length = len(known) if isinstance(known, tuple) else known
        lengths.append(length if isinstance(length, int) else None)
        if not isinstance(length, int):
            open_keys.append(key)
    if len(set(open_keys)) > 1:
        return []
    rest = total - sum(length or 0 for length in lengths)
    return [rest // len(open_keys) if length is None else length for length in lengths]
