"""What the reader records for the printer.

Copies of a module share these records, so all but `MlirOrigin` are frozen.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from prelite.formats.mlir.text.dense import Blobs
from prelite.formats.mlir.text.locations import Loc
from prelite_passes.ir import Attributes, Function, Location, Node


@dataclass(eq=False, slots=True)
class MlirOrigin:
    names_as_attributes: bool = False
    """Whether nodes carry their names in a `name` attribute."""
    dialects: dict[str, Location] = field(default_factory=dict)
    """Where an op of each dialect first appears."""
    name: str | None = None
    loc: Loc | None = None
    order: dict[str | Node, int] = field(default_factory=dict)
    """The place of each function, by its name, and of each op beside them."""
    resources: dict[tuple[str, str], Blobs] = field(default_factory=dict)
    """The file's metadata by section and owner, but for the constants' own blobs."""


class Template(NamedTuple):
    """An op in custom syntax: the text around its operands, and the types that the text states."""

    pieces: tuple[str, ...]
    order: tuple[int, ...]
    """Which input follows each piece."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    blobs: Blobs
    is_understood: bool
    """Whether the reader knows the op's syntax. If not, the op has no generic form."""


class OpOrigin(NamedTuple):
    name: str
    op: str
    """The IR's name for the op as it was read.

    The printer tells by it that a pass changed the op.
    """
    loc: Loc | None = None
    successors: list[int] | None = None
    template: Template | None = None
    island: "Marker | None" = None
    """The island around the op, if that was not written with `wraps`."""
    function: Function | None = None
    """For a function in a nested module: all but its blocks, which are the node's region."""


class Marker(NamedTuple):
    """An op that the IR does not show as a node."""

    name: str
    attrs: Attributes | None = None
    loc: Loc | None = None
    location: Location | None = None
    terminator: "Marker | None" = None


class BlockOrigin(NamedTuple):
    terminator: Marker | None = None
    graph: Marker | None = None
    """The `tf_executor.graph` that was the whole of a function's body."""


class FunctionOrigin(NamedTuple):
    visibility: str
    loc: Loc | None
