"""Linear algebra on small matrices.

Each factorization is a loop over the columns.
"""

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
_POSITIVE_DEFINITE = usual(2, 4, 4, least=1, adjust=lambda x: x @ x.swapaxes(1, 2) + np.eye(4))
_RHS = usual(2, 4, 3, least=1)


def _with_one_batch_axis(b: Builder, x: Expr) -> Expr:
    """Merges all batch axes into one."""
    require(x.dtype == FLOAT32, f"its matrices are {x.dtype}")
    return b.reshape(x, [b.product(x.sizes[:-2]), *x.sizes[-2:]])


def _transposed(b: Builder, x: Expr) -> Expr:
    return b.move_axis(x, -1, -2)


def _identity(b: Builder, count: Size) -> Expr:
    return b.cast(b.equal(b.range(count)[:, None], b.range(count)), FLOAT32)


def _eliminate(b: Builder, matrices: Expr, count: Size) -> list[Expr]:
    """Runs Gauss-Jordan elimination with partial pivoting on the first `count` columns.

    Returns the remaining columns, the determinant's sign and the log of its absolute value.
    """
    rows, batch = b.range(count), matrices.size(0)

    def step(column: Expr, current: Expr, sign: Expr, log_determinant: Expr) -> list[Expr]:
        candidates = b.where(rows >= column, b.abs(b.gather(current, column, 2)), -1.0)
        pivot_row = b.op("ArgMax", candidates, 1, output_type=INT32)[:, None]
        order = b.where(
            b.equal(rows, column), pivot_row, b.where(b.equal(rows, pivot_row), column, rows)
        )
        current = b.gather(current, order, 1, batch_dims=1)
        pivot = b.gather(row := b.gather(current, column, 1), column, 1)
        row = b.expand(row / b.where(b.equal(pivot, 0.0), 1.0, pivot)[:, None], 1)
        current = b.where(
            b.equal(rows, column)[:, None],
            row,
            current - b.expand(b.gather(current, column, 2), 2) * row,
        )
        swap = b.where(b.equal(pivot_row[:, 0], column), 1.0, b.expr(-1.0))
        return [current, sign * swap * b.sign(pivot), log_determinant + b.log(b.abs(pivot))]

    found = b.repeat(
        count, step, matrices, b.full([batch], 1.0, FLOAT32), b.zeros([batch], FLOAT32)
    )
    return [found[0][:, :, count:], *found[1:]]


def _solve(b: Builder, matrix: Expr, rhs: Expr, adjoint: bool) -> Expr:
    """Solves matrix @ x = rhs. A singular matrix gives NaN, since a file cannot raise an error."""
    stacked = _with_one_batch_axis(b, _transposed(b, matrix) if adjoint else matrix)
    found, sign, _ = _eliminate(
        b, b.concat([stacked, _with_one_batch_axis(b, rhs)], 2), matrix.size(-1)
    )
    return b.reshape(b.where(b.equal(sign, 0.0)[:, None, None], np.nan, found), rhs.sizes)


@lowers(
    "MatrixSolve",
    because=LACKING,
    examples=[example(_SQUARE, _RHS, adjoint=each, **_CLOSE) for each in (False, True)],
)
def solve(b: Builder, matrix: Expr, rhs: Expr, *, adjoint: bool) -> Expr:
    return _solve(b, matrix, rhs, adjoint)


@lowers("MatrixInverse", because=LACKING, examples=[example(_SQUARE, **_CLOSE)])
def inverse(b: Builder, matrix: Expr, *, adjoint: bool) -> Expr:
    return _solve(b, matrix, b.broadcast_to(_identity(b, matrix.size(-1)), matrix.sizes), adjoint)


@lowers(
    "MatrixTriangularSolve",
    because=LACKING,
    examples=[
        example(_POSITIVE_DEFINITE, _RHS, lower=each, adjoint=not each, **_CLOSE)
        for each in (False, True)
    ],
)
def triangular_solve(b: Builder, matrix: Expr, rhs: Expr, *, lower: bool, adjoint: bool) -> Expr:
    indices = b.range(matrix.size(-1))
    matrix = b.where(
        indices[:, None] >= indices if lower else indices[:, None] <= indices, matrix, 0.0
    )
    batch = b.broadcast(matrix[..., 0, 0], rhs[..., 0, 0])[0].sizes
    matrix, rhs = (b.broadcast_to(each, batch + each.sizes[-2:]) for each in (matrix, rhs))
    return _solve(b, matrix, rhs, adjoint)


