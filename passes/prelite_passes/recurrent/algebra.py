"""The algebra in which a loop's body is understood.

Every [batch, n] value is an affine function of atoms: the step's input, the states, and the results
of activations and products. However a cell spells its gates (one matrix product or eight,
concatenated or added, in any order), the same matrices come out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from prelite_passes.ir import Array, Value
from prelite_passes.recurrent.recurrence import NotRecurrentError

MAX_WIDTH = 16384
_MAX_TERMS = 64


@dataclass(frozen=True, eq=False)
class Source:
    """A state, or one step of a sequence."""

    value: Value
    width: int
    time_axis: int | None = None
    """The time axis of a sequence, or None for a state."""


@dataclass(frozen=True, eq=False)
class Activation:
    op: str
    argument: "Affine"


@dataclass(frozen=True, eq=False)
class Product:
    left: "Affine"
    right: "Affine"


Atom = Source | Activation | Product


@dataclass(frozen=True, eq=False)
class Affine:
    """The sum of `atom @ matrix` over `terms`, plus `bias`."""

    terms: dict[Atom, Array]
    bias: Array

    @staticmethod
    def of(atom: Atom, width: int) -> "Affine":
        if width > MAX_WIDTH:
            raise NotRecurrentError(f"it has a value more than {MAX_WIDTH} wide")
        return Affine({atom: np.eye(width, dtype=np.float32)}, np.zeros(width, np.float32))

    @staticmethod
    def joined(parts: "list[Affine]") -> "Affine":
        """Concatenate the columns."""
        heights = {atom: len(matrix) for part in parts for atom, matrix in part.terms.items()}
        terms = {
            atom: np.hstack(
                [p.terms.get(atom, np.zeros((height, p.width), np.float32)) for p in parts]
            )
            for atom, height in heights.items()
        }
        return Affine(terms, np.concatenate([part.bias for part in parts]))

    @property
    def width(self) -> int:
        return len(self.bias)

    def columns(self, indices: Array) -> "Affine":
        return _tidy({atom: m[:, indices] for atom, m in self.terms.items()}, self.bias[indices])

    def widened(self, width: int) -> "Affine":
        """Broadcast from one column."""
        return self if self.width == width else self.columns(np.zeros(width, int))

    def scaled(self, factors: Array | float) -> "Affine":
        return _tidy({atom: m * factors for atom, m in self.terms.items()}, self.bias * factors)

    def times(self, matrix: Array) -> "Affine":
        return _tidy({atom: m @ matrix for atom, m in self.terms.items()}, self.bias @ matrix)

    def plus(self, other: "Affine") -> "Affine":
        terms = dict(self.terms)
        for atom, matrix in other.terms.items():
            terms[atom] = terms[atom] + matrix if atom in terms else matrix
        return _tidy(terms, self.bias + other.bias)

    def multiplied(self, other: "Affine") -> "Affine":
        """Multiply element by element."""
        if not self.terms or not other.terms:
            return other.scaled(self.bias) if other.terms else self.scaled(other.bias)
        return Affine.of(Product(self, other), self.width)

    def equals(self, other: "Affine") -> bool:
        return (
            self.terms.keys() == other.terms.keys()
            and np.array_equal(self.bias, other.bias)
            and all(np.array_equal(m, other.terms[atom]) for atom, m in self.terms.items())
        )

    def is_just(self, source: Source) -> bool:
        return self.equals(Affine.of(source, source.width))


def _tidy(terms: dict[Atom, Array], bias: Array) -> Affine:
    return Affine({atom: matrix for atom, matrix in terms.items() if matrix.any()}, bias)


@dataclass(frozen=True)
class Factor:
    """Some columns of a state or of an activation's result."""

    atom: Source | Activation
    indices: tuple[int, ...]

    def is_all_of(self, source: Source) -> bool:
        return self.atom is source and self.indices == tuple(range(source.width))

    def activation(self) -> Activation | None:
        if not isinstance(self.atom, Activation):
            return None
        return Activation(self.atom.op, self.atom.argument.columns(np.array(self.indices)))


Polynomial = dict[tuple[Factor, ...], float]


def selection(matrix: Array) -> tuple[Array, float] | None:
    """Return the columns that the matrix picks and their common factor, if it does nothing else."""
    rows = np.abs(matrix).argmax(axis=0)
    scales = matrix[rows, np.arange(matrix.shape[1])]
    picks_one = np.count_nonzero(matrix) == len(rows) and (scales == scales[0]).all()
    return (rows, float(scales[0])) if picks_one else None


def expand(value: Affine, depth: int = 0) -> Polynomial:
    """Multiply an element-by-element formula out, and collect like terms."""
    polynomial: Polynomial = {}
    for factors, coefficient in _monomials(value, depth):
        key = tuple(sorted(factors, key=lambda factor: (id(factor.atom), factor.indices)))
        polynomial[key] = polynomial.get(key, 0.0) + coefficient
    if len(polynomial) > _MAX_TERMS:
        raise NotRecurrentError("its update has too many terms")
    return {factors: coefficient for factors, coefficient in polynomial.items() if coefficient}


def _monomials(value: Affine, depth: int) -> Iterator[tuple[tuple[Factor, ...], float]]:
    if depth > 4 or (value.bias != value.bias[0]).any():
        raise NotRecurrentError("its update is not a plain mix of its gates and states")
    yield (), float(value.bias[0])
    for atom, matrix in value.terms.items():
        if (picked := selection(matrix)) is None:
            raise NotRecurrentError("its update is not a plain mix of its gates and states")
        rows, scale = picked
        if not isinstance(atom, Product):
            yield (Factor(atom, tuple(rows.tolist())),), scale
            continue
        sides = (expand(side.columns(rows), depth + 1).items() for side in (atom.left, atom.right))
        for (left, a), (right, b) in product(*sides):
            yield left + right, scale * a * b
