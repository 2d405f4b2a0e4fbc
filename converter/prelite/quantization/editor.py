"""Rewriting one subgraph op by op, with each tensor at hand in whichever encoding is asked for."""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from prelite.quantization.numbers import Encoding, tensor_type
from prelite.tflite.subgraph import Subgraph

_Op = schema.BuiltinOperator


class Editor:
    """A tensor keeps its index in the form in which it is made. Other forms are added."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.tensors = subgraph.graph.tensors
        self.encodings: dict[int, Encoding] = {}
        """Of the tensors that are made as integers."""
        self.ops: list[schema.OperatorT] = []
        self._forms: dict[tuple[int, Encoding | None], int] = {}

    def is_real(self, tensor: int) -> bool:
        is_float = tensor >= 0 and self.tensors[tensor].type == schema.TensorType.FLOAT32
        return is_float or tensor in self.encodings

    def constant(self, tensor: int) -> NDArray[np.float32] | None:
        entry = self.tensors[tensor]
        data = self.subgraph.model.buffers[entry.buffer].data if tensor >= 0 else None
        if data is None or entry.type != schema.TensorType.FLOAT32:
            return None
        return np.frombuffer(data, np.float32).reshape(entry.shape)

    def encode(self, tensor: int, encoding: Encoding) -> None:
        self.encodings[tensor] = encoding
        encoding.mark(self.tensors[tensor])

    def form(self, tensor: int, encoding: Encoding | None) -> int:
        """The tensor in this encoding, or for None as floats."""
        if not self.is_real(tensor) or self.encodings.get(tensor) == encoding:
            return tensor
        if (tensor, encoding) not in self._forms:
            if encoding and (values := self.constant(tensor)) is not None:
                made = self.stored(
                    tensor, encoding.store(values), [encoding.scale], zero=encoding.zero
                )
            else:
                made = self.like(tensor, encoding)
                self.convert(tensor, made)
            self._forms[tensor, encoding] = made
        return self._forms[tensor, encoding]

    def like(self, tensor: int, encoding: Encoding | None) -> int:
        entry = copy.copy(self.tensors[tensor])
        entry.buffer, entry.isVariable = 0, False
        entry.type, entry.quantization = schema.TensorType.FLOAT32, None
        made = self.subgraph.add(entry, encoding.dtype if encoding else "float")
        if encoding:
            self.encode(made, encoding)
        return made

    def convert(self, source: int, target: int) -> None:
        wide = self.tensors[source].type == schema.TensorType.INT16
        if self.tensors[target].type != schema.TensorType.FLOAT32:
            code = self.subgraph.opcode(_Op.QUANTIZE, 1)
        else:
            is_by_channel = len(self.tensors[source].quantization.scale) > 1
            code = self.subgraph.opcode(_Op.DEQUANTIZE, 5 if is_by_channel else 2 + wide)
        self.ops.append(schema.OperatorT(code, [source], [target]))

    def stored(
        self, like: int, values: NDArray[Any], scales: Any, axis: int = 0, zero: int = 0
    ) -> int:
        """A new constant."""
        buffers, scales = self.subgraph.model.buffers, np.ravel(scales).astype(np.float32)
        buffers.append(schema.BufferT(np.ascontiguousarray(values).reshape(-1).view(np.uint8)))
        zeros = np.full(len(scales), zero, np.int64)
        entry = schema.TensorT(list(values.shape), tensor_type(values.dtype.name), len(buffers) - 1)
        entry.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zeros)
        entry.quantization.quantizedDimension, entry.hasRank = axis * (len(scales) > 1), True
        return self.subgraph.add(entry, f"{values.dtype.name}_{like}")

    def keep(self, op: schema.OperatorT, version: int = 1) -> None:
        code = self.subgraph.model.operatorCodes[op.opcodeIndex]
        code.version = max(code.version, version)
        self.ops.append(op)

    def finish(self) -> None:
        self.subgraph.graph.operators = self.ops
