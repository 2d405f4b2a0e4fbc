"""Tables that are stored in float16."""

import math

import numpy as np

from prelite_passes.ir import Node
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, integers, lowers
from prelite_passes.targets.refused_forms import is_stored_as_float16

_LEAST_ELEMENTS = 1 << 18
"""A smaller table takes under 1 MB once widened, which is not worth a newer runtime."""


def _reads_large_half_table(node: Node) -> bool:
    table = node.inputs[0]
    is_large = math.prod(tensors.default_shape(table)) >= _LEAST_ELEMENTS
    return is_large and is_stored_as_float16(table)


def _lookup(rows: int) -> Example:
    table = np.random.default_rng(0).random((rows, 64), np.float32)
    return example(table, integers(2, 3, low=0, high=rows - 1), quantize="float16")


@lowers(
    "tfl.gather",
    because="LiteRT would keep the whole table in memory once more, as float32",
    when=_reads_large_half_table,
    examples=[_lookup(4096)],
    counter_examples=[_lookup(8)],
)
def rows_before_widening(b: TfliteBuilder, table: Expr, indices: Expr) -> Expr:
    (stored,) = table.operands_of(opcodes.DEQUANTIZE)
    (rows,) = b.same_op(stored, indices, to=stored.value.type.with_shape(None))
    return b.op(opcodes.DEQUANTIZE, rows)
