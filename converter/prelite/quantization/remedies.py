"""What makes an integer file more accurate at no cost. Each may change the float model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite.quantization.editor import Editor
from prelite.quantization.integer import Calibrated
from prelite.quantization.numbers import Encoding
from prelite.tflite.flatbuffer import builtin_code
from prelite.tflite.subgraph import Subgraph

if TYPE_CHECKING:
    from prelite.runtimes.statistics import Seen

Statistics = Mapping[tuple[int, int], "Seen"]

_Op = schema.BuiltinOperator
_WEIGHTED = {_Op.FULLY_CONNECTED: 0, _Op.CONV_2D: 0, _Op.DEPTHWISE_CONV_2D: 3}
_SCALES_THROUGH = schema.ActivationFunctionType.NONE, schema.ActivationFunctionType.RELU
_SHARES_OF_THE_RANGE = np.geomspace(1, 1 / 256, 25)
_UNEVEN, _MOST_UNEVEN = 4, 4096
_HEADROOM = 1.25
"""The statistics come from fewer samples than the ranges do."""


def ignore_outliers(model: schema.ModelT, found: Calibrated, seen: Statistics) -> Calibrated:
    """Each range becomes the one that loses least on the values that were seen."""
    ranges = dict(found.ranges)
    for key in seen.keys() & ranges.keys():
        values, (low, high) = np.concatenate(seen[key].values), ranges[key]
        if np.isfinite([low, high]).all():
            bounds = max(-low, high) * _SHARES_OF_THE_RANGE
            choices = [(max(low, -bound), min(high, bound)) for bound in bounds]
            ranges[key] = min(choices, key=lambda ends: _loss(found.dtype, ends, values))
    return replace(found, ranges=ranges)


def _loss(dtype: str, ends: tuple[float, float], values: np.ndarray) -> float:
    """The mean of the errors, not of their squares, or the outliers would decide again."""
    encoding = Encoding.of_range(dtype, *ends)
    restored = (encoding.store(values).astype(float) - encoding.zero) * encoding.scale
    return float(np.abs(restored - values).mean())


def correct_biases(model: schema.ModelT, found: Calibrated, seen: Statistics) -> Calibrated:
    """Rounding the weights shifts each result by the mean of its input."""
    return replace(found, means={key: np.mean(each.means, 0) for key, each in seen.items()})


def even_channels(model: schema.ModelT, found: Calibrated, seen: Statistics) -> Calibrated:
    """Where channels differ widely in size, move that into the weights that read them."""
    ranges, floats = dict(found.ranges), set(found.floats)
    for number, graph in enumerate(model.subgraphs):
        editor = Editor(subgraph := Subgraph(model, graph))
        for op in [
            each for each in graph.operators or () if builtin_code(model, each) in _WEIGHTED
        ]:
            weights, own = editor.constant(op.inputs[1]), seen.get((number, tensor := op.inputs[0]))
            if weights is None or own is None or len(own.low) != weights.shape[-1]:
                continue
            sizes = np.maximum(-own.low, own.high)
            if not 0 < _UNEVEN * np.median(sizes) < sizes.max() < np.inf:
                continue
            factors = np.maximum(sizes / np.median(sizes), 1).clip(max=_MOST_UNEVEN)
            if _scale_source(editor, op, tensor, 1 / factors):
                subgraph.replace_constant(op, 1, weights * factors)
                ranges[number, op.inputs[0]] = (
                    float((own.low / factors).min()),
                    float((own.high / factors).max()),
                )
                floats |= {(number, op.inputs[0])} - {(number, tensor)}
    return replace(found, ranges=ranges, floats=frozenset(floats))


def _scale_source(
    editor: Editor, reader: schema.OperatorT, tensor: int, factors: np.ndarray
) -> bool:
    """In the weights that make the tensor or, for an input, by a product in floats."""
    subgraph = editor.subgraph
    if tensor in subgraph.graph.inputs:
        constant = subgraph.add(schema.TensorT([len(factors)], hasRank=True), "prelite/factors")
        subgraph.write_constant(constant, factors)
        reader.inputs[0] = subgraph.add_like(tensor, "prelite/evened", variable=False)
        product = schema.OperatorT(
            subgraph.opcode(_Op.MUL, 1), [tensor, constant], [reader.inputs[0]]
        )
        subgraph.graph.operators.insert(0, product)
        return True
    writer = subgraph.writer(tensor)
    axis = _WEIGHTED.get(builtin_code(subgraph.model, writer)) if writer else None
    if writer is None or axis is None or subgraph.count_reads(tensor) > 1:
        return False
    parts = [editor.constant(each) for each in writer.inputs[1:3] if each >= 0]
    is_linear = writer.builtinOptions.fusedActivationFunction in _SCALES_THROUGH
    if not is_linear or any(each is None for each in parts):
        return False
    for at, values in enumerate(map(np.asarray, parts), 1):
        shape = [-1 if each == axis or values.ndim == 1 else 1 for each in range(values.ndim)]
        subgraph.replace_constant(writer, at, values * factors.reshape(shape))
    return True


def centre_outputs(model: schema.ModelT, found: Calibrated, seen: Statistics) -> Calibrated:
    """A range has to include 0, so an output's offset is added afterwards, in floats."""
    ranges, floats = dict(found.ranges), set(found.floats)
    for number in sorted({entry.subgraphIndex for entry in model.signatureDefs}):
        editor = Editor(subgraph := Subgraph(model, graph := model.subgraphs[number]))
        for tensor in graph.outputs:
            op, own = subgraph.writer(tensor), seen.get((number, tensor))
            if op is None or own is None or builtin_code(model, op) not in _WEIGHTED:
                continue
            bias, centres = editor.constant([*op.inputs, -1][2]), (own.low + own.high) / 2
            reach = float((own.high - centres).max())
            if bias is None or bias.shape != centres.shape:
                continue
            if op.builtinOptions.fusedActivationFunction or not np.abs(centres).max() > 2 * reach:
                continue
            subgraph.replace_constant(op, 2, bias - centres)
            offset = subgraph.add(schema.TensorT([len(bias)], hasRank=True), "prelite/offsets")
            subgraph.write_constant(offset, centres)
            op.outputs = [subgraph.add_like(tensor, f"output {tensor}", variable=False)]
            total = schema.OperatorT(subgraph.opcode(_Op.ADD, 1), [*op.outputs, offset], [tensor])
            graph.operators.insert(graph.operators.index(op) + 1, total)
            ranges[number, op.outputs[0]] = -_HEADROOM * reach, _HEADROOM * reach
            floats.add((number, tensor))
    return replace(found, ranges=ranges, floats=frozenset(floats))


REMEDIES = {
    "scales moved into weights": even_channels,
    "offsets moved out of outputs": centre_outputs,
    "ranges without outliers": ignore_outliers,
    "corrected biases": correct_biases,
}
