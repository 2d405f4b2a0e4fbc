"""What TensorFlow's registry, or TFLite's schema, says about an op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from prelite_passes.ir.types import UNKNOWN, AttrRef, DType, Type


class Port(NamedTuple):
    """A named input or output of an op, which may be a list."""

    name: str
    type: Type

    def expand(self, attrs: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[Type] | None:
        """Return the type of each value, or None if `attrs` leave their number open."""
        dtype, _, _, number_attr, type_list_attr, *_ = self.type
        if type_list_attr:
            dtypes = attrs.get(type_list_attr, defaults.get(type_list_attr))
            return [Type(each) for each in dtypes] if isinstance(dtypes, tuple) else None
        if isinstance(dtype, AttrRef):
            dtype = attrs.get(dtype.name, defaults.get(dtype.name))
        type = Type(dtype) if isinstance(dtype, DType | AttrRef) else UNKNOWN
        if not number_attr:
            return [type]
        count = attrs.get(number_attr, defaults.get(number_attr))
        return [type] * count if isinstance(count, int) and count <= MAX_LIST_LENGTH else None


MAX_LIST_LENGTH = 1_000_000


class AttributeDefinition(NamedTuple):
    kind: str
    """The attribute's type as TensorFlow spells it, such as `int`, `type` or `list(shape)`."""
    allowed: tuple[Any, ...] = ()
    """The allowed values. If it is empty, any value is allowed."""


@dataclass(frozen=True, slots=True)
class OpDefinition:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    defaults: Mapping[str, Any]
    is_stateful: bool
    attributes: Mapping[str, AttributeDefinition] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    """The attributes that a node may lack even though they have no default."""

    def output_types(self, attrs: Mapping[str, Any]) -> list[Type] | None:
        """Return the type of each output, or None if `attrs` leave their number open."""
        types: list[Type] = []
        for port in self.outputs:
            if (more := port.expand(attrs, self.defaults)) is None:
                return None
            types += more
        return types

    def output_range(self, name: str, attrs: Mapping[str, Any]) -> range | None:
        """Return the indices of the outputs that are called `name`."""
        start = 0
        for port in self.outputs:
            count = len(port.expand(attrs, self.defaults) or ()) if port.type.is_list else 1
            if port.name == name:
                return range(start, start + count)
            start += count
        return None


class OpRegistry(Protocol):
    def get(self, op: str, /) -> OpDefinition | None: ...
