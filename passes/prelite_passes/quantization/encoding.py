"""Choosing the scales and zero points with which integers stand for real numbers."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from prelite_passes.ir import Array, DType, Quantization, Type, Value

_LEAST_SPAN = 1e-6
_LARGEST_WEIGHT = 127
"""Weights are symmetric, so -128 is not used."""
_LEVELS = 256
_FLOAT_ROUNDING = 8 * float(np.finfo(np.float32).eps)
"""The relative error of a rounded weight into which a few factors have been folded."""
_NEGLIGIBLE = 1e-9
"""A channel counts as dead below this fraction of the largest weight."""


@dataclass(frozen=True)
class Encoding:
    """How an activation is stored: it stands for `scale * (stored - zero_point)`."""

    dtype: str
    scale: float
    zero_point: int = 0

    @classmethod
    def of_range(cls, dtype: str, low: float, high: float) -> Self:
        """Return the encoding that covers this range.

        Zero is always exact, for padding. The 16-bit kernels also need it in the middle.
        """
        low, high = min(low, 0), max(high, 0)
        if dtype == "int16":
            return cls(dtype, float(np.float32(max(-low, high, _LEAST_SPAN) / 32767)))
        scale = float(np.float32(max(high - low, _LEAST_SPAN) / 255))
        return cls(dtype, scale, int(np.iinfo(dtype).min + min(255, round(-low / scale))))

    @classmethod
    def of_value(cls, value: Value) -> Self | None:
        """Return the value's encoding, or None unless it has a single scale and 8 or 16 bits."""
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


BYTES = Encoding("uint8", 1.0)
"""The encoding in which a byte stands for itself."""


def weight_scales(weights: Array, axis: int | None) -> Array:
    """Return a scale for each index of `axis`, or one in all, shaped to broadcast over the weights.

    Weights that training has rounded keep their scales.
    """
    trained = trained_scales(weights, axis)
    return _finest_scales(weights, axis) if trained is None else trained


def _finest_scales(weights: Array, axis: int | None) -> Array:
    others = tuple(each for each in range(weights.ndim) if each != axis)
    largest = np.maximum(weights.max(others, keepdims=True), -weights.min(others, keepdims=True))
    least = _NEGLIGIBLE * largest.max(initial=1e-20)  # Zeros still need a positive scale.
    return np.asarray(np.maximum(largest, least) / _LARGEST_WEIGHT, np.float32)


def trained_scales(weights: Array, axis: int | None) -> Array | None:
    """Return the scales that training gave the weights, in the shape of `weight_scales`.

    The result is None unless each channel holds whole multiples of one step. The steps are read
    from the values, since by now the converter has moved the weights' axes and folded batch
    normalization into them.
    """
    if (step := step_of(weights)) is not None:
        steps = [step]
    elif axis is None:
        return None
    else:
        rows, steps = np.moveaxis(weights, axis, 0), []
        floor = _NEGLIGIBLE * max(weights.max(), -weights.min())
        for row in rows:
            magnitudes = np.abs(row)
            is_trivial = (top := magnitudes.max()) <= floor or np.isin(magnitudes, (0, top)).all()
            if (step := 0.0 if is_trivial else step_of(row)) is None:
                return None
            steps.append(step)
    finest = _finest_scales(weights, axis)
    scales = np.resize(np.array(steps, np.float32), finest.shape)
    # The level -128 is clipped. With a range that is further off centre, the levels cannot stay.
    fits = scales * (_LARGEST_WEIGHT + 1.5) > finest * _LARGEST_WEIGHT
    return np.where(fits, scales, finest) if fits.any() else None


def step_of(values: Array) -> float | None:
    """The largest number of which all values are multiples, if 8 bits can count them.

    It takes two magnitudes other than 0 to tell a step.
    """
    if len(np.unique(np.abs(values.flat[: 4 * _LEVELS]))) > _LEVELS:  # This avoids a long sort.
        return None
    levels = np.setdiff1d(np.abs(values), 0).astype(float)
    if not 1 < len(levels) < _LEVELS or not np.isfinite(levels[-1]):
        return None
    multiples = np.arange(len(levels), _LEVELS)[:, None] * (levels / levels[-1])
    whole = np.rint(multiples)
    fitting = whole[(np.abs(multiples - whole) <= _FLOAT_ROUNDING * whole).all(1)]
    return float(fitting[0] @ levels / (fitting[0] @ fitting[0])) if len(fitting) else None


def stored_weights(weights: Array, scales: Array) -> Array:
    return np.asarray(np.rint(weights / scales).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT), np.int8)
