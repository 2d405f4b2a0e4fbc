"""Small linear algebra. Each factorization is a loop over the columns."""

from typing import Any

import numpy as np

from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    Size,
    example,
    fixed,
    floats,
    lowers,
    require,
    usual,
)

_CLOSE: dict[str, Any] = {"absolute": 2e-5, "relative": 1e-4}
_SQUARE = usual(2, 4, 4, least=1, adjust=lambda x: np.roll(x + 5 * np.eye(4), 1, 1))
_POSITIVE = usual(2, 4, 4, least=1, adjust=lambda x: x @ x.swapaxes(1, 2) + np.eye(4))
_SIDES = usual(2, 4, 3, least=1)


def _stacked(b: Builder, x: Expr) -> Expr:
    require(x.dtype == FLOAT32, f"its matrices are {x.dtype}")
    return b.reshape(x, [b.product(x.sizes[:-2]), *x.sizes[-2:]])


def _turned(b: Builder, x: Expr) -> Expr:
    return b.move_axis(x, -1, -2)


def _identity(b: Builder, count: Size) -> Expr:
    return b.cast(b.equal(b.range(count)[:, None], b.range(count)), FLOAT32)


def _eliminate(b: Builder, matrices: Expr, count: Size) -> list[Expr]:
    """Gauss-Jordan on the first `count` columns. Gives the rest, a sign and a log."""
    rows, batch = b.range(count), matrices.size(0)

    def step(column: Expr, now: Expr, sign: Expr, size: Expr) -> list[Expr]:
        candidates = b.where(rows >= column, b.abs(b.gather(now, column, 2)), -1.0)
        best = b.op("ArgMax", candidates, 1, output_type=INT32)[:, None]
        order = b.where(b.equal(rows, column), best, b.where(b.equal(rows, best), column, rows))
        now = b.gather(now, order, 1, batch_dims=1)
        pivot = b.gather(row := b.gather(now, column, 1), column, 1)
        row = b.expand(row / b.where(b.equal(pivot, 0.0), 1.0, pivot)[:, None], 1)
        now = b.where(
            b.equal(rows, column)[:, None], row, now - b.expand(b.gather(now, column, 2), 2) * row
        )
        swap = b.where(b.equal(best[:, 0], column), 1.0, b.expr(-1.0))
        return [now, sign * swap * b.sign(pivot), size + b.log(b.abs(pivot))]

    found = b.repeat(
        count, step, matrices, b.full([batch], 1.0, FLOAT32), b.zeros([batch], FLOAT32)
    )
    return [found[0][:, :, count:], *found[1:]]


def _solve(b: Builder, matrix: Expr, sides: Expr, adjoint: bool) -> Expr:
    """TensorFlow raises on a singular matrix, which a file cannot, so it gives NaN."""
    stacked = _stacked(b, _turned(b, matrix) if adjoint else matrix)
    found, sign, _ = _eliminate(b, b.concat([stacked, _stacked(b, sides)], 2), matrix.size(-1))
    return b.reshape(b.where(b.equal(sign, 0.0)[:, None, None], np.nan, found), sides.sizes)


@lowers(
    "MatrixSolve",
    because=LACKING,
    examples=[example(_SQUARE, _SIDES, adjoint=each, **_CLOSE) for each in (False, True)],
)
def solve(b: Builder, matrix: Expr, sides: Expr, *, adjoint: bool) -> Expr:
    return _solve(b, matrix, sides, adjoint)


@lowers("MatrixInverse", because=LACKING, examples=[example(_SQUARE, **_CLOSE)])
def inverse(b: Builder, matrix: Expr, *, adjoint: bool) -> Expr:
    return _solve(b, matrix, b.broadcast_to(_identity(b, matrix.size(-1)), matrix.sizes), adjoint)


@lowers(
    "MatrixTriangularSolve",
    because=LACKING,
    examples=[
        example(_POSITIVE, _SIDES, lower=each, adjoint=not each, **_CLOSE) for each in (False, True)
    ],
)
def triangular_solve(b: Builder, matrix: Expr, sides: Expr, *, lower: bool, adjoint: bool) -> Expr:
    places = b.range(matrix.size(-1))
    matrix = b.where(places[:, None] >= places if lower else places[:, None] <= places, matrix, 0.0)
    batch = b.broadcast(matrix[..., 0, 0], sides[..., 0, 0])[0].sizes
    matrix, sides = (b.broadcast_to(each, batch + each.sizes[-2:]) for each in (matrix, sides))
    return _solve(b, matrix, sides, adjoint)


@lowers(
    "MatrixDeterminant",
    "LogMatrixDeterminant",
    because=LACKING,
    examples=[example(_SQUARE, **_CLOSE)],
)
def determinant(b: Builder, matrix: Expr) -> list[Expr]:
    _, sign, size = _eliminate(b, _stacked(b, matrix), matrix.size(-1))
    results = [sign * b.exp(size)] if b.node.op == "MatrixDeterminant" else [sign, size]
    return [b.reshape(each, matrix.sizes[:-2]) for each in results]


