"""The nodes that hold or convert quantized tensors."""

from typing import Any

from prelite_passes.ir import Array, Function, Node, Quantization, Type, Value
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.quantization.encoding import Encoding


class NewBody:
    """A function's nodes, listed again in order, with new nodes between them."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._names = Names(node.name for node in function.body.nodes)
        self.nodes: list[Node] = []

    def add(self, value: Value) -> Value:
        value.node.name = self._names.fresh(value.node.name)
        self.nodes.append(value.node)
        return value

    def symmetric_constant(self, stored: Array, scales: Any, axis: int = 0) -> Value:
        quantization = Quantization.symmetric(scales, axis)
        return self.add(tensors.new_constant(stored.dtype.name, stored, quantization))

    def converted(self, value: Value, encoding: Encoding | None) -> Value:
        """The result of a new op that gives the value in this encoding, or for None as floats."""
        type = encoding.type_for(value) if encoding else Type(FLOAT32, value.type.shape)
        op = opcodes.QUANTIZE if encoding else opcodes.DEQUANTIZE
        result = tensors.new_operator(op, str(type.dtype), [value], type)
        fields = tensors.fields_of(value)
        tensors.set_fields(result, shape=fields.get("shape"), range=fields.get("range"))
        return self.add(result)

    def finish(self, results: list[Value]) -> None:
        """Make these nodes the function's body, less the constants that nothing reads any more."""
        self._function.body.nodes = self.nodes
        tensors.set_results(self._function, results)
        tensors.drop_unused_tensors(self._function)
