"""Converting between bytes and the schema's objects, without copying the weights."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array

IDENTIFIER = b"TFL3"
MAX_SIZE = 2**31 - 1
"""The largest size of a flatbuffer.

The weights of a larger file follow it, and are found by offset.
"""

_ALIGNMENT = 16
_DATA_FIELD, _OFFSET_FIELD = 4, 6
"""Where the vtable of a `Buffer` has its fields `data` and `offset`."""
_MAX_EXPANSION = 4
"""How many times its size a file may unpack to. This leaves room for shared names and shapes."""
_TABLE_SIZE = 8 * _MAX_EXPANSION
"""What a listed table counts for against that limit.

With its offset, a table that is not shared takes 8 bytes.
"""
_UNIONS = {
    "builtinOptions": schema.BuiltinOptionsCreator,
    "builtinOptions2": schema.BuiltinOptions2Creator,
    "details": schema.QuantizationDetailsCreator,
    "arraySegments": schema.SparseIndexVectorCreator,
    "arrayIndices": schema.SparseIndexVectorCreator,
}

Piece = bytes | memoryview


def damaged(cause: str) -> PreliteError:
    return PreliteError(f"the TFLite file is damaged: {cause}", hint="export or download it again")


@contextmanager
def unpacking(content: bytes) -> Iterator[Any]:
    """Gives the root table. The flatbuffer library checks nothing, so its errors mean damage."""
    if not schema.Model.ModelBufferHasIdentifier(content, 0):
        raise PreliteError("not a TFLite file")
    try:
        yield schema.Model.GetRootAs(content)
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        raise damaged("it is cut off, or an offset in it leads nowhere") from None


def unpack(content: bytes) -> schema.ModelT:
    """Return the file as the schema's objects.

    Every buffer's `data` is a view of `content`, wherever in it the buffer lies.
    """
    with unpacking(content) as root:
        unpacker = _Unpacker(len(content))
        model = unpacker.table(root)
        for buffer in model.buffers or ():
            if buffer.offset > 1:  # The schema reserves 0 and 1 for a buffer that lies inside.
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
        stored = (buffer.data for buffer in model.buffers or () if buffer.data is not None)
        # The writer stores equal contents once, but not contents that only overlap.
        unpacker.count(sum(size for _, size in {(_address(each), len(each)) for each in stored}))
        for op in (op for graph in model.subgraphs or () for op in graph.operators or ()):
            if (offset := op.largeCustomOptionsOffset) > 1:
                unpacker.count(size := op.largeCustomOptionsSize)
                op.customOptions = np.frombuffer(content, np.uint8, size, offset)
    return model


def end_of_buffers(model: schema.ModelT, content: bytes) -> int:
    """Where in `content` the last of the model's buffers ends."""
    start = _address(np.frombuffer(content, np.uint8))
    stored = (buffer.data for buffer in model.buffers or () if buffer.data is not None)
    return max((_address(each) - start + len(each) for each in stored if len(each)), default=0)


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class _Unpacker:
    """Does what the schema's `InitFromObj` does, but stops at a multiple of the file's size.

    Many offsets can lead to one table, vector or string, so a small file could unpack to any size.
    """

    def __init__(self, file_size: int) -> None:
        self._bytes_left = _MAX_EXPANSION * file_size

    def count(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise damaged("it is cut off, or lists more than it has room for")

    def table(self, stored: Any) -> Any:
        table = getattr(schema, f"{type(stored).__name__}T")()
        for field, getter in _getters(table.__class__).items():
            if hasattr(stored, f"{getter}AsNumpy"):
                value = getattr(stored, f"{getter}AsNumpy")()
                value = value if isinstance(value, np.ndarray) else None  # It is 0 if not set.
            elif hasattr(stored, f"{getter}Length"):
                self.count(_TABLE_SIZE * (length := getattr(stored, f"{getter}Length")()))
                value = [self.table(getattr(stored, getter)(at)) for at in range(length)] or None
            elif isinstance(value := getattr(stored, getter)(), flatbuffers.table.Table):
                value = _UNIONS[field](getattr(table, f"{field}Type"), value)
                self._count_fields(value)
            elif hasattr(value, "_tab"):
                value = self.table(value)
            setattr(table, field, value)
        if not isinstance(table, schema.BufferT):
            self._count_fields(table)
        return table

    def _count_fields(self, table: Any) -> None:
        for value in vars(table).values() if table else ():
            if isinstance(value, bytes | np.ndarray):
                self.count(len(value) if isinstance(value, bytes) else value.nbytes)


@cache
def _getters(table: type) -> dict[str, str]:
    return {field: field[0].upper() + field[1:] for field in vars(table())}


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """A builder that aligns vectors.

    Kernels read custom options in place, and the generated code does not align them.
    """

    def CreateNumpyVector(self, values: Array) -> Any:
        if values.dtype == np.uint8 and values.size:
            self.Prep(_ALIGNMENT, values.nbytes)
        return super().CreateNumpyVector(values)


def pack(model: schema.ModelT, contents: list[Array]) -> list[Piece]:
    """The file in pieces. `contents` are the bytes of the buffers after the first, empty one.

    Only the tables go through the flatbuffer builder. The contents follow them as they are, and
    each buffer's table is then pointed at its own.
    """
    placeholder = np.zeros(0, np.uint8)
    model.buffers = [schema.BufferT(), *(schema.BufferT(placeholder) for _ in contents)]
    head = _tables(model)
    is_inside = len(head) + sum(len(each) + _ALIGNMENT + 4 for each in contents) <= MAX_SIZE
    if not is_inside:
        model.buffers[1:] = [schema.BufferT(offset=1, size=len(each)) for each in contents]
        head = _tables(model)
    root, end = schema.Model.GetRootAs(head), len(head)
    pieces: list[Piece] = [memoryview(head)]
    for index, data in enumerate(contents, 1):
        start = end + 4 + -(end + 4) % _ALIGNMENT  # A vector's length stands before its elements.
        table = root.Buffers(index)._tab
        if is_inside:
            field = table.Pos + table.Offset(_DATA_FIELD)
            struct.pack_into("<I", head, field, start - 4 - field)
        else:
            struct.pack_into("<Q", head, table.Pos + table.Offset(_OFFSET_FIELD), start)
        pieces += [struct.pack("<I", len(data)).rjust(start - end, b"\0"), data.data]
        end = start + len(data)
    return pieces


def _tables(model: schema.ModelT) -> bytearray:
    builder = _AligningBuilder()
    try:
        builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    except flatbuffers.builder.BuilderSizeError:
        raise PreliteError("the TFLite file's tables would exceed a flatbuffer's 2 GB") from None
    except (TypeError, AttributeError, struct.error) as error:
        raise PreliteError(f"an attribute does not fit its field in TFLite: {error}") from None
    return bytearray(builder.Output())