@lowers("Cholesky", because=LACKING, examples=[example(_POSITIVE, **_CLOSE)])
def cholesky(b: Builder, matrix: Expr) -> Expr:
    places, stacked = b.range(matrix.size(-1)), _stacked(b, matrix)

    def step(number: Expr, rest: Expr, factor: Expr) -> list[Expr]:
        column = b.where(places >= number, b.gather(rest, number, 2), 0.0)
        column = b.expand(column / b.sqrt(b.gather(column, number, 1))[:, None], 2)
        return [
            rest - column * _turned(b, column),
            b.where(b.equal(places, number), column, factor),
        ]

    factor = b.repeat(matrix.size(-1), step, stacked, b.zeros_like(stacked))[1]
    # A matrix that is not positive definite gives NaN throughout.
    failures = b.sum(b.where(_diagonal(b, factor) > 0.0, 0.0, b.expr(1.0)), 1)
    return b.reshape(b.where(failures[:, None, None] > 0.0, np.nan, factor), matrix.sizes)


@lowers("Cross", because=LACKING, examples=[example(usual(4, 3), usual(4, 3), absolute=1e-6)])
def cross(b: Builder, x: Expr, y: Expr) -> Expr:
    onward, back = [1, 2, 0], [2, 0, 1]
    return b.gather(x, onward, -1) * b.gather(y, back, -1) - b.gather(x, back, -1) * b.gather(
        y, onward, -1
    )


def _diagonal(b: Builder, x: Expr, offset: int = 0) -> Expr:
    """Of the last two axes."""
    *outer, rows, columns = x.sizes
    flat = b.reshape(x, [*outer, b.product([rows, columns])])
    ends = rows + min(offset, 0), columns - max(offset, 0)
    count = (
        min(ends[0], ends[1])
        if isinstance(ends[0], int) and isinstance(ends[1], int)
        else b.minimum(*ends)
    )
    return b.gather(
        flat, b.range(count) * (columns + 1) + (offset if offset > 0 else -offset * columns), -1
    )


@lowers(
    "MatrixDiagPart",
    "MatrixDiagPartV2",
    "MatrixDiagPartV3",
    because=LACKING,
    needs="one diagonal",
    examples=[
        example(floats(2, 3, 4), op="MatrixDiagPart"),
        *(example(floats(2, 3, 4), k, 0.0, op="MatrixDiagPartV3") for k in (2, -1)),
    ],
)
def diagonal_part(
    b: Builder, x: Expr, offsets: Expr | None = None, fill: Expr | None = None
) -> Expr:
    chosen = (
        {0}
        if offsets is None
        else set(offsets.need_constant("its diagonal's number").ravel().tolist())
    )
    require(len(chosen) == 1, "it takes a band of diagonals")
    return _diagonal(b, x, chosen.pop())


def _axis(x: Expr, term: str, position: int) -> int:
    """Of a letter in a term whose ellipsis is one dot."""
    return position + (x.rank - len(term)) * ("." in term[:position])


@lowers(
    "Einsum",
    because="the converter takes no index twice in one operand, or summed in one of two",
    examples=[
        example([usual(2, 3, 3)], equation="bii->bi"),
        example(
            [usual(2, 3, 4, 3, least=1), fixed(4, 2)], equation="...iji,jk->...k", absolute=1e-5
        ),
    ],
)
def without_repeats(b: Builder, *xs: Expr, equation: str) -> Expr | None:
    given, _, result = equation.partition("->")
    terms, operands = [term.replace("...", ".") for term in given.split(",")], list(xs)
    everywhere = "".join([*map("".join, map(set, terms)), result])
    lonely = (
        {each for each in everywhere if everywhere.count(each) == 1} - {"."} if xs[1:] else set()
    )
    if not lonely and all(len(set(term)) == len(term) for term in terms):
        return None
    for n, term in enumerate(terms):
        while letter := next((each for each in term if term.count(each) > 1), None):
            first, last = (
                _axis(operands[n], term, at) for at in (term.find(letter), term.rfind(letter))
            )
            operands[n] = _diagonal(b, b.move_axis(b.move_axis(operands[n], last, -1), first, -1))
            term = "".join(term.replace(letter, "", 1).rsplit(letter, 1)) + letter
        if summed := [
            _axis(operands[n], term, at) for at, each in enumerate(term) if each in lonely
        ]:
            operands[n] = b.sum(operands[n], summed)
        terms[n] = "".join(each for each in term if each not in lonely).replace(".", "...")
    if terms == [result]:
        return operands[0]
    return b.op("Einsum", *operands, equation=f"{','.join(terms)}->{result}")
