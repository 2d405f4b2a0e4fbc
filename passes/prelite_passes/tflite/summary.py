"""Facts about a whole TFLite file, for reports."""

import math
from collections import Counter
from collections.abc import Iterable

from prelite_passes.ir import DType, Module, Node, Quantization, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.tfl import opcodes, tensors


def count_ops(module: Module) -> tuple[Counter[str], Counter[str]]:
    """Count the builtin ops and the custom ops by name. Flex ops are custom ops."""
    builtin, custom = Counter[str](), Counter[str]()
    for node in opcodes.all_operators(module):
        (custom if node.op == opcodes.CUSTOM else builtin)[opcodes.operator_name(node)] += 1
    return builtin, custom


def count_float_ops(module: Module) -> Counter[str]:
    """The ops that work on floats, other than those that convert to and from integers."""
    return Counter(
        node.op.removeprefix(opcodes.PREFIX).upper()
        for node in opcodes.all_operators(module)
        if node.op not in (opcodes.QUANTIZE, opcodes.DEQUANTIZE)
        and any(map(tensors.is_float, (*node.inputs, *tensors.outputs_of(node))))
    )


def writes_variable_tensor(module: Module) -> bool:
    results = (value for node in opcodes.all_operators(module) for value in node.outputs)
    return any(map(tensors.is_variable, results))


def variable_names(module: Module) -> list[tuple[str, str]]:
    """The container and the name of each resource variable."""
    handles = (node.attrs for node in opcodes.all_operators(module) if node.op == "tfl.var_handle")
    return list(dict.fromkeys((a.get("container", ""), a.get("shared_name", "")) for a in handles))


def is_rounding(node: Node) -> bool:
    """Whether this is a DEQUANTIZE of the floats that a QUANTIZE has just rounded."""
    if node.op != opcodes.DEQUANTIZE:
        return False
    writer = node.inputs[0].node
    return writer.op == opcodes.QUANTIZE and tensors.is_float(writer.inputs[0])


def quantization_mode(module: Module) -> str | None:
    """How the file is quantized, going by the types of the tensors that its ops read.

    Ops that only round floats leave it a float file.
    """
    activations, weights = set[str](), set[str]()
    for node in opcodes.all_operators(module):
        for value in () if is_rounding(node) or _widens_bytes(node) else node.inputs:
            dtype, is_stored = str(value.type.dtype), tensors.is_constant(value)
            is_picked_row = value.node.op == "tfl.gather" and tensors.is_constant(
                value.node.inputs[0]
            )
            if value.type.quantization or (is_stored and dtype == "float16"):
                is_weight = is_stored or (is_picked_row and node.op == opcodes.DEQUANTIZE)
                (weights if is_weight else activations).add(dtype)
    if activations:
        return "int8" if activations & {"int8", "uint8"} else "int16x8"
    if "int4" in weights:
        return "int4"
    return ("float16" if weights == {"float16"} else "dynamic") if weights else None


def _widens_bytes(node: Node) -> bool:
    """Whether the node is a DEQUANTIZE with a scale of 1 that reads an input.

    Micro has no CAST from uint8, so there a float file reads its pixels in this way.
    """
    is_of_port = node.op == opcodes.DEQUANTIZE and node.inputs[0].node.op == ARGUMENT
    return is_of_port and node.inputs[0].type.quantization == Quantization.per_tensor(1)


def stored_bytes(value: Value) -> int:
    """How many bytes a constant takes in the file. For any other value it is 0."""
    if (data := tensors.fields_of(value).get("data")) is not None:
        return math.prod(data.shape)
    dtype = value.type.dtype
    if not tensors.is_constant(value) or not isinstance(dtype, DType):
        return 0
    count = math.prod(tensors.default_shape(value))
    if (array := tensors.stored_array(value)) is not None and array.dtype.hasobject:
        return 4 * (count + 2) + sum(map(len, array.flat))
    return math.ceil(count * dtype.bits / 8)


def constant_bytes(values: Iterable[Value]) -> Counter[str]:
    """The size of the constants among these values, by element type."""
    sizes = Counter[str]()
    for value in dict.fromkeys(values):
        sizes[str(value.type.dtype)] += stored_bytes(value)
    return +sizes
