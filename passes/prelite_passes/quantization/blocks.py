"""Weights of 4 bits, with one float16 scale for each block of a row.

Only FULLY_CONNECTED and EMBEDDING_LOOKUP read them, so other ops are rewritten as one of these.
"""

import math
from typing import Any

import numpy as np

from prelite_passes.ir import Array, DType, Node, Quantization, Shape, Type, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.ops.tfl import ACTIVATIONS, named
from prelite_passes.quantization.conversions import NewBody

BLOCK_SIZE = 32
"""XNNPACK takes only multiples of this."""
INT4 = DType.named("int4")
LOOKUPS = named("embedding_lookup gather")

_LOWEST, _HIGHEST = -8, 7
_SCALE_LIMITS = np.finfo(np.float16)


def fits_blocks(node: Node) -> bool:
    """Whether the op has a form that reads blocks, and float16 can hold their scales."""
    if (matrix := _matrix(node)) is None or matrix.shape[1] % BLOCK_SIZE:
        return False
    scales = _exact_scales(matrix)  # The largest in each row. XNNPACK refuses subnormal ones.
    is_in_range = (scales >= _SCALE_LIMITS.smallest_normal) & (scales <= _SCALE_LIMITS.max)
    return bool((is_in_range | (scales == 0)).all())


def _matrix(node: Node) -> Array | None:
    """The op's weights, with a row for each output channel or index."""
    attrs, weights = node.attrs, tensors.float_array(node.inputs[node.op != "tfl.gather"])
    if weights is None or _activation(node) not in ("NONE", *ACTIVATIONS):
        return None
    if node.op in LOOKUPS:
        return weights if picks_rows(node) else None
    shape = node.inputs[0].type.shape or ()
    if node.op == "tfl.fully_connected":
        return weights
    if node.op == "tfl.conv_2d":
        is_pointwise = weights.shape[1:3] == (1, 1) == (attrs["stride_h"], attrs["stride_w"])
        return weights[:, 0, 0] if is_pointwise and shape[-1:] == weights.shape[-1:] else None
    is_one_matrix = 2 <= weights.ndim <= max(2, len(shape)) and math.prod(weights.shape[:-2]) == 1
    if node.op == "tfl.batch_matmul" and is_one_matrix and not attrs.get("adj_x"):
        matrix = weights.reshape(weights.shape[-2:])
        return matrix if attrs.get("adj_y") else matrix.T
    return None


def picks_rows(lookup: Node) -> bool:
    """Whether its table is a matrix, of which it takes whole rows."""
    table, attrs = lookup.inputs[lookup.op != "tfl.gather"], lookup.attrs
    is_matrix = len(tensors.default_shape(table)) == 2
    return is_matrix and attrs.get("axis", 0) in (0, -2) and not attrs.get("batch_dims")


def _activation(node: Node) -> str:
    return str(node.attrs.get("fused_activation_function", "NONE"))


def _exact_scales(groups: Array) -> Array:
    """The least scale that clips nothing along the last axis."""
    return np.asarray(np.maximum(groups.max(-1) / _HIGHEST, groups.min(-1) / _LOWEST))


def _in_blocks(matrix: Array) -> Value:
    blocks = matrix.reshape(len(matrix), -1, BLOCK_SIZE)
    scales = np.maximum(_exact_scales(blocks), _SCALE_LIMITS.smallest_normal).astype(np.float16)
    steps = blocks / scales[..., None].astype(np.float32)
    stored = np.rint(steps, out=steps).astype(np.int8).reshape(matrix.shape)
    zero_points = np.broadcast_to(np.int64(0), scales.shape)
    quantization = Quantization(scales, zero_points, None, (1, BLOCK_SIZE))
    return tensors.new_constant("int4", stored, quantization, INT4)


def with_blocks(node: Node, body: NewBody) -> Value:
    """Add ops that compute the node's result from blocks. The node must pass `fits_blocks`."""
    matrix = _matrix(node)
    assert matrix is not None
    return with_matrix(node, body.add(_in_blocks(matrix)), body)


