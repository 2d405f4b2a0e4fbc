"""Attribute values, and the mapping that decodes them only when a pass reads them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from prelite_passes.ir.lazy_numpy import Array as Array
from prelite_passes.ir.types import DType, Shape


class Tensor:
    """A constant whose elements are decoded on first use. `origin` is its reader's own record."""

    def __init__(
        self, dtype: DType, shape: Shape, load: Callable[[], Array | None], origin: Any = None
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.origin = origin
        self._load = load

    @staticmethod
    def of(array: Array) -> "Tensor":
        return Tensor(DType.of(array), array.shape, lambda: array)

    @cached_property
    def array(self) -> Array | None:
        """Return the elements, or None if numpy cannot hold them."""
        return self._load()


@dataclass(frozen=True, slots=True)
class ShapeAttr:
    shape: Shape


@dataclass(frozen=True, slots=True)
class FunctionRef:
    """A function's name, with the values that it binds to the function's placeholders."""

    name: str
    attrs: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class Opaque:
    """An attribute that only its own format understands, and the functions that it names."""

    content: Any = field(hash=False)
    references: tuple[str, ...] = ()


class AttributeSource(Protocol):
    """A format's undecoded attributes. They never change, so copies of a node can share them."""

    def keys(self) -> Iterable[str]: ...

    def __contains__(self, key: str) -> bool: ...

    def decode(self, key: str) -> Any: ...

    def function_keys(self) -> Iterable[str]:
        """The keys whose values may name a function."""


_REMOVED = object()


class Attributes(MutableMapping[str, Any]):
    """A mapping of edits laid over a source, so that a writer can copy whatever no pass has set.

    A value is a bool, int, float, str, DType, ShapeAttr, Tensor, FunctionRef, AttrRef or Opaque,
    or a tuple or dict of them.
    """

    __slots__ = ("_edits", "revision", "source")

    def __init__(
        self, values: dict[str, Any] | None = None, source: AttributeSource | None = None
    ) -> None:
        self._edits = {} if values is None else values
        self.source = source
        self.revision = 0
        """A count that grows with each edit, so that an analysis can tell whether any happened."""

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key, _REMOVED)) is _REMOVED:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        if key in self._edits:
            return self._edits[key] is not _REMOVED
        return self.source is not None and key in self.source

    def get(self, key: str, default: Any = None) -> Any:
        if key in self._edits:
            value = self._edits[key]
            return default if value is _REMOVED else value
        if self.source is not None and key in self.source:
            return self.source.decode(key)
        return default

    def __setitem__(self, key: str, value: Any) -> None:
        self._edits[key] = value
        self.revision += 1

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._edits[key] = _REMOVED
        self.revision += 1

    def __iter__(self) -> Iterator[str]:
        # Protobuf maps have no stable order, so the keys are sorted to make the output repeatable.
        keys = {*self._edits, *(self.source.keys() if self.source is not None else ())}
        return iter(sorted(key for key in keys if self._edits.get(key) is not _REMOVED))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> "Attributes":
        return Attributes(self._edits.copy(), self.source)

    def without(self, *keys: str) -> "Attributes":
        copy = self.copy()
        copy._edits.update({key: _REMOVED for key in keys if key in self})
        return copy

    def edited_keys(self) -> Iterable[str]:
        """The keys that were set or removed since reading."""
        return self._edits.keys()

    def removed_keys(self) -> list[str]:
        return [key for key, value in self._edits.items() if value is _REMOVED]

    def function_keys(self) -> list[str]:
        """The keys whose values name functions, found without decoding the others."""
        edits = self._edits
        keys = [key for key, value in edits.items() if isinstance(value, _MAY_NAME_FUNCTIONS)]
        if self.source is not None:
            keys += [key for key in self.source.function_keys() if key not in edits]
        return sorted(keys)


_MAY_NAME_FUNCTIONS = (FunctionRef, tuple, dict, Opaque)


def function_names(value: Any) -> Iterator[str]:
    """The functions that an attribute value names, at any depth."""
    if isinstance(value, FunctionRef):
        yield value.name
        for inner in value.attrs.values():
            yield from function_names(inner)
    elif isinstance(value, tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from function_names(inner)
    elif isinstance(value, Opaque):
        yield from value.references
