"""From bytes to the schema's objects and back, without copying the weights."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array

IDENTIFIER = b"TFL3"
MAX_SIZE = 2**31 - 1
"""A flatbuffer ends here. The weights of a larger file lie behind it, and are found by offset."""

_ALIGNMENT = 16
_DATA_FIELD, _OFFSET_FIELD = 4, 6
"""Where the vtable of a `Buffer` has its fields `data` and `offset`."""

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
    """Every buffer's `data` is a view of `content`, wherever in it the buffer lies."""
    with unpacking(content) as root:
        _check_counts(root, len(content))
        model = schema.ModelT.InitFromObj(root)
        for buffer in model.buffers or ():
            if buffer.offset > 1:  # The schema reserves 0 and 1 for a buffer that lies inside.
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
        for op in (op for graph in model.subgraphs or () for op in graph.operators or ()):
            if (offset := op.largeCustomOptionsOffset) > 1:
                size = op.largeCustomOptionsSize
                op.customOptions = np.frombuffer(content, np.uint8, size, offset)
    return model


def _check_counts(root: Any, size: int) -> None:
    """Tables can be shared, so a small damaged file could list billions of them."""
    left = size // 4 - root.SubgraphsLength() - root.SignatureDefsLength()
    for graph in map(root.Subgraphs, range(root.SubgraphsLength() if left >= 0 else 0)):
        left -= graph.TensorsLength() + graph.OperatorsLength()
    for entry in map(root.SignatureDefs, range(root.SignatureDefsLength() if left >= 0 else 0)):
        left -= entry.InputsLength() + entry.OutputsLength()
    if left < 0:
        raise damaged("it is cut off, or lists more tables than it has room for")


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """Kernels read custom options in place, and the generated code does not align them."""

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
