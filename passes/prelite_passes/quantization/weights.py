"""Storing the weights of a float TFLite file in fewer bits. The activations stay float."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np

from prelite_passes.ir import Array, Function, Module, Node, Type, Uses, Value
from prelite_passes.ir.tfl import lstm, opcodes, tensors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.tfl import named
from prelite_passes.pipeline import Context, option
from prelite_passes.quantization.blocks import fits_blocks, in_blocks
from prelite_passes.quantization.conversions import NewBody, store_narrower
from prelite_passes.quantization.encoding import stored_weights, weight_scales
from prelite_passes.quantization.kernels import WEIGHTED
from prelite_passes.quantization.loop_conditions import keep_conditions_in_float
from prelite_passes.quantization.matrix_ops import LOOKUPS, MatrixOps, matrix_of, weights_of
from prelite_passes.quantization.quantizable import quantizable_functions
from prelite_passes.quantization.ranges import KEEP_FLOAT, ONE_SCALE
from prelite_passes.quantization.rounding_cache import rounded_once
from prelite_passes.quantization.stored_tables import StoredTable, float_lookups
from prelite_passes.quantization.tables import Table, tables_in
from prelite_passes.targets import RuntimeTable
from prelite_passes.targets.interpreter import INTERPRETER
from prelite_passes.tflite.base import TflitePass

_LEAST_FOR_INT8 = 1024
"""The fewest weights that are stored as int8.

