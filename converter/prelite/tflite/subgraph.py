"""Edits to one subgraph of a TFLite model."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import ArrayLike, NDArray

from prelite.tflite.flatbuffer import builtin_code, require_runtime
from prelite.tflite.flatbuffer import dtype as _dtype

_Op, _Type = schema.BuiltinOperator, schema.TensorType

COPIES = (_Op.MAXIMUM, _Op.LOGICAL_OR)
"""They copy a tensor that is both their operands, and never do so before the graph runs."""

_SLICE_VERSIONS = {schema.TensorType.INT8: (2, "1.14.0"), schema.TensorType.INT16: (4, "2.4.0")}
"""The op's version for each type, and the first runtime that has it."""
_MAXIMUM_VERSIONS = {
    **dict.fromkeys((_Type.FLOAT32, _Type.INT32, _Type.INT64, _Type.UINT8), (1, "1.14.0")),
    _Type.INT8: (2, "1.14.0"),
    _Type.INT16: (4, "2.3.0"),
}


@dataclass(frozen=True)
class Subgraph:
    """Tensors are given by their index in `graph`."""

    model: schema.ModelT
    graph: schema.SubGraphT

    def ops(self, code: int) -> list[schema.OperatorT]:
        return [op for op in self.graph.operators or () if builtin_code(self.model, op) == code]

    def writer(self, tensor: int) -> schema.OperatorT | None:
        return next((op for op in self.graph.operators or () if tensor in (op.outputs or ())), None)

    def is_constant(self, tensor: int) -> bool:
        return self.model.buffers[self.graph.tensors[tensor].buffer].data is not None

    def can_copy(self, tensor: int) -> bool:
        """Whether the copy is computed element by element, and so has memory of the usual kind."""
        return self.graph.tensors[tensor].type in (_Type.BOOL, *_MAXIMUM_VERSIONS)

    def count_reads(self, tensor: int) -> int:
        readers = [self.graph.outputs, *(op.inputs for op in self.graph.operators)]
        return sum(operands.count(tensor) for operands in readers)

    def read_constant(self, tensor: int) -> NDArray[np.float32] | None:
        """The real numbers in a tensor, however they are stored; None if it is computed."""
        if op := self.writer(tensor):
            widens = builtin_code(self.model, op) == schema.BuiltinOperator.DEQUANTIZE
            return self.read_constant(op.inputs[0]) if widens else None
        entry = self.graph.tensors[tensor]
        if (data := self.model.buffers[entry.buffer].data) is None:
            return None
        scale, zero = _quantization(entry)
        stored = np.frombuffer(data, _dtype(entry)).reshape(entry.shape)
        return np.asarray((stored - zero) * scale, np.float32)

    def write_constant(self, tensor: int, values: ArrayLike) -> None:
        """Store real numbers in a tensor that shares its buffer with no other."""
        entry = self.graph.tensors[tensor]
        dtype = _dtype(entry)
        scale, zero = _quantization(entry)
        stored = np.broadcast_to(values, entry.shape) / scale
        if dtype.kind == "i":
            stored = (stored.round() + zero).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not entry.buffer:
            entry.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
        self.model.buffers[entry.buffer].data = stored.astype(dtype).ravel().view(np.uint8)

    def replace_constant(self, op: schema.OperatorT, position: int, values: ArrayLike) -> None:
        """For this op alone."""
        name = (self.graph.tensors[op.inputs[position]].name or b"").decode(errors="replace")
        op.inputs[position] = self.add_like(op.inputs[position], name, variable=False)
        self.write_constant(op.inputs[position], values)

    def add_like(self, tensor: int, name: str, *, variable: bool) -> int:
        """A new, empty tensor with the type, shape and quantization of another."""
        entry = copy.copy(self.graph.tensors[tensor])
        entry.buffer, entry.isVariable = 0, variable
        return self.add(entry, name)

    def copy_before(self, op: schema.OperatorT, source: int, target: int) -> None:
        """Copy a tensor just ahead of `op`, on every invoke.

        SLICE does that in every runtime and for every type. ADD and RESHAPE work in place and crash
        without XNNPACK, and CONCATENATION of a constant runs only once.
        """
        entry = self.graph.tensors[target]
        operands = [source]
        for name, values in ("begin", [0] * len(entry.shape)), ("size", entry.shape):
            bounds = schema.TensorT(shape=[len(values)], type=schema.TensorType.INT32, hasRank=True)
            operands.append(self.add(bounds, f"prelite/{name}"))
            self.write_constant(operands[-1], values)
        version, runtime = _SLICE_VERSIONS.get(entry.type, (1, "1.14.0"))
        require_runtime(self.model, runtime)
        whole_slice = schema.OperatorT(
            opcodeIndex=self.opcode(schema.BuiltinOperator.SLICE, version),
            inputs=operands,
            outputs=[target],
        )
        self.graph.operators.insert(self.graph.operators.index(op), whole_slice)

    def copy_unchanged_outputs(self) -> None:
        """Have an op write each float output that is also an input."""
        for place, tensor in enumerate(self.graph.outputs):
            is_float = self.graph.tensors[tensor].type == schema.TensorType.FLOAT32
            if is_float and tensor in self.graph.inputs:
                self.copy_output(place)

    def copy_output(self, place: int) -> None:
        """Give the output at this position a tensor of its own, which the last op writes."""
        source = self.graph.outputs[place]
        entry = self.graph.tensors[source]
        target = self.graph.outputs[place] = self.add_like(source, "prelite/copy", variable=False)
        if entry.type == schema.TensorType.BOOL:
            self._append(_Op.LOGICAL_OR, [source, source], target)
        elif entry.type in _MAXIMUM_VERSIONS:
            self._append(_Op.MAXIMUM, [source, source], target, *_MAXIMUM_VERSIONS[entry.type])
        else:
            vector = schema.TensorT(shape=[len(entry.shape or ())], type=schema.TensorType.INT32)
            shape = self._append(_Op.SHAPE, [source], self.add(vector, "prelite/shape"))
            shape.builtinOptionsType = schema.BuiltinOptions.ShapeOptions
            shape.builtinOptions = schema.ShapeOptionsT(outType=schema.TensorType.INT32)
            self._append(_Op.RESHAPE, [source, *shape.outputs], target)

    def _append(
        self, code: int, inputs: list[int], output: int, version: int = 1, runtime: str = "1.14.0"
    ) -> schema.OperatorT:
        require_runtime(self.model, runtime)
        op = schema.OperatorT(
            opcodeIndex=self.opcode(code, version), inputs=inputs, outputs=[output]
        )
        self.graph.operators = [*(self.graph.operators or ()), op]
        return op

    def add(self, entry: schema.TensorT, name: str) -> int:
        index = len(self.graph.tensors)
        entry.name = f"{name}_{index}".encode()
        self.graph.tensors.append(entry)
        return index

    def opcode(self, code: int, version: int) -> int:
        for index, entry in enumerate(self.model.operatorCodes):
            if flatbuffer_utils.get_builtin_code_from_operator_code(entry) == code:
                entry.version = max(entry.version, version)
                return index
        self.model.operatorCodes.append(
            schema.OperatorCodeT(
                deprecatedBuiltinCode=min(code, 127), builtinCode=code, version=version
            )
        )
        return len(self.model.operatorCodes) - 1


def _quantization(entry: schema.TensorT) -> tuple[NDArray[Any], NDArray[Any]]:
    """The scale and the zero point, shaped to broadcast over the tensor."""
    parameters = entry.quantization
    if parameters is None or parameters.scale is None:
        return np.ones(()), np.zeros(())
    shape = [-1 if axis == parameters.quantizedDimension else 1 for axis in range(len(entry.shape))]
    return np.reshape(parameters.scale, shape), np.reshape(parameters.zeroPoint, shape)
