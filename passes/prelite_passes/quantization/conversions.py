"""The nodes that hold or convert quantized tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from prelite_passes.ir import Array, DType, Function, Node, Quantization, Type, Uses, Value
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.quantization.encoding import Encoding

BFLOAT16 = DType.named("bfloat16")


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

    def add_copy(self, constant: Value) -> Value:
        """Add a new node with the elements and the type of a constant that others use too."""
        node = constant.node
        return self.add(Node(node.op, node.name, (), [constant.type], node.attrs.copy()).output)

    def add_with_operands(self, value: Value) -> Value:
        """Add a small expression that has only new nodes, and in which no value is read twice."""
        for operand in value.node.inputs:
            self.add_with_operands(operand)
        return self.add(value)

    def symmetric_constant(self, stored: Array, scales: Any, axis: int = 0) -> Value:
        quantization = Quantization.symmetric(scales, axis)
        return self.add(tensors.new_constant(stored.dtype.name, stored, quantization))

    def converted(self, value: Value, encoding: Encoding | None) -> Value:
        """Add an op that converts the value to this encoding, or to floats if that is None."""
        type = encoding.type_for(value) if encoding else Type(FLOAT32, value.type.shape)
        op = opcodes.QUANTIZE if encoding else opcodes.DEQUANTIZE
        result = tensors.new_operator(op, str(type.dtype), [value], type)
        if value.type.dtype == BFLOAT16:  # DEQUANTIZE does not take it.
            result.node.op = "tfl.cast"
            result.node.attrs.update(in_data_type=BFLOAT16, out_data_type=FLOAT32)
        fields = tensors.fields_of(value)
        tensors.set_fields(result, shape=fields.get("shape"), range=fields.get("range"))
        return self.add(result)

    def finish(self, results: list[Value]) -> None:
        """Make these nodes the function's body, less the constants that nothing reads any more."""
        self._function.body.nodes = self.nodes
        tensors.set_results(self._function, results)
        tensors.drop_unused_tensors(self._function)


def store_narrower(
    function: Function, narrowed: Callable[[Array, Sequence[Node]], Value | None]
) -> None:
    """Store each float constant as the one that `narrowed` makes of its elements and readers.

    `narrowed` returns a constant of a narrower type, or the result of new ops that compute the
    floats from such constants, or None to keep the constant.
    """
    body, uses, restored = NewBody(function), Uses(function), dict[Value, Value]()
    for node in function.body.nodes:
        node.inputs = [restored.get(value, value) for value in node.inputs]
        body.nodes.append(node)
        array = tensors.float_array(node.output) if node.op in opcodes.CONSTANTS else None
        if array is None or not _may_be_computed(node.output, uses):
            continue
        if new := narrowed(array, uses.readers(node.output)):
            body.add_with_operands(new)
            restored[node.output] = new if tensors.is_float(new) else body.converted(new, None)
            restored[node.output].node.name = node.name
    body.finish(function.body.results)


def _may_be_computed(constant: Value, uses: Uses) -> bool:
    """Whether the constant's readers would accept a computed tensor in its place.

    A custom kernel may insist on a constant, and so do the ops that reset a fused LSTM.
    """
    if not (readers := uses.readers(constant)) or uses.is_returned(constant):
        return False
    return not any(
        node.op == opcodes.CUSTOM or any(map(tensors.is_variable, node.outputs)) for node in readers
    )
