"""What training has set and what calibration has seen, as attributes of a float file's nodes."""

from prelite_passes.ir import Module, Value
from prelite_passes.ir.tfl import tensors

INPUT_MEANS = "tfl.input_means"
"""A weighted op's attribute: the mean of each input channel, by which its bias is corrected."""
KEEP_FLOAT = "tfl.keep_float"
"""An attribute that marks an op that must not be quantized."""
ONE_SCALE = "tfl.one_scale"
"""An attribute that marks a weighted op whose weights must not get a scale for each channel."""
_TRAINED_RANGES = "tfl.trained_ranges"
"""An attribute of any node: for each result the two ends of its trained range, or nothing."""


def range_of(value: Value) -> tuple[float, float] | None:
    """The trained range, or else the ends of a constant, or those that calibration has seen."""
    if trained := trained_range(value):
        return trained
    if (array := tensors.float_array(value)) is not None:
        return float(array.min(initial=0)), float(array.max(initial=0))
    found: tuple[float, float] | None = tensors.fields_of(value).get("range")
    return found


def set_range(value: Value, low: float, high: float) -> None:
    tensors.set_fields(value, range=(float(low), float(high)))


def trained_range(value: Value) -> tuple[float, float] | None:
    """Return the range that training has given the value, or None.

    Such a value's levels are fixed, so it must not be scaled or shifted.
    """
    listed = value.node.attrs.get(_TRAINED_RANGES, ())
    return (listed[value.index] or None) if value.index < len(listed) else None


def set_trained_range(value: Value, low: float, high: float) -> None:
    listed = [trained_range(each) or () for each in value.node.outputs]
    listed[value.index] = float(low), float(high)
    value.node.attrs[_TRAINED_RANGES] = tuple(listed)


def drop_ranges(module: Module) -> None:
    """Drop the calibrated ranges. A file would store them, and no runtime reads them."""
    for function in module.functions:
        for node in (*(value.node for value in function.arguments), *function.body.nodes):
            for value in node.outputs if tensors.FIELDS in node.attrs else ():
                tensors.set_fields(value, range=None)
