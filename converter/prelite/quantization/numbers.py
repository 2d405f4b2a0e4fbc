"""Real numbers as integers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

_LEAST_SPAN = 1e-6


@dataclass(frozen=True)
class Encoding:
    """value = scale * (stored - zero)"""

    dtype: str
    scale: float
    zero: int = 0

    @classmethod
    def of_range(cls, dtype: str, low: float, high: float) -> Self:
        """Zero is always exact, for padding. The 16-bit kernels also want it in the middle."""
        low, high = min(low, 0), max(high, 0)
        if dtype == "int16":
            return cls(dtype, float(np.float32(max(-low, high, _LEAST_SPAN) / 32767)))
        scale = float(np.float32(max(high - low, _LEAST_SPAN) / 255))
        return cls(dtype, scale, int(np.iinfo(dtype).min + min(255, round(-low / scale))))

    @classmethod
    def of_tensor(cls, tensor: schema.TensorT) -> Self:
        dtype = next(
            name for name in ("int8", "uint8", "int16") if tensor_type(name) == tensor.type
        )
        return cls(
            dtype, float(tensor.quantization.scale[0]), int(tensor.quantization.zeroPoint[0])
        )

    def as_type(self, dtype: str) -> "Encoding":
        """For the same range."""
        ends = np.iinfo(self.dtype)
        if np.iinfo(dtype).bits == ends.bits:
            return Encoding(dtype, self.scale, self.zero - ends.min + np.iinfo(dtype).min)
        return Encoding.of_range(
            dtype, *(self.scale * (end - self.zero) for end in (ends.min, ends.max))
        )

    def store(self, values: NDArray[Any]) -> NDArray[Any]:
        ends = np.iinfo(self.dtype)
        steps = np.round(np.nan_to_num(values).astype(float) / self.scale) + self.zero
        return np.asarray(steps.clip(ends.min, ends.max), self.dtype)

    def mark(self, tensor: schema.TensorT) -> None:
        tensor.type = tensor_type(self.dtype)
        tensor.quantization = schema.QuantizationParametersT(
            scale=[self.scale], zeroPoint=[self.zero]
        )


def tensor_type(dtype: str) -> int:
    return int(getattr(schema.TensorType, dtype.upper()))


def weight_scales(weights: NDArray[Any], axis: int | None) -> NDArray[np.float32]:
    """One for each index of `axis`, or one in all, shaped to broadcast."""
    others = tuple(each for each in range(weights.ndim) if each != axis)
    largest = np.maximum(weights.max(others, keepdims=True), -weights.min(others, keepdims=True))
    return np.asarray(np.maximum(largest, 1e-9 * largest.max(initial=1e-20)) / 127, np.float32)


def stored_weights(weights: NDArray[Any], scales: NDArray[Any]) -> NDArray[np.int8]:
    return np.asarray(np.rint(weights / scales).clip(-127, 127), np.int8)
