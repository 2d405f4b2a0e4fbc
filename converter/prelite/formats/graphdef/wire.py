"""A large GraphDef's bytes, so that its constants are written from where they were read.

Copying a node and serializing it would hold it in memory three more times.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

LARGE_FILE = 1 << 24
LARGE_NODE = 1 << 12

GRAPH_NODE, GRAPH_LIBRARY, LIBRARY_FUNCTION, FUNCTION_NODE = 1, 2, 1, 3
"""The numbers of the protobuf fields that hold nodes and functions."""

Piece = bytes | memoryview

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


@dataclass(frozen=True)
class Encoded:
    graph: Any
    content: bytes
    """What `graph` was parsed from."""

    def large_nodes(self) -> dict[int, tuple[Any, memoryview]]:
        """Map the `id` of each large NodeDef to it and its bytes, since a message has no hash."""
        whole = memoryview(self.content)
        try:
            bodies = [(self.graph.node, _fields(whole, GRAPH_NODE))]
            libraries = _fields(whole, GRAPH_LIBRARY)
            functions = (f for library in libraries for f in _fields(library, LIBRARY_FUNCTION))
            for proto, function in zip(self.graph.library.function, functions, strict=True):
                bodies.append((proto.node_def, _fields(function, FUNCTION_NODE)))
            return {
                id(node): (node, piece)
                for nodes, pieces in bodies
                for node, piece in zip(nodes, pieces, strict=True)
                if len(piece) >= LARGE_NODE
            }
        except ValueError:  # Only a full serialization carries an unknown group over.
            return {}


def field(number: int, pieces: Iterable[Piece]) -> list[Piece]:
    """The field of that number whose content is `pieces`."""
    pieces = list(pieces)
    head, size = bytearray([number << 3 | _DELIMITED]), sum(map(len, pieces))
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return [bytes(head), *pieces]


def _fields(message: memoryview, number: int) -> Iterator[memoryview]:
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        if (kind := tag & 7) == _DELIMITED:
            size, position = _varint(message, position)
            if tag >> 3 == number:
                yield message[position : position + size]
            position += size
        elif kind == _VARINT:
            _, position = _varint(message, position)
        elif kind in _FIXED_SIZES:
            position += _FIXED_SIZES[kind]
        else:
            raise ValueError(f"wire type {kind}")


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := message[position]) > 0x7F:
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
    return value | byte << shift, position + 1
