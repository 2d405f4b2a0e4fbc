"""A tensor's quantization parameters, as part of its type.

Parameters that no type can express, such as a vendor's own, stay in the tensor's field
`quantization` and are written back as they were.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite.formats.tflite import tables
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, DType, Quantization, Tensor, Type

_TENSOR_INDICES = {"scales": "scales", "zero_points": "zeroPoints"}
"""The fields of blockwise parameters that hold the index of another tensor."""

Constant = tuple[str, Tensor]
"""A tensor that holds parameters, with its name."""


def read_quantization(
    parameters: Any, type: Type, constant_at: Callable[[int], Constant | None]
) -> tuple[Quantization | None, dict[str, Any]]:
    """The type's part of the parameters, and the tensor's fields that hold the rest."""
    found, handled, fields = None, [], dict[str, Any]()
    if isinstance(type.dtype, DType) and type.dtype.is_integer:
        found = _uniform(parameters, type)
        handled += ["scale", "zero_point"] * bool(found)
        handled += ["quantized_dimension"] * bool(found and found.axis is not None)
    low, high = parameters.min, parameters.max
    if low is not None and high is not None and len(low) == len(high) == 1:
        fields["range"] = float(low[0]), float(high[0])
        handled += ["min", "max"]
    rest = tables.other_fields(parameters, handled)
    rest = {key: each for key, each in rest.items() if getattr(each, "shape", None) != (0,)}
    if details := rest.get("details"):
        for key, field in _TENSOR_INDICES.items():
            if constant := constant_at(getattr(parameters.details, field, -1)):
                details[key] = {"name": constant[0], "value": constant[1]}
        if not found and (found := _blockwise(details, type)):
            fields["scales_name"] = details["scales"]["name"]
            del rest["details"], rest["details_type"]
    return found, fields | ({"quantization": rest} if rest else {})


def _uniform(parameters: Any, type: Type) -> Quantization | None:
    scales, zero_points = parameters.scale, parameters.zeroPoint
    if scales is None or zero_points is None or len(zero_points) not in (1, len(scales)):
        return None
    if len(scales) == 1:
        return Quantization(scales.reshape(()), zero_points.reshape(()))
    spread = np.broadcast_to(zero_points, scales.shape)
    found = Quantization(scales, spread, parameters.quantizedDimension)
    return found if len(scales) and found.fits(type.shape) else None


def _blockwise(details: Mapping[str, Any], type: Type) -> Quantization | None:
    """Return blockwise parameters as a `Quantization`, or None unless LiteRT's kernels take them.

    Those take float16 scales, for blocks along the last axis.
    """
    is_plain = details.keys() == {tables.TABLE, "scales", "zero_points", "block_size"}
    if not is_plain or details[tables.TABLE] != "BlockwiseQuantization" or not type.shape:
        return None
    scales = details["scales"]["value"].array if isinstance(details["scales"], dict) else None
    if scales is None or scales.dtype != np.float16 or details["zero_points"] != -1:
        return None
    if scales.ndim != len(type.shape) or not scales.size or not str(type.dtype).startswith("int"):
        return None
    block_shape = (*[1] * (scales.ndim - 1), details["block_size"])
    found = Quantization(scales, np.broadcast_to(np.int64(0), scales.shape), None, block_shape)
    return found if found.fits(type.shape) else None


def write_quantization(
    type: Type, fields: Mapping[str, Any], add_constant: Callable[[Constant], int]
) -> Any:
    """Return the tensor's quantization parameters for the file, or None if it has none.

    `add_constant` adds a tensor to the subgraph, and gives its index.
    """
    found, rest = type.quantization, fields.get("quantization", {})
    if not (found or rest or "range" in fields):
        return None
    if found and found.block_shape:
        details = _blockwise_details(found, fields.get("scales_name", ""))
        kind = schema.QuantizationDetails.BlockwiseQuantization
        found, rest = None, {**rest, "details": details, "details_type": kind}
    if details := rest.get("details"):
        indices = {
            key: add_constant((details[key]["name"], details[key]["value"]))
            for key in _TENSOR_INDICES
            if isinstance(details.get(key), Mapping)
        }
        rest = {**rest, "details": details | indices}
    parameters = tables.set_other_fields(schema.QuantizationParametersT(), rest)
    if "range" in fields:
        parameters.min, parameters.max = ([end] for end in fields["range"])
    if found:
        parameters.scale = _vector(found.scales, np.float32)
        parameters.zeroPoint = _vector(found.zero_points, np.int64)
        if found.axis is not None:
            parameters.quantizedDimension = found.axis
    return parameters


def _vector(values: Array, dtype: Any) -> Array:
    return np.ascontiguousarray(values, dtype).reshape(-1)


def _blockwise_details(found: Quantization, name: str) -> dict[str, Any]:
    *outer, size = found.block_shape
    with np.errstate(over="ignore"):
        scales = found.scales.astype(np.float16, copy=False)
    if any(each != 1 for each in outer) or found.zero_points.any():
        raise PreliteError("TFLite takes blocks only along the last axis, with zero points of 0")
    if not np.array_equal(scales, found.scales, equal_nan=True):
        raise PreliteError("TFLite stores the scales of blocks as float16, and these do not fit it")
    return {
        tables.TABLE: "BlockwiseQuantization",
        "scales": {"name": name, "value": Tensor.of(scales)},
        "zero_points": -1,
        "block_size": size,
    }
