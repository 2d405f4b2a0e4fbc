"""This module infers which values each input accepts, from how the graph uses the input."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prelite_passes.analysis.flow import Readers
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.input_domains import (
    Scale,
    holds_boxes,
    scale_of,
    small_magnitudes,
    value_of_a_zoom,
    value_without_dropout,
)
from prelite_passes.analysis.input_indices import Bound, indexing_of
from prelite_passes.analysis.input_sizes import Extent, broadcast_axes, extent_of, shape_needed
from prelite_passes.analysis.input_words import Vocabularies, Vocabulary
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Function, Module, Uses, Value
from prelite_passes.ir.tfl.opcodes import QUANTIZE
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.pipeline import Context
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.quantization.pixels import Normalization

_DEVIATIONS_IN_A_RANGE = 6
"""A quantized input's range holds three standard deviations on each side of its middle."""


@dataclass(frozen=True)
class InputSpec:
    """The type, the shape and the valid values of one input."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    trims: tuple[tuple[slice, ...], ...] = field(default=(), kw_only=True)
    """Successive calls keep only these parts of the input, in turn. A stream's lengths vary so."""
    index_limit: int | None = None
    """If it is set, the values are indices into a table of this many rows."""
    mask_value: float | None = None
    """If it is set, this value marks padding."""
    holds_boxes: bool = False
    scale: Scale = field(default_factory=Scale)
    extent: Extent = field(default_factory=Extent)
    encoding: Encoding | None = None
    """If the source is a TFLite file that quantizes this input, how. Calls still hold floats."""
    bounds: tuple[Bound, ...] = ()
    """The ranges in which the graph uses the values as indices, positions or lengths."""
    sentinels: tuple[float, ...] = ()
    """Values that the graph tests for, and that padding with `mask_value` does not cover."""
    vocabulary: Vocabulary | None = None
    fixed_value: float | None = None
    """If it is set, the input always has this value, such as one that turns dropout off."""
    may_be_large: bool = field(default=True, kw_only=True)
    """Whether the file has to follow the source on values far above their usual size."""
    small_magnitudes: tuple[float, ...] = ()
    """With values of these magnitudes, an epsilon of the graph matters."""
    needed_shape: tuple[int | None, ...] | None = None
    """What the input's readers require of the rank or the sizes that `shape` leaves open."""
    broadcast_axes: tuple[int, ...] = ()
    """The open axes that may have size 1 while those of another input are longer."""
    pixels: Normalization | None = None
    """If it is set, the file takes bytes here, and calls hold only the values that those give."""

    @property
    def known_shape(self) -> tuple[int | None, ...] | None:
        """`shape`, with what the input's readers require filled in."""
        if self.shape is None:
            return self.needed_shape if self.fixed_value is None else ()
        if self.needed_shape is None or len(self.needed_shape) != len(self.shape):
            return self.shape
        pairs = zip(self.shape, self.needed_shape, strict=True)
        return tuple(own or needed for own, needed in pairs)


def input_specs(module: Module, context: Context) -> dict[str, dict[str, InputSpec]]:
    """Return the inputs of each signature of a SavedModel."""
    specs = _Specs(analyze(module, context))
    return {name: specs.of(module.graph, each.inputs) for name, each in module.signatures.items()}


def file_input_specs(module: Module, context: Context) -> dict[str, dict[str, InputSpec]]:
    """Return the inputs of each signature of a TFLite file."""
    specs, found = _Specs(analyze(module, context)), {}
    for name, entry in entry_points(module).items():
        own = specs.of(entry.function, entry.inputs)
        uses = Uses(entry.function)
        found[name] = {key: _as_called(own[key], port, uses) for key, port in entry.inputs.items()}
    return found


def _as_called(spec: InputSpec, port: Value, uses: Uses) -> InputSpec:
    """Old files do not tell a scalar from an unknown rank, so only a reader's needs can."""
    spec = replace(spec, shape=spec.shape or (None if spec.needed_shape else ()))
    if encoding := Encoding.of_value(port):
        spec = replace(spec, dtype=np.dtype(np.float32), encoding=encoding)
    readers = list(uses.readers(port))
    if [node.op for node in readers] == [QUANTIZE]:  # It clips to the range that matters.
        encoding = Encoding.of_value(readers[0].output) or encoding
    if encoding is None:
        return spec
    low, high = encoding.range
    scale = Scale(((low + high) / 2,), ((high - low) / _DEVIATIONS_IN_A_RANGE,))
    return replace(spec, scale=scale)


class _Specs:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._readers = Readers(analysis.module)
        self._vocabularies = Vocabularies(analysis, self._readers)

    def of(self, function: Function, inputs: Mapping[str, Value]) -> dict[str, InputSpec]:
        uses, axes = Uses(function), broadcast_axes(function, inputs, self._analysis)
        return {
            name: replace(self._one(function, inputs, name, uses), broadcast_axes=axes[name])
            for name in inputs
        }

    def _one(
        self, function: Function, inputs: Mapping[str, Value], name: str, uses: Uses
    ) -> InputSpec:
        value, analysis = inputs[name], self._analysis
        dtype, shape = value.type.dtype, value.type.shape
        if not isinstance(dtype, DType) or dtype.numpy is None:
            raise PreliteError(f"the input '{name}' is of type {dtype}, which TFLite cannot take")
        query = function, value, analysis, self._readers
        indexing = indexing_of(function, value, inputs, analysis, self._readers)
        is_fixed, is_float = shape and None not in shape, dtype.numpy.kind == "f"
        vocabulary = self._vocabularies.of(function, value)
        return InputSpec(
            dtype.numpy,
            shape,
            indexing.limit,
            indexing.mask_value,
            holds_boxes(*query),
            scale_of(value, analysis, uses),
            Extent() if is_fixed else extent_of(function, value, analysis),
            bounds=indexing.bounds,
            sentinels=indexing.sentinels,
            vocabulary=vocabulary or (Vocabulary(indexing.keys) if indexing.keys else None),
            fixed_value=(value_of_a_zoom(*query) or value_without_dropout(*query))
            if is_float
            else None,
            small_magnitudes=small_magnitudes(*query) if is_float else (),
            needed_shape=None if is_fixed else shape_needed(*query),
        )