def with_matrix(node: Node, weights: Value, body: NewBody) -> Value:
    """The same for any quantized form of the node's matrix, such as one with a scale a row."""
    ops = _Ops(node, body)
    result = ops.lookup(weights) if node.op in LOOKUPS else ops.product(weights)
    tensors.take_over_fields(result, node.output)
    return result


class _Ops:
    """Makes the ops that replace one node."""

    def __init__(self, node: Node, body: NewBody) -> None:
        self._node, self._body = node, body
        self._type = node.output.type

    def product(self, weights: Value) -> Value:
        node, x, (units, _) = self._node, self._node.inputs[0], weights.type.shape or ()
        keeps_axes = node.op != "tfl.fully_connected" or bool(node.attrs.get("keep_num_dims"))
        # TensorFlow 2.22's plain kernel resizes its result only if the count of rows changes.
        is_flattened = keeps_axes and not _has_one_open_size_at_most(x.type.shape)
        result = self._add(
            "fully_connected",
            [x, weights, *node.inputs[2:]],
            Type(FLOAT32, (None, units)) if is_flattened else self._type,
            keep_num_dims=keeps_axes and not is_flattened,
            asymmetric_quantize_inputs=True,
        )
        # Without XNNPACK, the kernel for blocks ignores a fused activation.
        if activation := ACTIVATIONS.get(_activation(node)):
            result = self._add(activation.removeprefix("tfl."), [result], result.type)
        if not is_flattened:
            return result
        sizes = self._shape_of(x)
        bounds = [self._constant([each]) for each in (0, -1, 1)]
        count = None if x.type.shape is None else len(x.type.shape) - 1
        leading = self._add("strided_slice", [sizes, *bounds], Type(INT32, (count,)))
        return self._unflattened(result, leading)

    def lookup(self, table: Value) -> Value:
        """Like GATHER, this op fails on an index that is out of range."""
        indices = self._node.inputs[self._node.op == "tfl.gather"]
        shape, (count, width) = indices.type.shape, table.type.shape or ()
        flat = self._as_int32(indices, count or 0)
        if shape is not None and len(shape) == 1:
            return self._add("embedding_lookup", [flat, table], self._type)
        length = None if shape is None or None in shape else math.prod(n or 0 for n in shape)
        flat = self._add("reshape", [flat, self._constant([-1])], Type(INT32, (length,)))
        rows = self._add("embedding_lookup", [flat, table], Type(FLOAT32, (length, width)))
        if _has_one_open_size_at_most(shape):
            sizes = [-1 if size is None else size for size in (*(shape or ()), width)]
            return self._add("reshape", [rows, self._constant(sizes)], self._type)
        return self._unflattened(rows, self._shape_of(indices))

    def _as_int32(self, indices: Value, count: int) -> Value:
        dtype = indices.type.dtype
        if dtype == INT64:  # The cast must not wrap a wrong index around into the range.
            for op, bound in ("maximum", -1), ("minimum", count):
                indices = self._add(op, [indices, self._constant(bound, np.int64)], indices.type)
        if dtype == INT32:
            return indices
        type = Type(INT32, indices.type.shape)
        return self._add("cast", [indices], type, in_data_type=dtype, out_data_type=INT32)

    def _shape_of(self, value: Value) -> Value:
        rank = None if value.type.shape is None else len(value.type.shape)
        return self._add("shape", [value], Type(INT32, (rank,)), out_type=INT32)

    def _unflattened(self, rows: Value, leading: Value) -> Value:
        rank = None if self._type.shape is None else len(self._type.shape)
        parts = [leading, self._constant((rows.type.shape or ())[1:])]
        sizes = self._add("concatenation", parts, Type(INT32, (rank,)), axis=0)
        return self._add("reshape", [rows, sizes], self._type)

    def _constant(self, values: Any, dtype: Any = np.int32) -> Value:
        return self._body.add(tensors.new_constant("sizes", np.array(values, dtype)))

    def _add(self, op: str, inputs: list[Value], type: Type, **options: Any) -> Value:
        name = f"{self._node.name}/{op}"
        return self._body.add(tensors.new_operator(f"tfl.{op}", name, inputs, type, **options))


def _has_one_open_size_at_most(shape: Shape) -> bool:
    return shape is not None and shape.count(None) <= 1
