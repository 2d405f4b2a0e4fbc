"""How the integers of a quantized tensor stand for real numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from prelite_passes.ir.lazy_numpy import Array, np


@dataclass(frozen=True, eq=False)
class Quantization:
    """A stored integer stands for `scale * (stored - zero_point)`.

    The tensor has one scale, one for each index along `axis`, or one for each block. The arrays
    may be views of a file, so they are never written to.
    """

    scales: Array
    """A scalar, a vector with `axis`, or an array of the tensor's rank with `block_shape`."""
    zero_points: Array
    """The zero points, in the shape of `scales`."""
    axis: int | None = None
    block_shape: tuple[int, ...] = ()

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int = 0) -> Self:
        return cls(np.array(scale, np.float32), np.array(zero_point, np.int64))

    @classmethod
    def symmetric(cls, scales: Any, axis: int = 0) -> Self:
        """Use zero points of 0, and one scale in all or one for each index along `axis`."""
        vector = np.ravel(scales).astype(np.float32)
        if len(vector) == 1:
            return cls.per_tensor(vector[0])
        return cls(vector, np.zeros(len(vector), np.int64), axis)

    @property
    def is_per_tensor(self) -> bool:
        return self.axis is None and not self.block_shape

    def fits(self, shape: tuple[int | None, ...] | None) -> bool:
        """Whether a tensor of this shape has as many channels or blocks as there are scales."""
        if self.block_shape:
            counts = zip(self.scales.shape, self.block_shape, strict=True)
            return shape == tuple(count * size for count, size in counts)
        if self.axis is None:
            return True
        return 0 <= self.axis < len(shape or ()) and (shape or ())[self.axis] == len(self.scales)

    def dequantize(self, stored: Array) -> Array:
        scales, zero_points = (
            self._broadcastable(each, stored.ndim) for each in (self.scales, self.zero_points)
        )
        # NumPy 1 would subtract a single zero point in the stored type, where it overflows.
        steps = np.subtract(stored, zero_points, dtype=np.promote_types(stored.dtype, np.int64))
        return np.asarray(steps * scales, np.float32)

    def quantize(self, values: Array, dtype: Any) -> Array:
        """Round to the nearest integer of the numpy type `dtype`, and clip to that type's range."""
        scales, zero_points = (
            self._broadcastable(each, values.ndim) for each in (self.scales, self.zero_points)
        )
        steps = np.round(np.nan_to_num(values).astype(float) / scales) + zero_points
        return np.asarray(steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)

    def _broadcastable(self, parameters: Array, rank: int) -> Array:
        for axis, size in enumerate(self.block_shape):
            parameters = parameters.repeat(size, axis)
        if self.axis is None:
            return parameters
        return parameters.reshape([-1 if axis == self.axis else 1 for axis in range(rank)])

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        scales, zero_points = self.scales.astype(np.float32), self.zero_points.astype(np.int64)
        return self.axis, self.block_shape, scales.shape, scales.tobytes(), zero_points.tobytes()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Quantization) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)