@lowers(
    "MatrixDeterminant",
    "LogMatrixDeterminant",
    because=LACKING,
    examples=[example(_SQUARE, **_CLOSE)],
)
def determinant(b: Builder, matrix: Expr) -> list[Expr]:
    _, sign, log_determinant = _eliminate(b, _with_one_batch_axis(b, matrix), matrix.size(-1))
    results = (
        [sign * b.exp(log_determinant)]
        if b.node.op == "MatrixDeterminant"
        else [sign, log_determinant]
    )
    return [b.reshape(each, matrix.sizes[:-2]) for each in results]


@lowers("Cholesky", because=LACKING, examples=[example(_POSITIVE_DEFINITE, **_CLOSE)])
def cholesky(b: Builder, matrix: Expr) -> Expr:
    """Computes one column of the factor at each step, and subtracts its outer product."""
    indices, stacked = b.range(matrix.size(-1)), _with_one_batch_axis(b, matrix)

    def step(index: Expr, remainder: Expr, factor: Expr) -> list[Expr]:
        column = b.where(indices >= index, b.gather(remainder, index, 2), 0.0)
        column = b.expand(column / b.sqrt(b.gather(column, index, 1))[:, None], 2)
        return [
            remainder - column * _transposed(b, column),
            b.where(b.equal(indices, index), column, factor),
        ]

    factor = b.repeat(matrix.size(-1), step, stacked, b.zeros_like(stacked))[1]
    # A matrix that is not positive definite gives NaN throughout.
    failures = b.sum(b.where(_diagonal(b, factor) > 0.0, 0.0, b.expr(1.0)), 1)
    return b.reshape(b.where(failures[:, None, None] > 0.0, np.nan, factor), matrix.sizes)


@lowers("Cross", because=LACKING, examples=[example(usual(4, 3), usual(4, 3), absolute=1e-6)])
def cross(b: Builder, x: Expr, y: Expr) -> Expr:
    following, preceding = [1, 2, 0], [2, 0, 1]
    return b.gather(x, following, -1) * b.gather(y, preceding, -1) - b.gather(
        x, preceding, -1
    ) * b.gather(y, following, -1)


def _diagonal(b: Builder, x: Expr, offset: int = 0) -> Expr:
    """Returns a diagonal of the last two axes. A positive offset lies above the main diagonal."""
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
    """Returns the axis of the letter at this position in a term whose ellipsis is one dot."""
    return position + (x.rank - len(term)) * ("." in term[:position])


@lowers(
    "Einsum",
    because="the converter refuses a repeated index in an operand, and a sum over only one of two",
    examples=[
        example([usual(2, 3, 3)], equation="bii->bi"),
        example(
            [usual(2, 3, 4, 3, least=1), fixed(4, 2)], equation="...iji,jk->...k", absolute=1e-5
        ),
    ],
)
def simplify_einsum(b: Builder, *xs: Expr, equation: str) -> Expr | None:
    """Takes the diagonal for a repeated index, and sums an index that only one operand has."""
    inputs, _, result = equation.partition("->")
    terms, operands = [term.replace("...", ".") for term in inputs.split(",")], list(xs)
    letters = "".join([*map("".join, map(set, terms)), result])
    summed_alone = (
        {each for each in letters if letters.count(each) == 1} - {"."} if xs[1:] else set()
    )
    if not summed_alone and all(len(set(term)) == len(term) for term in terms):
        return None
    for n, term in enumerate(terms):
        while letter := next((each for each in term if term.count(each) > 1), None):
            first, last = (
                _axis(operands[n], term, at) for at in (term.find(letter), term.rfind(letter))
            )
            operands[n] = _diagonal(b, b.move_axis(b.move_axis(operands[n], last, -1), first, -1))
            term = "".join(term.replace(letter, "", 1).rsplit(letter, 1)) + letter
        if summed := [
            _axis(operands[n], term, at) for at, each in enumerate(term) if each in summed_alone
        ]:
            operands[n] = b.sum(operands[n], summed)
        terms[n] = "".join(each for each in term if each not in summed_alone).replace(".", "...")
    if terms == [result]:
        return operands[0]
    return b.op("Einsum", *operands, equation=f"{','.join(terms)}->{result}")
