"""A TFLite tensor as a value: its name, its stored contents, and its other fields.

The element type, shape and quantization are in the value's type. The name of a node's first result
is the node's name. All else is in the node's attribute `tfl.tensors`, which has one dictionary for
each result, with these optional keys:

| key | value |
|---|---|
| `name` | the name of an argument, or of a further result |
| `shape` | the sizes that an open shape has until it is resized, unless the open ones are 1 |
| `is_variable` | the tensor keeps its contents from one call to the next |
| `range` | the least and the largest value that calibration has seen |
| `data` | stored bytes that are not a plain array, such as sparse weights |

The reader adds the schema's remaining fields, such as `sparsity`, under their own names.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from prelite_passes.ir.attributes import Array, Attributes, Tensor
from prelite_passes.ir.graph import Node, Value
from prelite_passes.ir.lazy_numpy import np
from prelite_passes.ir.module import Function, Result
from prelite_passes.ir.quantization import Quantization
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.types import FLOAT32, DType, Type

FIELDS = "tfl.tensors"
OUTPUT_NAME = "tfl.name"
"""An attribute of an entry point's result. Whichever tensor is returned there gets that name."""
INTERMEDIATES = "tfl.intermediates"
"""How many of the node's last results are not outputs, but only hold its kernel's inner scales."""
NONE = Type(spelling="none")


def fields_of(value: Value) -> Mapping[str, Any]:
    listed = value.node.attrs.get(FIELDS, ())
    found: Mapping[str, Any] = listed[value.index] if value.index < len(listed) else {}
    return found


def set_fields(value: Value, **changes: Any) -> None:
    """Set some of the tensor's fields. None removes a field."""
    node = value.node
    listed = list(node.attrs.get(FIELDS, ()))
    listed += [{}] * (len(node.outputs) - len(listed))
    merged = {**listed[value.index], **changes}
    listed[value.index] = {key: each for key, each in merged.items() if each is not None}
    if any(listed):
        node.attrs[FIELDS] = tuple(listed)
    else:
        node.attrs.pop(FIELDS, None)


def take_over_fields(new: Value, old: Value) -> None:
    """Give a value that replaces another that value's name, range and default shape."""
    fields = fields_of(old)
    set_fields(new, range=fields.get("range"), shape=fields.get("shape"))
    if new.index:
        set_fields(new, name=name_of(old))
    else:
        new.node.name = name_of(old)


def name_of(value: Value) -> str:
    own = value.node.name if not value.index else ""
    return str(fields_of(value).get("name", own))


def is_variable(value: Value) -> bool:
    return bool(fields_of(value).get("is_variable"))


def is_absent(value: Value) -> bool:
    return value.type.dtype is None


def is_constant(value: Value) -> bool:
    return value.node.op in opcodes.CONSTANTS


def is_float(value: Value) -> bool:
    return value.type.dtype == FLOAT32


def operand(node: Node, position: int) -> Value | None:
    """Return an operand of the node, or None for an optional one that is left out."""
    is_given = position < len(node.inputs) and not is_absent(node.inputs[position])
    return node.inputs[position] if is_given else None


def outputs_of(node: Node) -> list[Value]:
    """The node's results without its intermediates."""
    return node.outputs[: len(node.outputs) - node.attrs.get(INTERMEDIATES, 0)]


def default_shape(value: Value) -> tuple[int, ...]:
    """The sizes that the tensor has until it is resized. An unknown rank counts as a scalar."""
    shape, stated = value.type.shape or (), fields_of(value).get("shape", ())
    if len(stated) != len(shape):
        stated = (1,) * len(shape)
    return tuple(given if size is None else size for size, given in zip(shape, stated, strict=True))


def stored_array(value: Value) -> Array | None:
    """A constant's elements as they are stored, without applying its scales."""
    tensor = value.node.attrs.get("value") if is_constant(value) else None
    return tensor.array if isinstance(tensor, Tensor) else None


def float_array(value: Value | None) -> Array | None:
    """The elements of a constant that is stored as float32."""
    return stored_array(value) if value and is_float(value) else None


def real_array(value: Value) -> Array | None:
    """Return the real numbers in a constant, however it is stored, or None for a computed value."""
    if value.node.op == opcodes.DEQUANTIZE:
        value = value.node.inputs[0]
    if (stored := stored_array(value)) is None:
        return None
    quantization = value.type.quantization
    return quantization.dequantize(stored) if quantization else stored.astype(np.float32)


def new_constant(
    name: str, array: Array, quantization: Quantization | None = None, dtype: DType | None = None
) -> Value:
    """Make a constant, whose node the caller puts into a function.

    Give `dtype` for a type of under 8 bits.
    """
    tensor = Tensor(dtype or DType.of(array), array.shape, lambda: array)
    type = Type(tensor.dtype, array.shape, quantization=quantization)
    op = opcodes.QUANTIZED_CONSTANT if quantization else opcodes.CONSTANT
    return Node(op, name, (), [type], Attributes({"value": tensor})).output


def constant_like(name: str, like: Value, values: Any) -> Value:
    """A new constant of real numbers, in the type, shape and quantization of another value."""
    dtype, quantization = numpy_type(like), like.type.quantization
    filled = np.broadcast_to(values, default_shape(like))
    stored = quantization.quantize(filled, dtype) if quantization else filled.astype(dtype)
    return new_constant(name, stored, quantization)


def new_operator(op: str, name: str, inputs: Sequence[Value], type: Type, **options: Any) -> Value:
    """Make an operator with one result. The caller puts the value's node into a function."""
    return Node(op, name, inputs, [type], Attributes(options)).output


def numpy_type(value: Value) -> Any:
    dtype = value.type.dtype
    return dtype.numpy if isinstance(dtype, DType) else None


def set_results(function: Function, values: Sequence[Value]) -> None:
    """Make these the results. Each position keeps its name, and declares its new type."""
    function.body.results = list(values)
    added = [Result("", value.type) for value in values[len(function.results) :]]
    function.results = [*function.results, *added]
    for result, value in zip(function.results, values, strict=True):
        result.type = value.type


def drop_unused_tensors(function: Function) -> None:
    """Drop the constants and other pseudo ops that nothing reads."""
    body = function.body
    used = {value.node for node in body.nodes for value in node.inputs}
    used.update(value.node for value in body.results)
    body.nodes = [node for node in body.nodes if node in used or node.op not in opcodes.PSEUDO_OPS]
