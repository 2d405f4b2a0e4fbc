"""The ops that look up the rows of a constant matrix or multiply by it, and new forms of them."""

import math
from typing import Any

import numpy as np

from prelite_passes.ir import Array, Node, Shape, Type, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.ops.tfl import ACTIVATIONS, PLAIN_OPTIONS, activation_of, named
from prelite_passes.quantization.conversions import NewBody

LOOKUPS = named("embedding_lookup gather")
PRODUCTS = named("batch_matmul conv_2d fully_connected")


def weights_of(node: Node) -> Value:
    """The table of a lookup, or the right factor of a product."""
    return node.inputs[node.op != "tfl.gather"]


def data_of(node: Node) -> Value:
    """The indices of a lookup, or the left factor of a product."""
    return node.inputs[node.op == "tfl.gather"]


def matrix_of(node: Node) -> Array | None:
    """The op's float weights, with a row for each output channel or index, if it has that form."""
    if node.op not in LOOKUPS | PRODUCTS or activation_of(node) not in ("NONE", *ACTIVATIONS):
        return None
    attrs, weights = node.attrs, tensors.float_array(weights_of(node))
    if weights is None or not weights.size:
        return None
    if node.op in LOOKUPS:
        return weights if picks_rows(node) else None
    shape = node.inputs[0].type.shape or ()
    if node.op == "tfl.fully_connected":
        return weights if weights.ndim == 2 else None
    if node.op == "tfl.conv_2d":
        is_pointwise = weights.shape[1:3] == (1, 1) == (attrs["stride_h"], attrs["stride_w"])
        return weights[:, 0, 0] if is_pointwise and shape[-1:] == weights.shape[-1:] else None
    is_one_matrix = 2 <= weights.ndim <= max(2, len(shape)) and math.prod(weights.shape[:-2]) == 1
    if is_one_matrix and not attrs.get("adj_x"):
        matrix = weights.reshape(weights.shape[-2:])
        return matrix if attrs.get("adj_y") else matrix.T
    return None


def picks_rows(lookup: Node) -> bool:
    """Whether the lookup's table is a matrix, of which it takes whole rows."""
    is_matrix, attrs = len(tensors.default_shape(weights_of(lookup))) == 2, lookup.attrs
    return is_matrix and attrs.get("axis", 0) in (0, -2) and not attrs.get("batch_dims")


