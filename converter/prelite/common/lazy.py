"""Sequences that make each item when it is asked for, so that memory does not grow with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import numpy as np

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


@dataclass(frozen=True, eq=False)
class _Mapped(Sequence[_Item]):
    function: Callable[[Any], _Item]
    keys: Sequence[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[_Item]:
        return map(self.function, self.keys)

    @overload
    def __getitem__(self, index: int) -> _Item: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[_Item]: ...
    def __getitem__(self, index: int | slice) -> _Item | Sequence[_Item]:
        if isinstance(index, slice):
            return _Mapped(self.function, self.keys[index])
        return self.function(self.keys[index])


def mapped(function: Callable[[_Key], _Item], items: Sequence[_Key]) -> Sequence[_Item]:
    """Apply `function` to each item at each access. A slice of the result is lazy too."""
    return _Mapped(function, items)


def subset(items: Sequence[_Item], indices: Sequence[int]) -> Sequence[_Item]:
    """The items at these indices, in the order of the indices."""
    return mapped(items.__getitem__, indices)


def spread(items: Sequence[_Item], count: int) -> Sequence[_Item]:
    """Return up to `count` evenly spaced items, so that sorted items are covered evenly."""
    return subset(items, np.linspace(0, len(items) - 1, min(count, len(items)), dtype=int).tolist())
