"""This module infers which values each input accepts, from how the graph uses the input."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prelite_passes.analysis.flow import Readers
from prelite_passes.analysis.inference import analyze
from prelite_passes.analysis.input_domains import Scale, domain_of, scale_of
from prelite_passes.analysis.input_sizes import Extent, extent_of
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Module, Uses, Value
from prelite_passes.pipeline import Context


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


def input_specs(module: Module, context: Context) -> dict[str, dict[str, InputSpec]]:
    analysis, readers, uses = analyze(module, context), Readers(module), Uses(module.graph)

    def spec(name: str, value: Value) -> InputSpec:
        dtype, shape = value.type.dtype, value.type.shape
        if not isinstance(dtype, DType) or dtype.numpy is None:
            raise PreliteError(f"the input '{name}' is of type {dtype}, which TFLite cannot take")
        domain, scale = domain_of(value, analysis, readers), scale_of(value, analysis, uses)
        extent = Extent() if shape and None not in shape else extent_of(value, analysis)
        limit, mask = domain.index_limit, domain.mask_value
        return InputSpec(dtype.numpy, shape, limit, mask, domain.holds_boxes, scale, extent)

    return {
        name: {key: spec(key, value) for key, value in signature.inputs.items()}
        for name, signature in module.signatures.items()
    }
