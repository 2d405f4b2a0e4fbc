"""Taking out of a table what its rows have in common, so that the rest rounds more finely.

    table = mean + outer(weights, direction) + residual / scales

Only the residual is quantized. The lookups and the heads put the other terms back in floats, so
the result is exact in real arithmetic, whatever those terms are.

Subtracting the mean alone is not enough. The many rare tokens dominate it, so that can make the
rows of the frequent ones larger. The direction in which the rows differ most tells the two groups
apart.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prelite_passes.ir import Array, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.quantization.matrix_ops import LOOKUPS, MatrixOps
from prelite_passes.quantization.norm_gains import Affine

Rounding = Callable[[Array], Array]
"""A function that returns the real numbers that a matrix stands for once it is stored."""

_ROWS_TO_ESTIMATE, _VECTORS_TO_ESTIMATE, _POWER_ITERATIONS = 2048, 32, 16
_FLOOR = 0.01
"""A column or a row counts as at least this fraction of a usual one's size, or of its square."""
_BYTES_OF_THE_OPS = 2000
_INPUT_STEPS = 255
"""A hybrid kernel rounds its input to this many steps between the least and the largest value."""


@dataclass(frozen=True)
class Centring:
    mean: Array
    direction: Array
    """The direction in which the rows differ most. It has length 1, or is all zeros."""
    scales: Array
    offset: Array
    """The mean of the head's input. Its product with the table goes into the bias."""

    def weights(self, matrix: Array) -> Array:
        return np.asarray(matrix @ self.direction - self.mean @ self.direction)

    def residual(self, matrix: Array) -> Array:
        residual = matrix - self.mean
        residual -= np.outer(self.weights(matrix), self.direction)
        residual *= self.scales
        return np.asarray(residual)

    def result(self, ops: MatrixOps, matrix: Array, stored: Value) -> Value:
        """Add the ops that compute a lookup or a head from the stored residual of the matrix."""
        return (self._lookup if ops.node.op in LOOKUPS else self._head)(ops, matrix, stored)

    def _lookup(self, ops: MatrixOps, matrix: Array, stored: Value) -> Value:
        rows = ops.elementwise("mul", ops.rows(stored), 1 / self.scales)
        if self.direction.any():
            weights = ops.gather(ops.constant(self.weights(matrix)[:, None]))
            rows = ops.elementwise("add", rows, ops.elementwise("mul", weights, self.direction))
        return ops.as_result(ops.elementwise("add", rows, self.mean))

    def _head(self, ops: MatrixOps, matrix: Array, stored: Value) -> Value:
        x, bias = ops.vectors(matrix.shape[1]), ops.node.inputs[2:]
        if self.offset.any():
            x = ops.elementwise("sub", x, self.offset)
            given = tensors.float_array(tensors.operand(ops.node, 2))
            bias = [ops.constant(matrix @ self.offset + (0 if given is None else given.ravel()))]
        common = ops.dense(x, ops.constant(self.mean[None]))
        if self.direction.any():
            along = ops.dense(x, ops.constant(self.direction[None]))
            x = ops.elementwise("sub", x, ops.elementwise("mul", along, self.direction))
            own = ops.elementwise("mul", along, self.weights(matrix))
            common = ops.elementwise("add", own, common)
        logits = ops.dense(ops.elementwise("mul", x, 1 / self.scales), stored, *bias)
        return ops.finish_product(ops.elementwise("add", logits, common))


def best_centring(
    matrix: Array, inputs: Affine, rounded: Rounding, *, is_tied: bool
) -> Centring | None:
    """Return the centring with the least estimated error for its size, or None if none helps.

    `inputs` describes the inputs of the head.
    """
    rows = matrix[:: -(-len(matrix) // _ROWS_TO_ESTIMATE)]
    mean, zeros = matrix.mean(0, dtype=float), np.zeros(matrix.shape[1], np.float32)
    if not ((rows - mean) * inputs.gain).any():
        return None
    plain = Centring(zeros, zeros, zeros + 1, zeros)
    directions = zeros, _main_direction(rows - mean)
    choices = [plain, *(_centring(rows, mean, each, inputs) for each in directions)]

    def cost(each: Centring) -> float:
        """Weigh error against size. One more bit per weight would quarter the squared error."""
        columns = int(each.direction.any()) + int(each.offset.any())
        added = 0 if each is plain else _BYTES_OF_THE_OPS + 4 * columns * len(matrix)
        error = _estimated_error(each, rows, inputs, rounded, is_tied=is_tied)
        return float(np.log2(error) + 2 * 8 * added / matrix.size)

    with np.errstate(all="ignore"):  # No comparison prefers a cost of NaN to the first one.
        best = min(choices, key=cost)
    return None if best is plain else best


def _main_direction(centred: Array) -> Array:
    direction = centred[np.square(centred).sum(1).argmax()]
    for _ in range(_POWER_ITERATIONS):
        direction = centred @ direction @ centred
        direction /= np.linalg.norm(direction)
    return np.asarray(direction)


def _centring(rows: Array, mean: Array, direction: Array, inputs: Affine) -> Centring:
    """Return the centring for this mean and direction, with the best scale for each column.

    The scales minimize the sum of the head's and the lookup's relative squared errors. The rounding
    steps grow with `sum((spread * scales)**2)`, and the error that a step causes grows with
    `sum(importance / scales**2)`. A column whose gain is 0 is still important to the lookup.
    """
    centred = rows - mean
    variances = np.square(centred - np.outer(centred @ direction, direction)).mean(0)
    variances = np.maximum(variances, _FLOOR**2 * np.square(centred).mean())
    importance = inputs.gain**2 / (inputs.gain**2 @ variances) + 1 / variances.sum()
    scales = (importance / variances) ** 0.25
    terms = mean, direction, scales / np.median(scales), inputs.offset
    return Centring(*(np.asarray(each, np.float32) for each in terms))


def _estimated_error(
    centring: Centring, rows: Array, inputs: Affine, rounded: Rounding, *, is_tied: bool
) -> float:
    """The squared errors of the logits and of the looked-up rows, as fractions of their spreads."""
    residual = centring.residual(rows)
    errors = rounded(residual) - residual
    normal = np.random.default_rng(0).normal(size=(_VECTORS_TO_ESTIMATE, rows.shape[1]))
    x = normal * inputs.gain + inputs.offset - centring.offset
    x = (x - np.outer(x @ centring.direction, centring.direction)) / centring.scales
    steps = (x.max(1, initial=0) - x.min(1, initial=0)) / _INPUT_STEPS
    of_inputs = np.mean(steps**2) / 12 * np.square(residual, dtype=float).sum(1).mean()
    variances = rows.var(0, dtype=float)
    total = (np.mean((x @ errors.T) ** 2) + of_inputs) / (inputs.gain**2 @ variances)
    if is_tied:  # A norm follows the lookup, so a small row must not get a large row's error.
        sizes = np.square(rows, dtype=float).sum(1).clip(_FLOOR * variances.sum(), variances.sum())
        total += np.mean(np.square(errors / centring.scales, dtype=float).sum(1) / sizes)
    return float(total)
