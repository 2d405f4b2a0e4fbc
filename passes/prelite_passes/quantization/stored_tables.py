"""Storing a language model's table once, for its head and its lookups."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from prelite_passes.ir import Array, Module, Node, Quantization, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.tfl import PLAIN_OPTIONS, named
from prelite_passes.quantization.blocks import fits_blocks, in_blocks
from prelite_passes.quantization.centring import Centring, best_centring
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import Encoding, stored_weights, weight_scales
from prelite_passes.quantization.matrix_ops import MatrixOps, data_of, weights_of
from prelite_passes.quantization.norm_gains import Affine, gain_and_offset
from prelite_passes.quantization.ranges import ONE_SCALE
from prelite_passes.quantization.rounding_cache import rounded_once
from prelite_passes.quantization.tables import Table

_EQUALITIES = named("equal not_equal")


def float_lookups(tables: Sequence[Table], quantized: Collection[Node]) -> set[Node]:
    """The lookups whose table the file holds in floats anyway, for a head that stays float."""
    spared = (table for table in tables if any(head not in quantized for head in table.heads))
    return {node for table in spared for node in table.lookups}


@dataclass(frozen=True)
class _Form:
    in_int4: bool
    is_by_row: bool
    is_tied: bool
    may_be_centred: bool

    def store(self, matrix: Array, norm: Affine) -> tuple[Centring | None, Value]:
        """Return the centring if one helps, and the constant that holds the rest of the matrix."""
        in_int4 = self.in_int4 and fits_blocks(matrix)
        store = in_blocks if in_int4 else partial(_in_int8, axis=0 if self.is_by_row else None)

        def rounded(rows: Array) -> Array:
            return np.asarray(tensors.real_array(store(rows)))

        if self.may_be_centred and (
            centring := best_centring(matrix, norm, rounded, is_tied=self.is_tied)
        ):
            residual = centring.residual(matrix)
            if not in_int4 or fits_blocks(residual):
                return centring, store(residual)
        return None, store(matrix)


class StoredTable:
    """A table in quantized form, for a file whose activations stay float.

    The heads decide how many bits a weight gets.
    """

    def __init__(self, module: Module, table: Table, *, in_int4: bool) -> None:
        self._matrix, head = table.matrix, table.heads[0]
        form = _Form(
            in_int4,
            is_by_row=not any(ONE_SCALE in node.attrs for node in (*table.heads, *table.lookups)),
            is_tied=bool(table.lookups),
            may_be_centred=_may_be_centred(module, table),
        )
        norm = gain_and_offset(data_of(head), table.matrix.shape[1])
        self._centring, stored = rounded_once(
            weights_of(head),
            (form, table.matrix.strides, np.array(norm).tobytes()),
            lambda: form.store(table.matrix, norm),
        )
        self._constant_in = cache(lambda body: body.add_copy(stored))

    def result(self, node: Node, body: NewBody, *, takes_integers: bool) -> Value:
        """Add the ops that replace one of the table's readers."""
        ops, stored = MatrixOps(node, body), self._constant_in(body)
        stored = stored if takes_integers else body.converted(stored, None)
        if self._centring:
            return self._centring.result(ops, self._matrix, stored)
        return ops.with_matrix(stored)


def _in_int8(matrix: Array, axis: int | None) -> Value:
    scales = weight_scales(matrix, axis)
    quantization = Quantization.symmetric(scales, 0)
    return tensors.new_constant("int8", stored_weights(matrix, scales), quantization)


def _may_be_centred(module: Module, table: Table) -> bool:
    """Whether the table's readers allow centring.

    A mask may look for a row of exact zeros, and only a constant bias can take an offset.
    """
    tests = (node for node in opcodes.all_operators(module) if node.op in _EQUALITIES)
    if any(value.node in table.lookups for node in tests for value in node.inputs):
        return False
    biases = filter(None, (tensors.operand(head, 2) for head in table.heads))
    return all(tensors.float_array(bias) is not None for bias in biases)


def share_integer_tables(module: Module, tables: Sequence[Table]) -> None:
    """Make each GATHER in int8 read the weights of its head, which has been quantized too.

    GATHER takes only one scale, so a second GATHER picks each row's own scale for a MUL to apply.
    """
    weights = {
        lookup: head.inputs[1]
        for table in tables
        for head in table.heads
        if head.op == "tfl.fully_connected" and head.inputs[1].type.quantization
        for lookup in table.lookups
        if str(lookup.output.type.dtype) == "int8"
    }
    for function in module.functions if weights else ():
        body = NewBody(function)
        for node in function.body.nodes:
            if node in weights:
                node.inputs = _rows_and_sizes(MatrixOps(node, body), weights[node])
                node.op = "tfl.mul"
                node.attrs = node.attrs.without("axis", "batch_dims")
                node.attrs.update(PLAIN_OPTIONS[node.op])
            body.nodes.append(node)
        body.finish(function.body.results)


def _rows_and_sizes(ops: MatrixOps, weights: Value) -> list[Value]:
    stored, quantization = tensors.stored_array(weights), weights.type.quantization
    assert stored is not None and quantization
    largest = np.iinfo(np.int8).max
    sizes = np.broadcast_to(largest * quantization.scales.reshape(-1, 1), (len(stored), 1))
    encoding = Encoding.of_range("int8", 0, sizes.max())
    size_table = tensors.new_constant("int8", encoding.store(sizes), encoding.quantization)
    tables = ops.body.symmetric_constant(stored, 1 / largest), ops.body.add(size_table)
    return list(map(ops.gather, tables))
