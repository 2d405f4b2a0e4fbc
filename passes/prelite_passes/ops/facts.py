"""What is known about one value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from prelite_passes.ir import Array, Shape, Tensor


class Symbol:
    """A size that is not known, but is the same wherever this object appears."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "?"


Dim = int | Symbol
Dims = tuple[Dim, ...] | None
Element = Dim | None
"""An element of a small integer tensor: a number, a size, or unknown."""

MAX_ELEMENTS = 64
"""Integer tensors up to this size are followed element by element."""


@dataclass(frozen=True, slots=True)
class Items:
    """The contents of a TensorList."""

    length: Dim
    dims: Dims
    written: bool
    """Whether any item has been written. If not, `dims` are only those that were declared."""


@dataclass(frozen=True, slots=True, eq=False)
class Fact:
    dims: Dims = None
    constant: Tensor | None = None
    elements: Array | None = None
    """For a tensor that is known only in part, an array of `Element`."""
    target: "Fact | None" = None
    """For a resource handle, the fact about what reading it gives."""
    items: Items | None = None
    depth: int = 0
    """How many ops stand between `constant` and stored values."""

    @staticmethod
    def of(array: Array) -> "Fact":
        return Fact(array.shape, Tensor.of(array))

    @property
    def shape(self) -> Shape:
        return shape_of(self.dims)

    @property
    def array(self) -> Array | None:
        """The value, if it is the same on every run. Asking may take TensorFlow to compute it."""
        return None if self.constant is None else self.constant.array

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        sizes = tuple(dim for dim in self.dims or () if isinstance(dim, int))
        return sizes if sizes == self.dims else None

    @property
    def is_small(self) -> bool:
        return (sizes := self.sizes) is not None and math.prod(sizes) <= MAX_ELEMENTS

    def has_shape_of(self, other: "Fact") -> bool:
        """Whether the shapes are equal on every run. Open sizes must be the same symbol."""
        return self.dims is not None and self.dims == other.dims

    def partial(self) -> Array | None:
        """A small integer tensor as an array of `Element`."""
        if self.elements is not None or not self.is_small:
            return self.elements
        if (array := self.array) is not None:
            return array.astype(object)
        return np.full(self.sizes or (), None, object)

    def listed(self) -> list[Element] | None:
        return None if (elements := self.partial()) is None else list(elements.flat)

    def scalar(self) -> Element:
        listed = self.listed()
        return listed[0] if listed and len(listed) == 1 else None


UNKNOWN = Fact()


def shape_of(dims: Dims) -> Shape:
    return None if dims is None else tuple(d if isinstance(d, int) else None for d in dims)


def as_dim(element: Element) -> Dim:
    return Symbol() if element is None or (isinstance(element, int) and element < 0) else element


def as_dims(elements: Iterable[Element] | None) -> Dims:
    return None if elements is None else tuple(map(as_dim, elements))


def refined(dims: Dims, hint: Shape) -> Dims:
    """Return `dims`, with the sizes filled in that only `hint` knows."""
    if dims is None or hint is None:
        return as_dims(hint) if dims is None else dims
    if len(dims) != len(hint):
        return dims
    return tuple(
        size if isinstance(dim, Symbol) and size is not None else dim
        for dim, size in zip(dims, hint, strict=True)
    )


class Joiner:
    """Finds what holds of a value that may come from several places, as in a loop or a branch."""

    def __init__(self) -> None:
        self._widened: set[Symbol] = set()

    def join(self, known: Fact, other: Fact) -> Fact:
        """Return the fact that covers both, which is `known` itself if that covers `other`."""
        if known is other:
            return known
        same_constant = known.constant is other.constant or _equal_scalars(known, other)
        joined = replace(
            known,
            dims=self.join_dims(known.dims, other.dims),
            constant=known.constant if same_constant else None,
            elements=known.elements if known.elements is other.elements else None,
            target=known.target if known.target is other.target else None,
            items=self._join_items(known.items, other.items),
        )
        unchanged = (joined.dims, joined.items) == (known.dims, known.items) and all(
            getattr(joined, name) is getattr(known, name)
            for name in ("constant", "elements", "target")
        )
        return known if unchanged else joined

    def join_dims(self, known: Dims, other: Dims) -> Dims:
        if known is None or other is None or len(known) != len(other):
            return None
        return tuple(self._join_dim(a, b) for a, b in zip(known, other, strict=True))

    def _join_dim(self, known: Dim, other: Dim) -> Dim:
        if known == other or known in self._widened:
            return known
        self._widened.add(symbol := Symbol())
        return symbol

    def _join_items(self, known: Items | None, other: Items | None) -> Items | None:
        if known is None or other is None:
            return None
        if known.written == other.written:
            dims = self.join_dims(known.dims, other.dims)
        else:
            dims = known.dims if known.written else other.dims
        length = self._join_dim(known.length, other.length)
        return Items(length, dims, known.written or other.written)


def _equal_scalars(first: Fact, second: Fact) -> bool:
    if first.dims != () or second.dims != () or not (first.constant and second.constant):
        return False
    return first.array is not None and bool(first.array == second.array)
