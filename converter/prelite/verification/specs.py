"""This module infers which values each input accepts, from how the graph uses the input."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prelite_passes.analysis.flow import Readers
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.input_domains import Scale, domain_of, scale_of
from prelite_passes.analysis.input_sizes import Extent, extent_of
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Function, Module, Uses, Value
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.pipeline import Context
from prelite_passes.quantization.encoding import Encoding

_DEVIATIONS_IN_A_RANGE = 6
"""A quantized input's range holds three standard deviations on each side of its middle."""


@dataclass(frozen=True)
class InputSpec:
    """The type, the shape and the valid values of one input."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    index_limit: int | None = None
    """If it is set, the values are indices into a table of this many rows."""
    mask_value: float | None = None
    """If it is set, this value marks padding."""
    holds_boxes: bool = False
    scale: Scale = field(default_factory=Scale)
    extent: Extent = field(default_factory=Extent)
    encoding: Encoding | None = None
    """If the source is a TFLite file that quantizes this input, how. Calls still hold floats."""


def input_specs(module: Module, context: Context) -> dict[str, dict[str, InputSpec]]:
    """Return the inputs of each signature of a SavedModel."""
    specs = _Specs(module.graph, analyze(module, context))
    return {
        name: {key: specs.of(key, value) for key, value in signature.inputs.items()}
        for name, signature in module.signatures.items()
    }


def file_input_specs(module: Module, context: Context) -> dict[str, dict[str, InputSpec]]:
    """Return the inputs of each signature of a TFLite file."""
    analysis, found = analyze(module, context), {}
    for name, entry in entry_points(module).items():
        specs = _Specs(entry.function, analysis)
        found[name] = {key: _as_called(specs.of(key, v), v) for key, v in entry.inputs.items()}
    return found


def _as_called(spec: InputSpec, port: Value) -> InputSpec:
    """Old files do not tell a scalar from an unknown rank, and LiteRT takes both for a scalar."""
    spec = replace(spec, shape=spec.shape or ())
    if (encoding := Encoding.of_value(port)) is None:
        return spec
    low, high = encoding.range
    scale = Scale(((low + high) / 2,), ((high - low) / _DEVIATIONS_IN_A_RANGE,))
    return replace(spec, dtype=np.dtype(np.float32), scale=scale, encoding=encoding)


class _Specs:
    def __init__(self, function: Function, analysis: Analysis) -> None:
        self._function = function
        self._analysis = analysis
        self._readers = Readers(analysis.module)
        self._uses = Uses(function)

    def of(self, name: str, value: Value) -> InputSpec:
        dtype, shape, analysis = value.type.dtype, value.type.shape, self._analysis
        if not isinstance(dtype, DType) or dtype.numpy is None:
            raise PreliteError(f"the input '{name}' is of type {dtype}, which TFLite cannot take")
        domain = domain_of(self._function, value, analysis, self._readers)
        scale = scale_of(value, analysis, self._uses)
        is_fixed = shape and None not in shape
        extent = Extent() if is_fixed else extent_of(self._function, value, analysis)
        limit, mask = domain.index_limit, domain.mask_value
        return InputSpec(dtype.numpy, shape, limit, mask, domain.holds_boxes, scale, extent)
