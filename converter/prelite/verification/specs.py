"""What each input of a model takes, going by what the graph does with it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from prelite_passes.analysis.flow import Readers
from prelite_passes.analysis.inference import analyze
from prelite_passes.analysis.input_domains import domain_of
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Module, Value
from prelite_passes.pipeline import Context


@dataclass(frozen=True)
class InputSpec:
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    index_limit: int | None = None
    """The values index a table of this many rows."""
    mask_value: float | None = None
    """The value that marks padding."""


def input_specs(module: Module, context: Context) -> dict[str, dict[str, InputSpec]]:
    analysis, readers = analyze(module, context), Readers(module)

    def spec(name: str, value: Value) -> InputSpec:
        dtype = value.type.dtype
        if not isinstance(dtype, DType) or dtype.numpy is None:
            raise PreliteError(f"the input '{name}' is of type {dtype}, which TFLite cannot take")
        domain = domain_of(value, analysis, readers)
        return InputSpec(dtype.numpy, value.type.shape, domain.index_limit, domain.mask_value)

    return {
        name: {key: spec(key, value) for key, value in signature.inputs.items()}
        for name, signature in module.signatures.items()
    }
