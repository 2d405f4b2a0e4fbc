"""The markers that carry a composite through TensorFlow's converter, which would inline it.

A marker is a function that returns its arguments, and that the converter turns into a custom op.
One takes the composite's operands, and one its results. The second also takes a result of the
first, which pairs the two, and its name holds the composite's name and attributes.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from prelite_passes.analysis.interfaces import implemented_api
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Function, FunctionRef, ShapeAttr, Tensor

BEGIN = "PreliteCompositeBegin"
END = "PreliteCompositeEnd_"


def is_marker(function: Function) -> bool:
    return getattr(function.attrs.get("_implements"), "name", "").startswith((BEGIN, END))


@dataclass(frozen=True)
class Interface:
    """What a composite tells a delegate."""

    name: str
    attributes: Mapping[str, Any]
    """Numbers, text, and lists and maps of those."""

    @classmethod
    def of(cls, composite: Function) -> Self:
        stated = composite.attrs.get("_implements") or implemented_api(composite)
        if not isinstance(stated, FunctionRef):
            return cls(stated if isinstance(stated, str) else composite.name, {})
        for key, value in stated.attrs.items():
            if "\0" in key or _plain(value) is None:
                message = f"the attribute {key!r} of the composite {stated.name!r} cannot be stored"
                hint = "use numbers, text, types, shapes and lists of those"
                raise PreliteError(message, composite.where(), hint)
        return cls(stated.name, {key: _plain(value) for key, value in stated.attrs.items()})

    @property
    def marker_name(self) -> str:
        return END + json.dumps([self.name, self.attributes]).encode().hex()

    @classmethod
    def from_marker_name(cls, name: str) -> Self:
        return cls(*json.loads(bytes.fromhex(name.removeprefix(END))))


def _plain(value: Any) -> Any:
    """The attribute in the types that a flexbuffer has, or None if it has no such form."""
    match value:
        case bool() | int() | float() | str():
            return value
        case bytes():
            return value.decode(errors="surrogateescape")
        case DType():
            return str(value)
        case ShapeAttr(shape) if shape is not None:
            return [-1 if size is None else size for size in shape]
        case Tensor() if value.array is not None:
            return _plain(value.array.tolist())
        case tuple() | list():
            items = list(map(_plain, value))
            return None if None in items else items
    return None
