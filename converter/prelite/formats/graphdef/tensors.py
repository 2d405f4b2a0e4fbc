"""Converting between TensorProto and arrays, and between TensorShapeProto and shapes."""

import math
from typing import Any

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, DType, Shape, Tensor
from prelite_passes.ir.lazy_numpy import np

_MAX_SPELLED_OUT = 1 << 20
"""Up to this many bytes, a repeated NaN is written in full, to keep its bits."""
_VALUE_FIELDS = {
    "float16": "half_val",
    "bfloat16": "half_val",
    "float32": "float_val",
    "float64": "double_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    "object": "string_val",
}


def read_shape(proto: Any) -> Shape:
    if proto.unknown_rank:
        return None
    return tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def write_shape(shape: Shape, proto: Any) -> None:
    proto.Clear()
    proto.SetInParent()
    proto.unknown_rank = shape is None
    for size in shape or ():
        proto.dim.add(size=-1 if size is None else size)


def read_tensor(proto: Any) -> Tensor:
    shape = read_shape(proto.tensor_shape)
    return Tensor(DType(proto.dtype), shape, lambda: _elements(proto), proto)


def element_type(dtype: DType) -> "np.dtype[Any] | None":
    """Return the numpy type as `DType.numpy` does, but for bfloat16 too."""
    if str(dtype) != "bfloat16":
        return dtype.numpy
    import ml_dtypes

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def _elements(proto: Any) -> Array | None:
    if (dtype := element_type(DType(proto.dtype))) is None:
        return None
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    try:
        if content := proto.tensor_content:
            return None if dtype.kind == "O" else np.frombuffer(content, dtype).reshape(shape)
        listed = _listed_elements(proto, dtype)
        if len(listed) <= 1:
            zero = np.array(b"" if dtype.kind == "O" else 0, dtype)
            return np.broadcast_to(listed.reshape(()) if len(listed) else zero, shape)
        # The last element stands for all that are left out.
        return np.pad(listed, (0, math.prod(shape) - len(listed)), "edge").reshape(shape)
    except (ValueError, MemoryError):
        raise PreliteError(f"the elements of a constant do not fit its shape {shape}") from None


def _listed_elements(proto: Any, dtype: "np.dtype[Any]") -> Array:
    field = _VALUE_FIELDS.get(dtype.name, "int_val")
    listed = list(getattr(proto, field))
    if field == "half_val":
        return np.array(listed, np.int32).astype(np.uint16).view(dtype)
    if dtype.kind == "c":
        return np.array(listed, np.finfo(dtype).dtype).view(dtype)
    return (
        np.array(listed, np.int32).astype(dtype) if field == "int_val" else np.array(listed, dtype)
    )


def write_tensor(tensor: Tensor, proto: Any) -> None:
    if isinstance(tensor.origin, type(proto)):
        proto.CopyFrom(tensor.origin)
        return
    if (array := tensor.array) is None:
        raise PreliteError(f"cannot write a constant of type {tensor.dtype} to a GraphDef")
    proto.dtype = tensor.dtype.code
    write_shape(array.shape, proto.tensor_shape)
    is_splat = array.size == 1 or (array.size > 0 and not any(array.strides))
    if array.dtype.kind in "OS":
        proto.string_val.extend(array.flat[:1] if is_splat else array.flat)
    elif is_splat and (_is_plain(array) or array.nbytes > _MAX_SPELLED_OUT):
        element = array.flat[:1]
        if array.dtype.name in ("float16", "bfloat16"):
            element = element.view(np.uint16)
        elif array.dtype.kind == "c":
            element = element.view(element.real.dtype)
        getattr(proto, _VALUE_FIELDS.get(array.dtype.name, "int_val")).extend(element.tolist())
    else:
        proto.tensor_content = array.tobytes()


def _is_plain(array: Array) -> bool:
    """Whether the value survives a trip through a Python number, as a NaN's bits may not."""
    return bool(array.flat[0] == array.flat[0])
