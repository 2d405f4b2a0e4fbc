"""Finding a language model's head, and the lookups that read the same matrix."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from prelite_passes.ir import Array, Function, Module, Node
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.traversal import ancestors
from prelite_passes.quantization.matrix_ops import LOOKUPS, PRODUCTS, matrix_of
from prelite_passes.quantization.quantizable import quantizable_functions


@dataclass(frozen=True, eq=False)
class Table:
    """A float matrix with a row for each token. It is *tied* if it has lookups and heads."""

    matrix: Array
    lookups: list[Node] = field(default_factory=list)
    heads: list[Node] = field(default_factory=list)


def tables_in(module: Module) -> list[Table]:
    """The tied tables, and the last dense layers that have a row for each row of another table.

    Equal matrices are one table, in whichever functions they stand.
    """
    functions = quantizable_functions(module)
    nodes = [node for function in functions for node in opcodes.operators(function)]
    lookups = _with_matrices(node for node in nodes if node.op in LOOKUPS)
    if not (sizes := {len(matrix) for matrix in lookups.values()}):
        return []
    products = _with_matrices(node for node in nodes if node.op in PRODUCTS)
    alike: dict[tuple[int, bytes], list[Table]] = {}
    for node, matrix in (lookups | products).items():
        if len(matrix) in sizes:
            known = alike.setdefault((len(matrix), matrix[len(matrix) // 2].tobytes()), [])
            table = next((each for each in known if np.array_equal(each.matrix, matrix)), None)
            if table is None:
                known.append(table := Table(matrix))
            (table.lookups if node in lookups else table.heads).append(node)
    last = {node for function in functions for node in _last_dense_layers(function)}
    found = (table for each in alike.values() for table in each if table.heads)
    return [table for table in found if table.lookups or last.issuperset(table.heads)]


def _with_matrices(nodes: Iterable[Node]) -> dict[Node, Array]:
    return {node: matrix for node in nodes if (matrix := matrix_of(node)) is not None}


def _last_dense_layers(function: Function) -> set[Node]:
    products = [node for node in function.body.nodes if node.op in PRODUCTS]
    earlier = ancestors(value.node for node in products for value in node.inputs)
    return {node for node in products if node.op == "tfl.fully_connected"} - earlier