class MatrixOps:
    """Makes the ops that replace one node that has a `matrix_of`."""

    def __init__(self, node: Node, body: NewBody) -> None:
        self.node, self.body = node, body
        self._type = node.output.type
        x = data_of(node)
        keeps_axes = node.op != "tfl.fully_connected" or bool(node.attrs.get("keep_num_dims"))
        # TensorFlow 2.22's plain kernel resizes its result only if the count of rows changes.
        self._is_flattened = keeps_axes and not _has_one_open_size_at_most(x.type.shape)
        self._keeps_rank = keeps_axes and not self._is_flattened

    def with_matrix(self, weights: Value) -> Value:
        """Add the ops that compute the node's result from its matrix in another form."""
        if self.node.op in LOOKUPS:
            return self.as_result(self.rows(weights))
        return self.finish_product(self.dense(data_of(self.node), weights, *self.node.inputs[2:]))

    def as_result(self, value: Value) -> Value:
        tensors.take_over_fields(value, self.node.output)
        return value

    def vectors(self, depth: int) -> Value:
        """A product's left factor, with the leading axes that `dense` gives its result."""
        x, type = data_of(self.node), self._with_width(depth)
        if self._keeps_rank or type == x.type:
            return x
        return self._add("reshape", [x, self.constant([-1, depth], np.int32)], type)

    def dense(self, x: Value, weights: Value, *bias: Value) -> Value:
        return self._add(
            "fully_connected",
            [x, weights, *bias],
            self._with_width(tensors.default_shape(weights)[0]),
            keep_num_dims=self._keeps_rank,
            asymmetric_quantize_inputs=bool(weights.type.quantization),
        )

    def finish_product(self, result: Value) -> Value:
        """Give what `dense` has computed the node's activation, shape and name."""
        # Without XNNPACK, the kernel for blocks ignores a fused activation.
        if activation := ACTIVATIONS.get(activation_of(self.node)):
            result = self._add(activation.removeprefix("tfl."), [result], result.type)
        if self._is_flattened:
            x = data_of(self.node)
            sizes = self._shape_of(x)
            bounds = [self.constant([each], np.int32) for each in (0, -1, 1)]
            count = None if x.type.shape is None else len(x.type.shape) - 1
            leading = self._add("strided_slice", [sizes, *bounds], Type(INT32, (count,)))
            result = self._unflattened(result, leading)
        return self.as_result(result)

    def rows(self, table: Value) -> Value:
        """Add the ops that give a lookup's rows as floats.

        Each form fails on an index that is out of range.
        """
        quantization = table.type.quantization
        if quantization is None:
            return self.gather(table)
        if quantization.is_per_tensor:
            return self.body.converted(self.gather(table), None)
        indices = data_of(self.node)
        shape, (count, width) = indices.type.shape, table.type.shape or ()
        flat = self._as_int32(indices, count or 0)
        if shape is not None and len(shape) == 1:
            return self._add("embedding_lookup", [flat, table], self._type)
        length = None if shape is None or None in shape else math.prod(n or 0 for n in shape)
        flat = self._add("reshape", [flat, self.constant([-1], np.int32)], Type(INT32, (length,)))
        rows = self._add("embedding_lookup", [flat, table], Type(FLOAT32, (length, width)))
        if _has_one_open_size_at_most(shape):
            sizes = [-1 if size is None else size for size in (*(shape or ()), width)]
            return self._add("reshape", [rows, self.constant(sizes, np.int32)], self._type)
        return self._unflattened(rows, self._shape_of(indices))

    def gather(self, table: Value) -> Value:
        """Add a GATHER of a lookup's rows as they are stored. The table has at most one scale."""
        indices = data_of(self.node)
        shape = indices.type.shape
        shape = None if shape is None else (*shape, tensors.default_shape(table)[1])
        return self._add("gather", [table, indices], table.type.with_shape(shape), axis=0)

    def elementwise(self, op: str, x: Value, y: Value | Array) -> Value:
        """Add an elementwise op on two floats, of which one may have a last axis of 1."""
        y = y if isinstance(y, Value) else self.constant(y)
        if (shape := x.type.shape) and shape[-1] == 1:
            shape = (*shape[:-1], *(y.type.shape or (None,))[-1:])
        return self._add(op, [x, y], Type(FLOAT32, shape), **PLAIN_OPTIONS[f"tfl.{op}"])

    def constant(self, values: Any, dtype: Any = np.float32) -> Value:
        name = "factors" if dtype == np.float32 else "sizes"
        return self.body.add(tensors.new_constant(name, np.asarray(values, dtype)))

    def _with_width(self, width: int) -> Type:
        shape = None if self._is_flattened else self._type.shape
        if not shape:
            shape = data_of(self.node).type.shape if self._keeps_rank else None
        return Type(FLOAT32, (*(shape or (None, None))[:-1], width))

    def _as_int32(self, indices: Value, count: int) -> Value:
        dtype = indices.type.dtype
        if dtype == INT64:  # The cast must not wrap a wrong index around into the range.
            for op, bound in ("maximum", -1), ("minimum", count):
                indices = self._add(op, [indices, self.constant(bound, np.int64)], indices.type)
        if dtype == INT32:
            return indices
        type = Type(INT32, indices.type.shape)
        return self._add("cast", [indices], type, in_data_type=dtype, out_data_type=INT32)

    def _shape_of(self, value: Value) -> Value:
        rank = None if value.type.shape is None else len(value.type.shape)
        return self._add("shape", [value], Type(INT32, (rank,)), out_type=INT32)

    def _unflattened(self, rows: Value, leading: Value) -> Value:
        rank = None if self._type.shape is None else len(self._type.shape)
        parts = [leading, self.constant((rows.type.shape or ())[1:], np.int32)]
        sizes = self._add("concatenation", parts, Type(INT32, (rank,)), axis=0)
        return self._add("reshape", [rows, sizes], self._type)

    def _add(self, op: str, inputs: list[Value], type: Type, **options: Any) -> Value:
        name = f"{self.node.name}/{op}"
        return self.body.add(tensors.new_operator(f"tfl.{op}", name, inputs, type, **options))


def _has_one_open_size_at_most(shape: Shape) -> bool:
    return shape is not None and shape.count(None) <= 1