Fewer save little, and rounding them costs as much accuracy as it does for many.
"""
_LEAST_FOR_FLOAT16 = 64
"""The DEQUANTIZE of a constant takes about as many bytes as halving this many values saves."""

_WEIGHT_POSITIONS = {
    **dict.fromkeys((*WEIGHTED, "tfl.batch_matmul", "tfl.embedding_lookup"), (1,)),
    "tfl.gather": (0,),
    opcodes.FUSED_LSTM: (*lstm.KERNELS, *lstm.RECURRENT_KERNELS),
}
_WITH_ASYMMETRIC_INPUTS = named("fully_connected unidirectional_sequence_lstm")

_VOLUME_CHANNEL_AXES = {"tfl.conv_3d": 4, "tfl.conv_3d_transpose": 3}
_FLOAT_OPERANDS = {
    **dict.fromkeys(named("add mul sub"), (0, 1)),
    **dict.fromkeys(named("batch_matmul fully_connected"), (0,)),
    **dict.fromkeys(_VOLUME_CHANNEL_AXES, (1,)),
}
"""The operands that must be floats. A large constant there is stored as int8 with a DEQUANTIZE."""
_LEAST_STEPS_IN_SPREAD, _LEAST_STEPS_IN_QUARTILE = 10, 4
"""Normal values span 25 steps in a standard deviation, and 8 in their smallest quarter."""


@dataclass(frozen=True)
class QuantizeWeights(TflitePass):
    """Store the weights of a float TFLite file as int8, int4 or float16.

    With int8, an op that has a hybrid kernel quantizes its input as it runs. Every other op gets
    its weights back as floats. With int4, matrices and tables are stored in blocks of 32, and the
    weights that fit no blocks as int8. A constant that float16 cannot hold stays as it is.
    """

    name = "quantize-weights"

    type: Literal["int8", "int4", "float16"] = option("int8", "the type of the stored weights")

    def rewrite(self, module: Module, context: Context) -> None:
        keep_conditions_in_float(module)
        if self.type == "float16":
            for function in quantizable_functions(module):
                store_narrower(function, _rounded_to_float16)
        else:
            chosen = weighted_ops(module)
            quantize_weights(module, chosen, chosen, chosen if self.type == "int4" else ())


def weighted_ops(module: Module) -> set[Node]:
    """The ops whose weights are worth storing as int8."""
    found = set[Node]()
    for function in quantizable_functions(module):
        nodes = {node for node in opcodes.operators(function) if KEEP_FLOAT not in node.attrs}
        found.update(filter(_has_many_weights, nodes), *_large_operands(function, nodes).values())
    return found


def _large_operands(function: Function, nodes: Collection[Node]) -> dict[Value, list[Node]]:
    """The constants that suit int8 and are only float operands of `nodes`, with their readers."""
    found, others = dict[Value, list[Node]](), set(function.body.results)
    for node in function.body.nodes:
        positions = _FLOAT_OPERANDS.get(node.op, ()) if node in nodes else ()
        for position, value in enumerate(node.inputs):
            if position in positions:
                found.setdefault(value, []).append(node)
            else:
                others.add(value)
    return {v: readers for v, readers in found.items() if v not in others and _suits(v, readers[0])}


def _suits(operand: Value, reader: Node) -> bool:
    """Whether a constant float operand is worth storing as int8, and rounds well.

    Vectors are biases and gains, which stay float. In a mask, or under a large offset, rounding
    would lose the small differences.
    """
    array = tensors.float_array(operand)
    if array is None or array.size < _LEAST_FOR_INT8 or array.size in array.shape:
        return False
    sizes = np.abs(array[array != 0])
    if not (sizes.size and sizes.max() < np.finfo(np.float32).max / 2):
        return False
    if reader.op in _VOLUME_CHANNEL_AXES:
        return array.ndim == 5
    step = weight_scales(array, None).item()
    is_spread = array.std(dtype=float) >= _LEAST_STEPS_IN_SPREAD * step
    return bool(is_spread and np.quantile(sizes, 0.25) >= _LEAST_STEPS_IN_QUARTILE * step)


def _has_many_weights(node: Node) -> bool:
    if node.op not in _WEIGHT_POSITIONS:
        return False
    found = [tensors.float_array(node.inputs[at]) for at in _WEIGHT_POSITIONS[node.op]]
    arrays = [each for each in found if each is not None and each.size]
    if len(arrays) < len(found) or sum(each.size for each in arrays) < _LEAST_FOR_INT8:
        return False
    if node.op == opcodes.FUSED_LSTM and any(tensors.operand(node, at) for at in (9, 10, 11, 16)):
        return False  # Its peepholes or its projection would have to be int8 too.
    has_rank = node.op not in WEIGHTED or arrays[0].ndim == WEIGHTED[node.op].weight_rank
    return has_rank and all(np.isfinite([each.min(), each.max()]).all() for each in arrays)


def quantize_weights(
    module: Module,
    hybrid: Collection[Node],
    stored: Collection[Node],
    int4: Collection[Node] = (),
    runtime: RuntimeTable = INTERPRETER,
) -> None:
    """Give the ops in `stored` int8 weights, and those in `int4` blocks of 4 bits where they fit.

    An op with int8 weights that is not in `hybrid` still computes in floats. The lookups in a tied
    table read whatever form its head has.
    """
    found = tables_in(module)
    stored = set(stored) - float_lookups(found, stored)
    tables = _stored_tables(module, found, stored, int4)
    for function in module.functions:
        body, restored = NewBody(function), dict[Value, Value]()
        in_int8 = cache(partial(_in_int8, body=body))
        operands = _large_operands(function, stored)
        for node in function.body.nodes:
            for value in (each for each in node.inputs if operands.pop(each, None)):
                axis = _VOLUME_CHANNEL_AXES.get(node.op)
                restored[value] = body.converted(in_int8(value, axis), None)
            node.inputs = [restored.get(value, value) for value in node.inputs]
            if node in tables:
                takes_integers = node in hybrid or node.op in LOOKUPS
                restored[node.output] = tables[node].result(
                    node, body, takes_integers=takes_integers
                )
                continue
            has_weights = node in stored and _has_many_weights(node)
            if has_weights and node in int4 and (blocks := _in_int4(node)):
                restored[node.output] = MatrixOps(node, body).with_matrix(body.add_copy(blocks))
                continue
            if has_weights:
                is_hybrid = node in hybrid and _has_fast_hybrid_kernel(node, runtime)
                _store_as_int8(node, body, in_int8, is_hybrid=is_hybrid)
            body.nodes.append(node)
            if has_weights and node.op == "tfl.gather":  # Only the picked rows become floats.
                node.output.type = node.inputs[0].type.with_shape(node.output.type.shape)
                restored[node.output] = body.converted(node.output, None)
        body.finish([restored.get(value, value) for value in function.body.results])


def _stored_tables(
    module: Module, tables: Sequence[Table], stored: Collection[Node], int4: Collection[Node]
) -> dict[Node, StoredTable]:
    """Return the stored form of each table, by each of its readers that is to be quantized."""
    found = dict[Node, StoredTable]()
    for table in tables:
        heads, lookups = (
            [node for node in nodes if node in stored and _has_many_weights(node)]
            for nodes in (table.heads, table.lookups)
        )
        if heads:
            own, in_int4 = Table(table.matrix, lookups, heads), all(each in int4 for each in heads)
            found |= dict.fromkeys((*heads, *lookups), StoredTable(module, own, in_int4=in_int4))
    return found


def _has_fast_hybrid_kernel(node: Node, runtime: RuntimeTable) -> bool:
    """Whether the runtime has a hybrid kernel for the op that is worth using.

    XNNPACK takes TRANSPOSE_CONV only with a constant shape for its result. The plain hybrid kernel
    is slower than the float one, and misreads a single scale.
    """
    if node.op == "tfl.transpose_conv":
        is_taken = runtime.has_xnnpack and tensors.is_constant(node.inputs[0])
        return is_taken and ONE_SCALE not in node.attrs
    return node.op != "tfl.batch_matmul"


def _store_as_int8(
    node: Node, body: NewBody, in_int8: Callable[[Value, int | None], Value], *, is_hybrid: bool
) -> None:
    takes_integers = node.op in LOOKUPS or is_hybrid
    is_per_channel = node.op in WEIGHTED and ONE_SCALE not in node.attrs
    axis = WEIGHTED[node.op].channel_axis if is_per_channel else None
    for position in _WEIGHT_POSITIONS[node.op]:
        stored = in_int8(node.inputs[position], axis)
        node.inputs[position] = stored if takes_integers else body.converted(stored, None)
    if takes_integers and node.op in _WITH_ASYMMETRIC_INPUTS:
        node.attrs["asymmetric_quantize_inputs"] = True


def _in_int8(constant: Value, axis: int | None, body: NewBody) -> Value:
    def make() -> tuple[Array, Array]:
        weights = np.asarray(tensors.float_array(constant))
        scales = weight_scales(weights, axis)
        return stored_weights(weights, scales), scales

    return body.symmetric_constant(*rounded_once(constant, ("int8", axis), make), axis or 0)


def _in_int4(node: Node) -> Value | None:
    """Return the op's weights in blocks, or None if they fit none."""
    if (matrix := matrix_of(node)) is None:
        return None
    form = "int4", matrix.shape, matrix.strides
    return rounded_once(
        weights_of(node), form, lambda: in_blocks(matrix) if fits_blocks(matrix) else None
    )


