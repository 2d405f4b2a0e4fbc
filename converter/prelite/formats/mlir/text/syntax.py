"""The pieces that every op's syntax is made of, and the record that they fill in."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prelite.formats.mlir.text.attribute_parser import Entries, Entry, read_entries
from prelite.formats.mlir.text.dense import Blobs
from prelite.formats.mlir.text.locations import Loc, Locations
from prelite.formats.mlir.text.origins import OpOrigin, Template
from prelite.formats.mlir.text.scanner import Scanner
from prelite.formats.mlir.text.scope import Scope, Use
from prelite.formats.mlir.text.strings import SUFFIX
from prelite_passes.ir import Block, Function, Location, Node, Type, Value
from prelite_passes.ir.graph import argument

VALUE_NAME = re.compile(f"%{SUFFIX}")
LABEL = re.compile(rf"\^{SUFFIX}")


@dataclass(slots=True)
class Op:
    """An op as its generic form would state it."""

    name: str
    start: int
    location: Location
    result_count: int
    """How many results the text gave names to."""
    uses: list[Use] = field(default_factory=list)
    operands: list[Value] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    entries: Entries = field(default_factory=dict)
    regions: list[list[Block]] = field(default_factory=list)
    successors: list[int] | None = None
    loc: Loc | None = None
    template: Template | None = None
    function: Function | None = None

    @property
    def has_one_plain_block(self) -> bool:
        return [len(region) for region in self.regions] == [1] and not self.regions[0][0].arguments

    def set(self, key: str, text: str) -> None:
        """Record an attribute that custom syntax spells in its own way."""
        self.entries[key] = Entry(key, text, is_property=True)


class Parameter(NamedTuple):
    """A block's argument that is declared ahead of the region."""

    name: str
    value: Value
    start: int


class Syntax(ABC):
    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.scope = Scope(scanner)
        self.locations = Locations()
        self.blobs: Blobs = {}
        self.awaited_aliases: dict[str, int] = {}

    @abstractmethod
    def region(self, op: Op, parameters: Sequence[Parameter] = ()) -> list[Block]: ...

    @abstractmethod
    def wrapped(self) -> Node:
        """Parse an op in generic form, whose results have no names."""

    def operands(self, op: Op, uses: list[Use], types: Sequence[Type]) -> None:
        if len(uses) != len(types):
            message = f"'{op.name}' has {len(uses)} operands but {len(types)} operand types"
            raise self.scanner.error(message, op.start)
        op.uses += uses
        op.operands += map(self.scope.resolve, uses, types)

    def attributes(self, op: Op) -> None:
        if self.scanner.sees("{"):
            read_entries(self.scanner, op.entries)

    def successor(self, op: Op) -> None:
        label = self.scanner.take(LABEL, "a block such as ^bb1")
        if op.successors is None:
            op.successors = []
        self.scope.regions[-1].jumps.append((op.successors, label[0], label.start()))

    def loc(self) -> Loc | None:
        start = self.scanner.position
        if not self.scanner.accept_word("loc"):
            return None
        loc = self.locations.read(self.scanner)
        if loc.text[0] == "#":
            self.awaited_aliases.setdefault(loc.text, start)
        return loc

    def argument(self, type: Type) -> Value:
        """A block's argument, with the location that may follow its type."""
        value = argument("", type)
        value.node.location = self.scanner.location(self.scanner.end)
        value.node.origin = OpOrigin("", value.node.op, self.loc())
        return value

    def keep_text(self, op: Op, start: int, is_understood: bool = True) -> None:
        """Record the text since `start`, so that the op prints as it was written."""
        scanner = self.scanner
        order = sorted(range(len(op.uses)), key=lambda index: op.uses[index].start)
        starts = [start, *(op.uses[index].end for index in order)]
        ends = [*(op.uses[index].start for index in order), scanner.end]
        op.template = Template(
            tuple(scanner.expand(scanner.text[a:b], a) for a, b in zip(starts, ends, strict=True)),
            tuple(order),
            tuple(value.type.spelling for value in op.operands),
            tuple(type.spelling for type in op.types),
            self.blobs,
            is_understood,
        )
