"""Changes to a calibrated float file that make its integer form more accurate, at no cost.

Each keeps what the float file computes. It returns whether it changed anything.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from prelite_passes.ir import Array, Function, Module, Node, Rewriter, Tensor, Uses, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import entry_functions
from prelite_passes.ops.tfl import activation_of
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.quantization.kernels import WEIGHTED
from prelite_passes.quantization.quantizable import has_constant_weights
from prelite_passes.quantization.ranges import (
    INPUT_MEANS,
    KEEP_FLOAT,
    range_of,
    set_range,
    trained_range,
)

if TYPE_CHECKING:
    from prelite.runtimes.statistics import Statistics

Observed = Mapping[Value, "Statistics"]
Remedy = Callable[[Module, str, Observed], bool]
"""A function of the file, the type of the activations, and the statistics of its tensors."""

_COMMUTE_WITH_SCALING = "NONE", "RELU"
_FRACTIONS_OF_THE_RANGE = np.geomspace(1, 1 / 256, 25)
_UNEVEN = 4
"""Channels are equalized if the largest is this many times the median one."""
_LARGEST_FACTOR = 4096
_HEADROOM = 1.25
"""The factor that widens a range from statistics, which come from fewer samples than ranges do."""


def _is_weighted(node: Node) -> bool:
    """Whether the node sums its first operand's channels with constant weights."""
    kernel = WEIGHTED.get(node.op)
    return kernel is not None and not kernel.data_position and has_constant_weights(node, kernel)


def _array(node: Node, position: int) -> Array:
    return np.asarray(tensors.float_array(node.inputs[position]))


def _add_before(node: Node, rewriter: Rewriter, value: Value) -> Value:
    value.node.name = rewriter.names.fresh(value.node.name)
    rewriter.before(node).nodes.append(value.node)
    return value


def _set_constant(node: Node, position: int, values: Array, rewriter: Rewriter) -> None:
    """Give this op alone another constant. Other ops may read the old one."""
    old = node.inputs[position]
    new = tensors.constant_like(old.node.name, old, values)
    node.inputs[position] = _add_before(node, rewriter, new)


def clip_outliers(module: Module, dtype: str, observed: Observed) -> bool:
    """Narrow each range to the one that loses least on the values that were observed."""
    has_changed = False
    for value, statistics in observed.items():
        if (ends := range_of(value)) and np.isfinite(ends).all():
            values, (low, high) = np.concatenate(statistics.values), ends
            bounds = max(-low, high) * _FRACTIONS_OF_THE_RANGE
            choices = [(max(low, -bound), min(high, bound)) for bound in bounds]
            set_range(value, *min(choices, key=lambda ends: _rounding_error(dtype, ends, values)))
            has_changed |= range_of(value) != ends
    return has_changed


def _rounding_error(dtype: str, ends: tuple[float, float], values: Array) -> float:
    """Return the mean rounding error. With squared errors, the outliers would decide again."""
    encoding = Encoding.of_range(dtype, *ends)
    restored = (encoding.store(values).astype(float) - encoding.zero_point) * encoding.scale
    return float(np.abs(restored - values).mean())


def correct_biases(module: Module, dtype: str, observed: Observed) -> bool:
    """Record the mean of each weighted op's input, so that the quantizer corrects its bias.

    Rounding a weight shifts the result by the mean of its input, which the bias can undo.
    """
    has_changed = False
    for node in filter(_is_weighted, opcodes.all_operators(module)):
        if (own := observed.get(node.inputs[0])) and len(own.low) == _array(node, 1).shape[-1]:
            node.attrs[INPUT_MEANS], has_changed = Tensor.of(np.mean(own.means, 0)), True
    return has_changed


