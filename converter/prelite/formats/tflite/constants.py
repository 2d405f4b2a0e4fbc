"""The elements of constants, as a buffer stores them. A plain array is a view of the file."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from prelite.formats.tflite.tables import flattened
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, DType, Tensor
from prelite_passes.ir.types import STRING


class _Stored(NamedTuple):
    """The bytes that a tensor was read from, which are written back as they are."""

    data: Array


def read_constant(data: Array, dtype: DType, shape: tuple[int, ...]) -> Tensor | None:
    """Return a buffer's contents as a tensor, or None for an element type that numpy lacks."""
    count, element = math.prod(shape), dtype.numpy or dtype.unpacked_numpy
    if element is None:
        return None
    if dtype == STRING:
        offsets = _string_offsets(data, count)
        return Tensor(
            dtype, shape, lambda: _read_strings(data, offsets).reshape(shape), _Stored(data)
        )
    bits = dtype.bits
    if len(data) != (needed := -(-count * bits // 8)):
        raise PreliteError(f"it has {len(data):,} bytes, and its shape needs {needed:,}")

    def load() -> Array:
        flat = _unpacked(data, bits, element)[:count] if bits < 8 else data.view(element)
        return flat.reshape(shape)

    return Tensor(dtype, shape, load, _Stored(data))


def write_constant(tensor: Tensor) -> Array:
    if isinstance(tensor.origin, _Stored):
        return tensor.origin.data
    if (array := tensor.array) is None:
        raise PreliteError("this constant's elements are missing")
    flat = flattened(array)
    if tensor.dtype == STRING:
        return _write_strings(list(flat))
    data = flat.view(np.uint8)
    return _packed(data, tensor.dtype.bits) if tensor.dtype.unpacked_numpy else data


def _unpacked(data: Array, bits: int, element: np.dtype[Any]) -> Array:
    """Unpack elements of fewer than 8 bits. The first lies in a byte's lowest bits."""
    at_the_top = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return np.asarray(at_the_top.view(element).ravel() >> (8 - bits))


def _packed(data: Array, bits: int) -> Array:
    rows = np.pad(data, (0, -len(data) % (8 // bits))).reshape(-1, 8 // bits) & (2**bits - 1)
    return np.asarray(np.bitwise_or.reduce(rows << np.arange(0, 8, bits, dtype=np.uint8), axis=1))


def _string_offsets(data: Array, count: int) -> Array:
    """Return the checked offsets of the strings in a buffer.

    The buffer holds the count, then where each string starts and where the last one ends.
    """
    if not count:
        return np.zeros(1, np.int32)
    if len(data) >= 4 * (count + 2):
        numbers = data[: 4 * (count + 2)].view("<i4")
        offsets = numbers[1:]
        is_inside = offsets[0] >= 0 and offsets[-1] <= len(data)
        if numbers[0] == count and is_inside and (offsets[:-1] <= offsets[1:]).all():
            return offsets
    raise PreliteError("its strings do not fit its shape or its buffer")


def _read_strings(data: Array, offsets: Array) -> Array:
    return np.array([data[start:end].tobytes() for start, end in pairwise(offsets)], object)


def _write_strings(strings: list[bytes]) -> Array:
    offsets = 4 * (len(strings) + 2) + np.cumsum([0, *map(len, strings)])
    header = np.array([len(strings), *offsets], "<i4").tobytes()
    return np.frombuffer(header + b"".join(strings), np.uint8)
