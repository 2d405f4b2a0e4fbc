"""Arithmetic on dimensions, for the rules that give an op's shape."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

from prelite_passes.ir import Node
from prelite_passes.ops.facts import Dim, Element, Fact, Symbol, as_dim
from prelite_passes.ops.formulas import Formula

T = TypeVar("T")
NO_NUMBERS: tuple[int, ...] = ()
"""The default of an attribute that is a list of integers."""


class UnknownError(Exception):
    """Something that a rule needs is not known, or the file gives nonsense for it."""


def need(holds: object) -> None:
    if not holds:
        raise UnknownError


def dims_of(fact: Fact, rank: int | None = None) -> list[Dim]:
    if fact.dims is None or rank not in (None, len(fact.dims)):
        raise UnknownError
    return list(fact.dims)


def elements_of(fact: Fact, count: int | None = None) -> list[Element]:
    elements = fact.listed()
    if elements is None or count not in (None, len(elements)):
        raise UnknownError
    need(all(isinstance(each, int | Symbol | None) for each in elements))
    return elements


def numbers_of(fact: Fact, count: int | None = None) -> list[int]:
    numbers = [each for each in elements_of(fact, count) if isinstance(each, int)]
    need(len(numbers) == len(elements_of(fact)))
    return numbers


def sizes_of(fact: Fact, count: int | None = None) -> tuple[Dim, ...]:
    return tuple(map(as_dim, elements_of(fact, count)))


def axis_in(axis: int, rank: int) -> int:
    need(-rank <= axis < rank)
    return axis % rank


def attribute(node: Node, key: str, default: T) -> T:
    """Read an attribute that must have the default's kind. A list holds integers."""
    value: Any = node.attrs.get(key, default)
    need(isinstance(value, type(default)))
    need(not isinstance(value, tuple) or all(isinstance(each, int) for each in value))
    found: T = value
    return found


def total(combine: Callable[[list[Any]], Dim], dims: Sequence[Dim]) -> Dim:
    is_exact = all(isinstance(dim, int | Formula) for dim in dims)
    return combine(list(dims)) if is_exact else Symbol()


def broadcast(*operands: Sequence[Dim]) -> tuple[Dim, ...]:
    result: list[Dim] = []
    for dims in zip_longest(*map(reversed, operands), fillvalue=1):
        others = list(dict.fromkeys(dim for dim in dims if dim != 1))
        known = next((dim for dim in others if isinstance(dim, int)), None)
        result.append(others[0] if len(others) == 1 else as_dim(known) if others else 1)
    return tuple(reversed(result))


def inserted(dims: Sequence[Dim], axis: int, size: Dim) -> tuple[Dim, ...]:
    axis = axis_in(axis, len(dims) + 1)
    return (*dims[:axis], size, *dims[axis:])


def replaced(dims: Sequence[Dim], axis: int, *sizes: Dim) -> tuple[Dim, ...]:
    axis = axis_in(axis, len(dims))
    return (*dims[:axis], *sizes, *dims[axis + 1 :])


def common(operands: Sequence[Fact]) -> list[Dim]:
    """Merge what is known about shapes that have to be equal."""
    ranked = [operand.dims for operand in operands if operand.dims is not None]
    need(len(set(map(len, ranked))) == 1)
    return [
        max(dims, key=lambda dim: (isinstance(dim, int), isinstance(dim, Formula)))
        for dims in zip(*ranked, strict=True)
    ]
