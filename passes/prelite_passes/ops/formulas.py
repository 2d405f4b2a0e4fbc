"""Open sizes as exact formulas, such as `(length - 2) // 4` or `3 * batch`.

A formula is a polynomial with whole coefficients. Its factors are variables, quotients that are
rounded down, and values that are clamped at zero. Every variable is at least 1. Two formulas
compare equal only if they are equal for all values of the variables, and a result that does not
depend on any variable is a plain `int`.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from prelite_passes.ops.facts import Symbol


@dataclass(frozen=True)
class _Quotient:
    dividend: "Formula"
    divisor: int

    def __str__(self) -> str:
        return f"(({self.dividend}) // {self.divisor})"


@dataclass(frozen=True)
class _Clamped:
    operand: "Formula"

    def __str__(self) -> str:
        return f"max(0, {self.operand})"


_Factors = tuple[str | _Quotient | _Clamped, ...]
_Term = tuple[_Factors, int]


class Formula(Symbol):
    """A symbol that knows how it follows from the variables. It has `+`, `-`, `*`, `//` and `%`."""

    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[_Term]) -> None:
        self.terms = tuple(sorted(terms, key=_degree_and_names, reverse=True))

    @staticmethod
    def variable(name: str) -> "Formula":
        return Formula([((name,), 1)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        return " + ".join(
            " * ".join(map(str, factors if factors and n == 1 else (n, *factors)))
            for factors, n in self.terms
        )

    def __add__(self, other: "Exact") -> "Exact":
        return _collected([*self.terms, *_terms(other)])

    def __mul__(self, other: "Exact") -> "Exact":
        return _collected(
            (tuple(sorted((*ours, *theirs), key=str)), m * n)
            for ours, m in self.terms
            for theirs, n in _terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Exact":
        return self * -1

    def __sub__(self, other: "Exact") -> "Exact":
        return self + -other

    def __rsub__(self, other: int) -> "Exact":
        return -self + other

    def __floordiv__(self, divisor: int) -> "Exact":
        if divisor < 0:
            return -self // -divisor
        whole = _collected((factors, n // divisor) for factors, n in self.terms)
        rest = _collected((factors, n % divisor) for factors, n in self.terms)
        if isinstance(rest, int):
            return whole
        shared = math.gcd(divisor, *(n for factors, n in rest.terms if factors))
        reduced = Formula((factors, n // shared) for factors, n in rest.terms if n // shared)
        return whole + Formula([((_Quotient(reduced, divisor // shared),), 1)])

    def __mod__(self, divisor: int) -> "Exact":
        return self - self // divisor * divisor


Exact = int | Formula


def product(sizes: Iterable[Exact]) -> Exact:
    result: Exact = 1
    for size in sizes:
        result *= size
    return result


def maximum(first: Exact, second: Exact) -> Exact:
    excess = first - second
    if is_never_negative(excess):
        return first
    if isinstance(excess, int) or is_never_negative(-excess):
        return second
    if excess.terms[0][1] < 0:  # The order of the operands must not change the result's form.
        return maximum(second, first)
    return second + Formula([((_Clamped(excess),), 1)])


def minimum(first: Exact, second: Exact) -> Exact:
    return first + second - maximum(first, second)


def assuming_positive(size: Exact) -> Exact:
    """Simplify `max(0, n)` to `n`, which holds for an axis that is not empty."""
    match _terms(size):
        case [((_Clamped(operand),), 1)]:
            return operand
    return size


def quotient(dividend: Exact, divisor: Exact) -> Exact | None:
    """Return `dividend // divisor`, or None if no formula gives it."""
    if isinstance(divisor, int):
        return dividend // divisor if divisor else None
    shared = math.gcd(*(n for _, n in divisor.terms))
    primitive = divisor // shared
    leading, coefficient = _terms(primitive)[0]
    result: Exact = 0
    while terms := _terms(dividend):  # This is long division, which must leave no remainder.
        factors, n = terms[0]
        if Counter(leading) - Counter(factors) or n % coefficient:
            return None
        left = tuple((Counter(factors) - Counter(leading)).elements())
        step = _collected([(left, n // coefficient)])
        result, dividend = result + step, dividend - step * primitive
    return result // shared


def ratio(first: Exact, second: Exact) -> Fraction | None:
    """Return `first / second` if it is the same for all values of the variables, and not zero."""
    if not (first and second):
        return None
    m, n = _terms(first)[0][1], _terms(second)[0][1]
    return Fraction(m, n) if first * n == second * m else None


def variables_of(size: Exact) -> set[str]:
    found: set[str] = set()
    for factor in (each for factors, _ in _terms(size) for each in factors):
        if isinstance(factor, str):
            found.add(factor)
        else:
            inner = factor.dividend if isinstance(factor, _Quotient) else factor.operand
            found |= variables_of(inner)
    return found


def slope(size: Exact, variable: str) -> Fraction:
    """Return the size's average growth for each unit of `variable`. Products do not count."""
    return _linear_lower_bound(size)[0].get((variable,), Fraction(0))


def is_never_negative(size: Exact) -> bool:
    """Return whether the size can be proved to be at least 0 for all values of the variables."""
    if all(n > 0 for _, n in _terms(size)):  # No factor is ever negative.
        return True
    coefficients, constant = _linear_lower_bound(size)
    # A product is at least 1 if it has only variables.
    of_variables = (n for key, n in coefficients.items() if all(isinstance(f, str) for f in key))
    return min(coefficients.values(), default=0) >= 0 and constant + sum(of_variables) > -1


def _linear_lower_bound(size: Exact) -> tuple[dict[_Factors, Fraction], Fraction]:
    """Replace each quotient with a true division, less the most that its rounding can take away."""
    coefficients: dict[_Factors, Fraction] = {}
    pending = [(factors, Fraction(n)) for factors, n in _terms(size)]
    for factors, n in pending:
        match factors:
            case (_Quotient(dividend, divisor),):
                pending += [(inner, n * m / divisor) for inner, m in dividend.terms]
                pending.append(((), -max(n, Fraction(0)) * (divisor - 1) / divisor))
            case _:
                coefficients[factors] = coefficients.get(factors, Fraction(0)) + n
    constant = coefficients.pop((), Fraction(0))
    return coefficients, constant


def _terms(size: Exact) -> tuple[_Term, ...]:
    if isinstance(size, Formula):
        return size.terms
    return (((), size),) if size else ()


def _collected(terms: Iterable[_Term]) -> Exact:
    """Add up the terms that have the same factors."""
    sums = Counter[_Factors]()
    for factors, n in terms:
        sums[factors] += n
    kept = [(factors, n) for factors, n in sums.items() if n]
    return Formula(kept) if any(factors for factors, _ in kept) else sums[()]


def _degree_and_names(term: _Term) -> tuple[int, list[str]]:
    return len(term[0]), list(map(str, term[0]))
