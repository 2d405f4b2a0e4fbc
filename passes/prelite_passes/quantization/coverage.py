"""How much of a TFLite file is quantized."""

import math

from prelite_passes.ir import Module
from prelite_passes.ir.tfl import opcodes, tensors


def quantized_weight_share(module: Module) -> float | None:
    """Return the fraction of the stored real numbers that are not float32.

    It is None if the file stores none.
    """
    operands = (value for node in opcodes.all_operators(module) for value in node.inputs)
    narrow = floats = 0
    for value in filter(tensors.is_constant, dict.fromkeys(operands)):
        count = math.prod(tensors.default_shape(value))
        floats += count * tensors.is_float(value)
        narrow += count * bool(value.type.quantization or str(value.type.dtype) == "float16")
    return narrow / (narrow + floats) if narrow + floats else None
