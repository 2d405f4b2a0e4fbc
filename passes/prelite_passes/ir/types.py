"""Element types and the types of values."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from prelite_passes.ir.lazy_numpy import Array, np
from prelite_passes.ir.quantization import Quantization

Shape = tuple[int | None, ...] | None
"""Dimensions, with None for an open one; None as a whole is an unknown rank."""

# Indexed by TensorFlow's DataType numbers.
_NAMES = (
    *("invalid", "float32", "float64", "int32", "uint8", "int16", "int8", "string", "complex64"),
    *("int64", "bool", "qint8", "quint8", "qint32", "bfloat16", "qint16", "quint16", "uint16"),
    *("complex128", "float16", "resource", "variant", "uint32", "uint64", "float8_e5m2"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz", "int4"),
    *("uint4", "int2", "uint2", "float4_e2m1fn"),
)
_NUMERIC = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
_REFERENCE_OFFSET = 100


@dataclass(frozen=True, slots=True)
class DType:
    """An element type, by TensorFlow's number for it."""

    code: int

    @staticmethod
    def named(name: str) -> "DType":
        base = name.removesuffix("_ref")
        return DType(_NAMES.index(base) + (_REFERENCE_OFFSET if base != name else 0))

    @staticmethod
    def of(array: Array) -> "DType":
        return DType.named("string" if array.dtype.kind in "OS" else array.dtype.name)

    @property
    def is_reference(self) -> bool:
        return self.code > _REFERENCE_OFFSET

    @property
    def base(self) -> "DType":
        return DType(self.code - _REFERENCE_OFFSET) if self.is_reference else self

    @property
    def reference(self) -> "DType":
        return DType(self.base.code + _REFERENCE_OFFSET)

    @property
    def is_floating(self) -> bool:
        return "float" in str(self)

    @property
    def is_complex(self) -> bool:
        return str(self).startswith("complex")

    @property
    def is_inexact(self) -> bool:
        return self.is_floating or self.is_complex

    @property
    def is_integer(self) -> bool:
        return str(self).startswith(("int", "uint"))

    @property
    def numpy(self) -> "np.dtype[Any] | None":
        """The equivalent numpy type, or None if numpy lacks one."""
        name = str(self.base)
        if name == "string":
            return np.dtype(object)
        return np.dtype(name) if name in _NUMERIC else None

    @property
    def bits(self) -> int:
        """The width of a number of this type. A Boolean takes a byte."""
        digits = re.search(r"[0-9]+", str(self))
        return int(digits[0]) if digits else 8

    @property
    def unpacked_numpy(self) -> "np.dtype[Any] | None":
        """For an integer type of under 8 bits, the byte type in which an array holds it."""
        return np.dtype(f"{str(self)[:-1]}8") if self.is_integer and self.bits < 8 else None

    def __str__(self) -> str:
        code = self.base.code
        name = _NAMES[code] if 0 <= code < len(_NAMES) else f"dtype{code}"
        return f"{name}_ref" if self.is_reference else name


FLOAT32 = DType.named("float32")
INT32 = DType.named("int32")
INT64 = DType.named("int64")
BOOL = DType.named("bool")
STRING = DType.named("string")
COMPLEX64 = DType.named("complex64")
RESOURCE = DType.named("resource")
VARIANT = DType.named("variant")


@dataclass(frozen=True, slots=True)
class AttrRef:
    """`$T`: stands for an attribute that the function's caller binds."""

    name: str

    def __str__(self) -> str:
        return f"${self.name}"


class Type(NamedTuple):
    """A tensor's type. `dtype` is None where it is unknown, or where this is not a tensor."""

    dtype: DType | AttrRef | None = None
    shape: Shape = None
    spelling: str = ""
    """The text that it was read from, which can say more than the fields above."""
    number_attr: str = ""
    type_list_attr: str = ""
    """If either is set, this argument or result of a function is a list that the caller sizes."""
    is_ref: bool = False
    """Whether this argument or result of a function is passed by reference."""
    quantization: Quantization | None = None
    """The scales of a quantized tensor. `dtype` is then the integer type that it is stored in."""

    def with_shape(self, shape: Shape) -> "Type":
        return self if shape == self.shape else self._replace(shape=shape)

    @property
    def is_list(self) -> bool:
        return bool(self.number_attr or self.type_list_attr)

    def __str__(self) -> str:
        if self.type_list_attr:
            return f"list ${self.type_list_attr}"
        if self.dtype is None:
            return self.spelling or "unknown"
        count = f"${self.number_attr} * " if self.number_attr else ""
        shape = "" if self.shape is None else shape_text(self.shape)
        kind = "ref " if self.is_ref else "quantized " if self.quantization else ""
        return f"{count}{kind}{self.dtype}{shape}"


UNKNOWN = Type()


def shape_text(shape: Shape) -> str:
    if shape is None:
        return "[*]"
    return "[" + ",".join("?" if size is None else str(size) for size in shape) + "]"


def is_static(shape: Shape) -> bool:
    return shape is not None and None not in shape


def shapes_compatible(first: Shape, second: Shape) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second, strict=True)
    )


def refine_shape(shape: Shape, more: Shape) -> Shape:
    """`shape`, with its open dimensions filled in from the compatible `more`."""
    if shape is None or more is None:
        return more if shape is None else shape
    return tuple(b if a is None else a for a, b in zip(shape, more, strict=True))


def types_compatible(first: Type, second: Type) -> bool:
    """Whether a value of one type may be passed where the other is expected."""
    if isinstance(first.dtype, DType) and isinstance(second.dtype, DType):
        return first.dtype.base == second.dtype.base and shapes_compatible(
            first.shape, second.shape
        )
    return True
