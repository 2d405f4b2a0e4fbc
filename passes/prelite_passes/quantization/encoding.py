"""Choosing the scales and zero points with which integers stand for real numbers."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from prelite_passes.ir import Array, DType, Quantization, Type, Value

_LEAST_SPAN = 1e-6
_LARGEST_WEIGHT = 127
"""Weights are symmetric, so -128 is not used."""


@dataclass(frozen=True)
class Encoding:
    """How an activation is stored: it stands for `scale * (stored - zero_point)`."""

    dtype: str
    scale: float
    zero_point: int = 0

    @classmethod
    def of_range(cls, dtype: str, low: float, high: float) -> Self:
        """Zero is always exact, for padding. The 16-bit kernels also need it in the middle."""
        low, high = min(low, 0), max(high, 0)
        if dtype == "int16":
            return cls(dtype, float(np.float32(max(-low, high, _LEAST_SPAN) / 32767)))
        scale = float(np.float32(max(high - low, _LEAST_SPAN) / 255))
        return cls(dtype, scale, int(np.iinfo(dtype).min + min(255, round(-low / scale))))

    @classmethod
    def of_value(cls, value: Value) -> Self | None:
        """None unless the value is quantized with a single scale, in 8 or 16 bits."""
        found, dtype = value.type.quantization, str(value.type.dtype)
        if not (found and found.is_per_tensor and dtype in ("int8", "uint8", "int16")):
            return None
        return cls(dtype, float(found.scales), int(found.zero_points))

    @property
    def quantization(self) -> Quantization:
        return Quantization.per_tensor(self.scale, self.zero_point)

    @property
    def range(self) -> tuple[float, float]:
        ends = np.iinfo(self.dtype)
        return self.scale * (ends.min - self.zero_point), self.scale * (ends.max - self.zero_point)

    def as_type(self, dtype: str) -> "Encoding":
        """The encoding of the same range in another integer type."""
        old, new = np.iinfo(self.dtype), np.iinfo(dtype)
        if new.bits == old.bits:
            return Encoding(dtype, self.scale, self.zero_point - old.min + new.min)
        return Encoding.of_range(dtype, *self.range)

    def type_for(self, value: Value) -> Type:
        return Type(DType.named(self.dtype), value.type.shape, quantization=self.quantization)

    def store(self, values: Array) -> Array:
        return self.quantization.quantize(values, self.dtype)


def weight_scales(weights: Array, axis: int | None) -> Array:
    """One scale for each index of `axis`, or one in all, shaped to broadcast over the weights."""
    others = tuple(each for each in range(weights.ndim) if each != axis)
    largest = np.maximum(weights.max(others, keepdims=True), -weights.min(others, keepdims=True))
    least = 1e-9 * largest.max(initial=1e-20)  # A channel of zeros still needs a positive scale.
    return np.asarray(np.maximum(largest, least) / _LARGEST_WEIGHT, np.float32)


def stored_weights(weights: Array, scales: Array) -> Array:
    return np.asarray(np.rint(weights / scales).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT), np.int8)
