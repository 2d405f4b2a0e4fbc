"""Tying a head to its embedding table again, after the converter has made a copy for it."""

import numpy as np

from prelite_passes.ir import Array, Module, Node, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import LEAST_GAIN
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.pipeline import Context
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.matrix_ops import LOOKUPS, MatrixOps, matrix_of, weights_of
from prelite_passes.quantization.quantizable import quantizable_functions
from prelite_passes.targets import Target

_ROUNDING = 8 * float(np.finfo(np.float32).eps)
"""The relative error of a weight into which a few factors have been folded."""
_ROWS_AT_ONCE = 1024


@rewrites_graph(
    because="the converter transposes a tied table, or folds a gain into it, and so stores it twice"
)
def tied_tables(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    functions, count = quantizable_functions(module), 0
    tables: dict[tuple[int, ...], dict[Value, Array]] = {}
    for node in (n for each in functions for n in opcodes.operators(each) if n.op in LOOKUPS):
        if (matrix := matrix_of(node)) is not None and matrix.size >= LEAST_GAIN:
            tables.setdefault(matrix.shape, {})[weights_of(node)] = matrix
    for function in functions if tables else ():
        body, replaced = NewBody(function), dict[Value, Value]()
        for node in function.body.nodes:
            node.inputs = [replaced.get(value, value) for value in node.inputs]
            matrix = None if node.op in LOOKUPS else matrix_of(node)
            alike = {} if matrix is None else tables.get(matrix.shape, {})
            if result := next(filter(None, (_tied(node, each, body) for each in alike)), None):
                replaced[node.output] = result
            else:
                body.nodes.append(node)
        if replaced:
            body.finish([replaced.get(value, value) for value in function.body.results])
            count += len(replaced)
    return count


def _tied(product: Node, table: Value, body: NewBody) -> Value | None:
    """Compute the product from the table, or return None.

    The product's matrix must equal the table with a factor for each column.
    """
    matrix, rows = np.asarray(matrix_of(product)), np.asarray(tensors.float_array(table))
    if product.op == "tfl.fully_connected" and np.array_equal(matrix, rows):
        return None  # The writer stores equal contents once.
    if not tensors.is_float(product.output) or (factors := _factors(matrix, rows)) is None:
        return None
    if table.node not in body.nodes:
        table = body.add(tensors.new_constant(table.node.name, rows))
    ops = MatrixOps(product, body)
    if np.allclose(factors, 1, _ROUNDING, 0):
        return ops.with_matrix(table)
    x = ops.elementwise("mul", ops.vectors(len(factors)), factors)
    return ops.finish_product(ops.dense(x, table, *product.inputs[2:]))


def _factors(matrix: Array, rows: Array) -> Array | None:
    """Return the factor for each column that turns `rows` into `matrix`, or None.

    The factors are fitted to some rows, and then checked on all.
    """
    step, tiny = -(-len(rows) // _ROWS_AT_ONCE), np.finfo(np.float32).tiny
    with np.errstate(all="ignore"):
        some = rows[::step].astype(float)
        squares = np.square(some).sum(0)
        factors = np.where(squares, (matrix[::step] * some).sum(0) / squares, 1).astype(np.float32)
        parts = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(rows), _ROWS_AT_ONCE))
        holds = all(np.allclose(matrix[at], rows[at] * factors, _ROUNDING, tiny) for at in parts)
    return factors if holds and np.isfinite(factors).all() else None
