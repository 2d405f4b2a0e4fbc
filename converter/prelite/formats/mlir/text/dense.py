"""The elements of constants: `dense<...>` and `dense_resource<...>`."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from prelite.formats.graphdef.tensors import element_type
from prelite.formats.mlir.text.numbers import NUMBER, float_text, read_float, read_integer
from prelite.formats.mlir.text.strings import STRING, name_of, quote, unquote_bytes
from prelite.formats.mlir.text.types import dtype_text, tensor_text
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, DType, Tensor

Blobs = dict[str, str]
"""A file's resources by name, each as its string literal."""

ELIDED = "__elided__"

_MAX_LISTED = 100  # MLIR prints a constant with more elements in hexadecimal.
_HEX_STEP = 1 << 22
_ELEMENT = re.compile(rf"{STRING}|{NUMBER}|true|false|//[^\r\n]*|[^\s\[\](),]")
_HEX = re.compile(r'\s*"0x([0-9a-fA-F]*+)"\s*')
_LISTED = re.compile(r"\s*\[")
_ALIGNMENT_BYTES = 4  # A blob starts with its alignment.


class Literal(NamedTuple):
    """A constant's whole text, and the part of it between the angle brackets."""

    text: str
    start: int
    end: int
    blobs: Blobs
    where: str

    @property
    def resource(self) -> str | None:
        if not self.text.startswith("dense_resource"):
            return None
        return name_of(self.text[self.start : self.end].strip())

    @property
    def is_splat(self) -> bool:
        if self.resource is not None or _LISTED.match(self.text, self.start):
            return False
        return not _HEX.fullmatch(self.text, self.start, self.end)


def is_elided(tensor: Tensor) -> bool:
    """Whether the file names this constant's elements but does not hold them."""
    if not isinstance(literal := tensor.origin, Literal):
        return False
    return literal.resource is not None and literal.resource not in literal.blobs


def lazy_tensor(literal: Literal, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    def load() -> Array | None:
        element = dtype.unpacked_numpy or element_type(dtype)
        if element is None or is_elided(tensor):
            return None
        try:
            return _elements(literal, element, shape)
        except (ValueError, OverflowError) as error:
            type = tensor_text(shape, dtype_text(dtype))
            raise PreliteError(f"this constant is not a {type}: {error}", literal.where) from None

    tensor = Tensor(dtype, shape, load, literal)
    return tensor


def _elements(literal: Literal, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    count = math.prod(shape)
    if literal.resource is not None:
        if not (digits := _HEX.fullmatch(literal.blobs[literal.resource])) or dtype.kind == "O":
            raise ValueError("its resource holds no such data")
        flat = _from_bytes(_unhex(digits)[_ALIGNMENT_BYTES:], dtype, count)
    elif dtype.kind != "O" and (digits := _HEX.fullmatch(literal.text, literal.start, literal.end)):
        flat = _from_bytes(_unhex(digits), dtype, count)
    else:
        tokens = _ELEMENT.findall(literal.text, literal.start, literal.end)
        flat = _from_tokens([token for token in tokens if not token.startswith("//")], dtype)
    if flat.size == count:
        return flat.reshape(shape)
    if flat.size == 1 and not _LISTED.match(literal.text, literal.start):
        return np.broadcast_to(flat.reshape(()), shape)
    raise ValueError(f"it has {flat.size} elements")


def _unhex(digits: re.Match[str]) -> Array:
    """Decode hexadecimal digits to bytes, in steps, so that they are never copied whole."""
    start, end = digits.span(1)
    raw = np.empty((end - start) // 2, np.uint8)
    for offset in range(start, end, _HEX_STEP):
        part = bytes.fromhex(digits.string[offset : min(offset + _HEX_STEP, end)])
        raw[(offset - start) // 2 :][: len(part)] = np.frombuffer(part, np.uint8)
    return raw


def _from_bytes(raw: Array, dtype: np.dtype[Any], count: int) -> Array:
    if dtype.kind != "b":
        return raw.view(dtype if dtype.kind == "V" else dtype.newbyteorder("<"))
    if raw.size != count and raw.size == (count + 7) // 8:  # Older versions packed the bits.
        raw = np.unpackbits(raw, count=count, bitorder="little")
    return raw.astype(bool)


def _from_tokens(tokens: list[str], dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "O":
        if not all(len(token) > 1 and token[0] == '"' for token in tokens):
            raise ValueError("its elements are not strings")
        return np.array([unquote_bytes(token) for token in tokens], object)
    if dtype.kind in "fcV":  # bfloat16 is of kind V.
        part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
        return np.array([read_float(token, part) for token in tokens], part).view(dtype)
    numbers = [read_integer(token) for token in tokens]
    if dtype.kind == "i":  # MLIR's integers have no sign: 255 is an i8.
        half = 1 << (8 * dtype.itemsize - 1)
        numbers = [n - 2 * half if half <= n < 2 * half else n for n in numbers]
    return np.array(numbers, dtype)


def tensor_literal(tensor: Tensor, elide_larger: int | None = None) -> str:
    type = tensor_text(tensor.shape, dtype_text(tensor.dtype))
    count = math.prod(size or 0 for size in tensor.shape or ())
    too_large = elide_larger is not None and count > elide_larger
    elided = f"dense_resource<{ELIDED}> : {type}"
    if isinstance(literal := tensor.origin, Literal):
        return elided if too_large and not literal.is_splat else literal.text
    if (array := tensor.array) is None:
        raise PreliteError(f"cannot write the elements of a {type} as MLIR")
    if array.size == 0:
        return f"dense<> : {type}"
    if _all_equal(array):
        return f"dense<{_element_text(array.flat[0])}> : {type}"
    if too_large:
        return elided
    # Booleans are listed because versions of MLIR disagree on their bytes.
    if array.size > _MAX_LISTED and array.dtype.kind not in "OSb":
        raw = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        return f'dense<"0x{raw.data.hex().upper()}"> : {type}'
    return f"dense<{_listed(array)}> : {type}"


def _all_equal(array: Array) -> bool:
    if not any(array.strides):
        return True
    if array.dtype.kind in "OS":
        return all(element == array.flat[0] for element in array.flat)
    # Comparing bytes tells -0.0 from 0.0.
    rows = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)
    return bool((rows[-1] == rows[0]).all() and (rows == rows[0]).all())


def _listed(array: Array) -> str:
    return f"[{', '.join(map(_listed if array.ndim > 1 else _element_text, array))}]"


def _element_text(element: Any) -> str:
    if isinstance(element, bytes | str):
        return quote(element)
    if isinstance(element, np.bool_):
        return "true" if element else "false"
    if isinstance(element, np.complexfloating):
        return f"({float_text(element.real)},{float_text(element.imag)})"
    return float_text(element) if isinstance(element, np.floating) else str(element)