def equalize_channels(module: Module, dtype: str, observed: Observed) -> bool:
    """Where channels differ widely in size, move the difference into the weights that read them."""
    has_changed = False
    for function in module.functions:
        uses = Uses(function)
        with Rewriter(module, function) as rewriter:
            for node in filter(_is_weighted, function.body.nodes):
                own = observed.get(node.inputs[0])
                if own is None or len(own.low) != _array(node, 1).shape[-1]:
                    continue
                if any(map(trained_range, node.inputs[:2])):
                    continue
                sizes = np.maximum(-own.low, own.high)
                if not 0 < _UNEVEN * np.median(sizes) < sizes.max() < np.inf:
                    continue
                factors = np.maximum(sizes / np.median(sizes), 1).clip(max=_LARGEST_FACTOR)
                if _scale_input(node, 1 / factors, uses, rewriter):
                    _set_constant(node, 1, _array(node, 1) * factors, rewriter)
                    set_range(node.inputs[0], (own.low / factors).min(), (own.high / factors).max())
                    has_changed = True
        tensors.drop_unused_tensors(function)
    return has_changed


def _scale_input(reader: Node, factors: Array, uses: Uses, rewriter: Rewriter) -> bool:
    """Scale the channels of the reader's input, and return whether that was possible.

    The factors go into the weights that compute it or, for a model's input, into a float product.
    """
    value, writer = reader.inputs[0], reader.inputs[0].node
    if writer.op == ARGUMENT:
        stored = tensors.new_constant("prelite/factors", factors.astype(np.float32))
        operands = [value, _add_before(reader, rewriter, stored)]
        options = {"fused_activation_function": "NONE", KEEP_FLOAT: True}
        product = tensors.new_operator("tfl.mul", "prelite/scaled", operands, value.type, **options)
        reader.inputs[0] = _add_before(reader, rewriter, product)
        return True
    if not _is_weighted(writer) or len(uses.readers(value)) > 1 or uses.is_returned(value):
        return False
    if activation_of(writer) not in _COMMUTE_WITH_SCALING:
        return False
    if trained_range(writer.inputs[1]):
        return False
    axis, weights = WEIGHTED[writer.op].channel_axis, _array(writer, 1)
    shape = [-1 if each == axis else 1 for each in range(weights.ndim)]
    _set_constant(writer, 1, weights * factors.reshape(shape), rewriter)
    if tensors.operand(writer, 2):
        _set_constant(writer, 2, _array(writer, 2) * factors, rewriter)
    return True


def centre_outputs(module: Module, dtype: str, observed: Observed) -> bool:
    """Take a large offset out of each output's bias, and add it afterwards in floats.

    A range has to include 0, so the offset would make the output's steps coarse.
    """
    changes = [
        _centre_outputs_of(module, function, observed) for function in entry_functions(module)
    ]
    return any(changes)


def _centre_outputs_of(module: Module, function: Function, observed: Observed) -> bool:
    has_changed = False
    with Rewriter(module, function) as rewriter:
        for value in dict.fromkeys(function.body.results):
            node, own = value.node, observed.get(value)
            if own is None or not _is_weighted(node) or not tensors.operand(node, 2):
                continue
            bias, centres = _array(node, 2), (own.low + own.high) / 2
            reach = float((own.high - centres).max())
            is_linear = activation_of(node) == "NONE"
            if is_linear and bias.shape == centres.shape and np.abs(centres).max() > 2 * reach:
                _set_constant(node, 2, bias - centres, rewriter)
                set_range(
                    _split_off_offsets(node, centres, rewriter),
                    -_HEADROOM * reach,
                    _HEADROOM * reach,
                )
                has_changed = True
    tensors.drop_unused_tensors(function)
    return has_changed


def _split_off_offsets(node: Node, offsets: Array, rewriter: Rewriter) -> Value:
    """Turn the node into an ADD behind a copy of itself, and return that copy's result."""
    centred = Node(node.op, node.name, node.inputs, [node.output.type], node.attrs.copy()).output
    stored = tensors.new_constant("prelite/offsets", offsets.astype(np.float32))
    rewriter.before(node).nodes.append(centred.node)
    node.op, node.inputs = "tfl.add", [centred, _add_before(node, rewriter, stored)]
    node.attrs = node.attrs.without(*(key for key in node.attrs if key != tensors.FIELDS))
    node.attrs.update({"fused_activation_function": "NONE", KEEP_FLOAT: True})
    node.name = rewriter.names.fresh("prelite/with_offsets")
    return centred


REMEDIES: dict[str, Remedy] = {
    "scales moved into weights": equalize_channels,
    "offsets moved out of outputs": centre_outputs,
    "ranges without outliers": clip_outliers,
    "corrected biases": correct_biases,
}
