"""Arithmetic on sizes and loop counters, done while translating and not in the graph.

JAX computes each open shape and each slice's bounds with scalar ops. As linear forms they cancel,
so that a slice is seen to take a whole axis, or an index to need no clamping.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prelite_passes.ir import Array, Node
from prelite_passes.stablehlo.program import name_of

_MAX_FACTOR, _MAX_OFFSET = 64, 2**30
"""A form within these limits does not overflow int32, which would change how it compares."""


@dataclass(frozen=True, eq=False)
class Unknown:
    """An int32 scalar of the graph."""

    number: int
    """Puts the terms of a sum in an order that is the same on every run."""
    is_natural: bool
    """Whether the scalar is known to be at least 0."""
    most: "Linear | None" = None


@dataclass(frozen=True)
class Linear:
    offset: int = 0
    terms: tuple[tuple[Unknown, int], ...] = ()

    @staticmethod
    def of(unknown: Unknown) -> "Linear":
        return Linear(0, ((unknown, 1),))

    @property
    def value(self) -> int | None:
        return None if self.terms else self.offset

    def __add__(self, other: "Linear | int") -> "Linear":
        other = Linear(other) if isinstance(other, int) else other
        factors = Counter(dict(self.terms))
        factors.update(dict(other.terms))
        terms = sorted(factors.items(), key=lambda term: term[0].number)
        return Linear(self.offset + other.offset, tuple(term for term in terms if term[1]))

    def __mul__(self, factor: int) -> "Linear":
        return Linear(self.offset * factor, tuple((u, n * factor) for u, n in self.terms if factor))

    def __sub__(self, other: "Linear | int") -> "Linear":
        return self + other * -1

    def is_at_least(self, other: "Linear | int") -> bool:
        """Whether this form is at least `other` on every run."""
        rest = self - other
        while bounded := [(u, n) for u, n in rest.terms if n < 0 and u.most is not None]:
            unknown, factor = bounded[-1]
            rest += ((unknown.most or ZERO) - Linear.of(unknown)) * factor
        return rest.offset >= 0 and all(u.is_natural and n > 0 for u, n in rest.terms)


ZERO, ONE = Linear(0), Linear(1)


class _NotLinearError(Exception):
    pass


def _known(form: Linear) -> int:
    if form.value is None:
        raise _NotLinearError
    return form.value


def _ordered(x: Linear, y: Linear) -> tuple[Linear, Linear]:
    if not (y.is_at_least(x) or x.is_at_least(y)):
        raise _NotLinearError
    return (x, y) if y.is_at_least(x) else (y, x)


def _quotient(x: Linear, y: Linear) -> Linear:
    dividend, divisor = _known(x), _known(y)
    if not divisor:
        raise _NotLinearError
    return Linear(abs(dividend) // abs(divisor) * (1 if dividend * divisor > 0 else -1))


_BY_ELEMENT: dict[str, Callable[..., Linear]] = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "negate": lambda x: x * -1,
    "convert": lambda x: x,
    "multiply": lambda x, y: y * _known(x) if y.terms else x * y.offset,
    "divide": _quotient,
    "remainder": lambda x, y: x - y * _quotient(x, y).offset,
    "sign": lambda x: Linear(int(np.sign(_known(x)))),
    "minimum": lambda x, y: _ordered(x, y)[0],
    "maximum": lambda x, y: _ordered(x, y)[1],
    "clamp": lambda low, x, high: _ordered(_ordered(low, x)[1], high)[0],
}


def as_forms(tensor: Array) -> Array:
    return np.asarray(np.frompyfunc(Linear, 1, 1)(tensor.astype(object)), object)


def evaluate(node: Node, operands: list[Array], shape: tuple[int, ...]) -> Array | None:
    """Evaluate the op on arrays of `Linear` forms, or return None if its result is not linear."""
    name = name_of(node)
    if name == "concatenate":
        return np.concatenate(operands, node.attrs["dimension"])
    if name == "reshape" or (
        name == "broadcast_in_dim" and operands[0].size == 1 == np.prod(shape)
    ):
        return operands[0].reshape(shape)
    if name not in _BY_ELEMENT:
        return None
    try:
        result = np.asarray(np.frompyfunc(_BY_ELEMENT[name], len(operands), 1)(*operands), object)
    except _NotLinearError:
        return None
    factors = (abs(factor) for form in result.flat for _, factor in form.terms)
    is_small = all(abs(form.offset) < _MAX_OFFSET for form in result.flat)
    return result if is_small and max(factors, default=0) <= _MAX_FACTOR else None


def decide(direction: str, x: Linear, y: Linear) -> bool | None:
    """The result of a comparison, if it is the same on every run."""
    if direction in ("GT", "LE"):
        x, y, direction = y, x, "LT" if direction == "GT" else "GE"
    is_less = y.is_at_least(x + 1)
    if direction in ("EQ", "NE"):
        is_decided = x == y or is_less or x.is_at_least(y + 1)
        return (x == y) == (direction == "EQ") if is_decided else None
    return is_less == (direction == "LT") if is_less or x.is_at_least(y) else None