def _rounded_to_float16(array: Array, readers: Sequence[Node]) -> Value | None:
    if array.size < _LEAST_FOR_FLOAT16 or any(KEEP_FLOAT in each.attrs for each in readers):
        return None
    largest, limits = max(array.max(), -array.min()), np.finfo(np.float16)
    fits = largest == 0 or limits.smallest_normal <= largest <= limits.max
    return tensors.new_constant("float16", np.asarray(array, np.float16)) if fits else None


def restore_float_weights(module: Module) -> None:
    """Turn float16 weights back into float32 constants, so that they can be quantized further."""
    for function in module.functions:
        _widen_whole_tables(function)
        for node in function.body.nodes:
            is_halved = (
                node.op == opcodes.DEQUANTIZE and str(node.inputs[0].type.dtype) == "float16"
            )
            if is_halved and (array := tensors.real_array(node.output)) is not None:
                node.op, node.inputs = opcodes.CONSTANT, []
                node.attrs = tensors.new_constant(node.name, array).node.attrs
                node.output.type = Type(FLOAT32, array.shape)
        tensors.set_results(function, function.body.results)
        tensors.drop_unused_tensors(function)


def _widen_whole_tables(function: Function) -> None:
    """Swap each GATHER from a float16 constant with the DEQUANTIZE after it."""
    uses = Uses(function)
    for node in (each for each in function.body.nodes if each.op == opcodes.DEQUANTIZE):
        rows = node.inputs[0]
        if rows.node.op != "tfl.gather" or str(rows.type.dtype) != "float16":
            continue
        (table, indices), is_shared = rows.node.inputs, len(uses.readers(rows)) > 1
        if tensors.is_constant(table) and not (is_shared or uses.is_returned(rows)):
            node.op, node.inputs = rows.node.op, [rows, indices]
            node.attrs.update({key: rows.node.attrs.get(key, 0) for key in ("axis", "batch_dims")})
            rows.node.op, rows.node.inputs = opcodes.DEQUANTIZE, [table]
