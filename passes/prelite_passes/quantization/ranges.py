"""What calibration has seen, as attributes of a float file's nodes."""

from prelite_passes.ir import Module, Value
from prelite_passes.ir.tfl import tensors

INPUT_MEANS = "tfl.input_means"
"""On a weighted op: the mean of each channel of its input, by which its bias is corrected."""
KEEP_FLOAT = "tfl.keep_float"
"""On an op that must not be quantized."""


def range_of(value: Value) -> tuple[float, float] | None:
    """The least and the largest number in a constant, or those that calibration has seen."""
    if (array := tensors.float_array(value)) is not None:
        return float(array.min(initial=0)), float(array.max(initial=0))
    found: tuple[float, float] | None = tensors.fields_of(value).get("range")
    return found


def set_range(value: Value, low: float, high: float) -> None:
    tensors.set_fields(value, range=(float(low), float(high)))


def drop_ranges(module: Module) -> None:
    """A file would store them beside each tensor's scale, and no runtime reads them."""
    for function in module.functions:
        for node in (*(value.node for value in function.arguments), *function.body.nodes):
            for value in node.outputs if tensors.FIELDS in node.attrs else ():
                tensors.set_fields(value, range=None)
