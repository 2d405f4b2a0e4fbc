"""Converting between AttrValue messages and the IR's attribute values."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from prelite.formats.graphdef.tensors import read_shape, read_tensor, write_shape, write_tensor
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Attributes, AttrRef, DType, FunctionRef, Opaque, ShapeAttr, Tensor


def _read_function(proto: Any) -> FunctionRef:
    if not proto.attr:
        return FunctionRef(proto.name)
    return FunctionRef(proto.name, {key: read_value(proto.attr[key]) for key in sorted(proto.attr)})


def _read_list(proto: Any) -> tuple[Any, ...]:
    values: list[Any] = []
    for field, items in proto.ListFields():
        values += map(_READERS[field.name], items[:])  # A slice iterates several times faster.
    return tuple(values)


_READERS: dict[str, Callable[[Any], Any]] = {
    "s": lambda raw: raw.decode(errors="surrogateescape"),
    "i": int,
    "f": float,
    "b": bool,
    "type": cache(DType),
    "shape": lambda proto: ShapeAttr(read_shape(proto)),
    "tensor": read_tensor,
    "func": _read_function,
    "placeholder": AttrRef,
    "list": _read_list,
}


def read_value(proto: Any) -> Any:
    kind = proto.WhichOneof("value")
    return _READERS[kind](getattr(proto, kind)) if kind else Opaque(proto)


class ProtoAttributes:
    """The attribute map of a NodeDef, a FunctionDef or an argument."""

    __slots__ = ("_function_keys", "entries")

    def __init__(self, entries: Any) -> None:
        self.entries = entries
        self._function_keys: list[str] | None = None

    def keys(self) -> Iterable[str]:
        return list(self.entries)

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def decode(self, key: str) -> Any:
        return read_value(self.entries[key])

    def function_keys(self) -> list[str]:
        if self._function_keys is None:
            self._function_keys = [
                key
                for key, value in self.entries.items()
                if (kind := value.WhichOneof("value")) == "func"
                or (kind == "list" and value.list.func)
            ]
        return self._function_keys


def _scalar(value: Any) -> tuple[str, Any] | None:
    match value:
        case bool():
            return "b", value
        case int():
            if not -(2**63) <= value < 2**63:
                raise PreliteError(f"a GraphDef cannot hold the number {value}")
            return "i", value
        case float():
            return "f", value
        case str():
            return "s", value.encode(errors="surrogateescape")
        case DType():
            return "type", value.code
        case AttrRef():
            return "placeholder", value.name
    return None


def write_value(value: Any, proto: Any) -> None:
    proto.Clear()
    if isinstance(value, tuple):
        proto.list.SetInParent()
        for item in value:
            if not isinstance(item, AttrRef) and (scalar := _scalar(item)):
                getattr(proto.list, scalar[0]).append(scalar[1])
            else:
                _write_message(item, lambda field: getattr(proto.list, field).add())
    elif scalar := _scalar(value):
        setattr(proto, *scalar)
    elif isinstance(value, Opaque) and isinstance(value.content, type(proto)):
        proto.CopyFrom(value.content)
    else:
        _write_message(value, lambda field: getattr(proto, field))


def _write_message(value: Any, slot: Callable[[str], Any]) -> None:
    match value:
        case ShapeAttr():
            write_shape(value.shape, slot("shape"))
        case Tensor():
            write_tensor(value, slot("tensor"))
        case FunctionRef():
            function = slot("func")
            function.name = value.name
            write_values(value.attrs, function.attr)
        case _:
            text = str(value.content if isinstance(value, Opaque) else value)
            raise PreliteError(f"a GraphDef cannot hold the attribute {text[:80]}")


def write_values(values: Mapping[str, Any], entries: Any) -> None:
    for key, value in values.items():
        write_value(value, entries[key])


def write_attributes(attrs: Attributes, entries: Any, *, prefilled: bool = False) -> None:
    """Fill an attribute map. If `prefilled`, it is already a copy of the attributes as read."""
    if not isinstance(attrs.source, ProtoAttributes):
        entries.clear()
        write_values(attrs, entries)
        return
    if not prefilled:
        entries.MergeFrom(attrs.source.entries)
    for key in attrs.edited_keys():
        if key in attrs:
            write_value(attrs[key], entries[key])
        elif key in entries:
            del entries[key]
