"""The names of values and blocks while a file is read."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from prelite.formats.mlir.text.scanner import Scanner
from prelite.formats.mlir.text.strings import SUFFIX
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Block, Node, Type, Value
from prelite_passes.ir.types import UNKNOWN

_USE = re.compile(rf"(%{SUFFIX})(?:\s*#([0-9]{{1,9}}))?")


class Use(NamedTuple):
    name: str
    number: int
    start: int
    end: int


def read_use(scanner: Scanner) -> Use:
    match = scanner.take(_USE, "a value such as %0")
    return Use(match[1], int(match[2] or 0), *match.span())


def read_uses(scanner: Scanner) -> list[Use]:
    return scanner.separated(lambda: read_use(scanner)) if scanner.sees("%") else []


@dataclass(eq=False, slots=True)
class Region:
    owner: str
    blocks: list[Block] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    jumps: list[tuple[list[int], str, int]] = field(default_factory=list)
    """Each label that a branch names: the list that awaits its block's index, and its offset."""


class _Early(NamedTuple):
    """A use ahead of its definition, which is legal if that lies in another block."""

    use: Use
    value: Value
    blocks: dict[Region, Block]


class Scope:
    """The values of one function or module."""

    def __init__(self, scanner: Scanner) -> None:
        self.values: dict[str, list[Value]] = {}
        self.regions: list[Region] = []
        self.early: dict[str, dict[int, _Early]] = {}
        self._scanner = scanner

    def resolve(self, use: Use, type: Type) -> Value:
        if (values := self.values.get(use.name)) is None:
            blocks = {region: region.blocks[-1] for region in self.regions}
            early = _Early(use, Node("", types=[type]).output, blocks)
            value = self.early.setdefault(use.name, {}).setdefault(use.number, early).value
        elif use.number < len(values):
            value = values[use.number]
        else:
            raise self._no_such_result(use, len(values))
        self._agree(use, value, type)
        return value

    def define(self, name: str, values: list[Value], offset: int) -> None:
        if name in self.values:
            raise self._scanner.error(f"redefinition of '{name}'", offset)
        region = self.regions[-1]
        for use, stand_in, blocks in self.early.pop(name, {}).values():
            if region not in blocks:
                raise self._undefined(use)
            if blocks[region] is region.blocks[-1]:
                raise self._scanner.error(f"'{name}' is used before its definition", use.start)
            if use.number >= len(values):
                raise self._no_such_result(use, len(values))
            value = values[use.number]
            if value.index >= len(value.node.outputs):
                raise self._undefined(use)
            self._agree(use, value, stand_in.type)
            # Readers already hold the stand-in, so it becomes the value.
            stand_in.node, stand_in.index = value.node, value.index
            values[use.number] = value.node.outputs[value.index] = stand_in
        self.values[name] = values
        region.names.append(name)

    def close_region(self) -> None:
        region = self.regions.pop()
        for name in region.names:
            del self.values[name]
        for successors, label, offset in region.jumps:
            if label not in region.labels:
                raise self._scanner.error(f"undefined block '{label}'", offset)
            if not region.labels[label]:
                raise self._scanner.error("no branch may lead to the first block", offset)
            successors.append(region.labels[label])
        if self.early and not self.regions:
            uses = [early.use for group in self.early.values() for early in group.values()]
            raise self._undefined(min(uses, key=lambda use: use.start))

    def _agree(self, use: Use, value: Value, type: Type) -> None:
        if value.type is UNKNOWN:  # The op's syntax is unknown, so only a use tells the type.
            value.type = type
        elif value.type.spelling != type.spelling:
            raise self._scanner.error(
                f"'{self._scanner.text[use.start : use.end]}' is used as {type.spelling}, "
                f"but its type is {value.type.spelling}",
                use.start,
            )

    def _undefined(self, use: Use) -> PreliteError:
        return self._scanner.error(f"undefined value '{use.name}'", use.start)

    def _no_such_result(self, use: Use, count: int) -> PreliteError:
        message = f"undefined value '{use.name}#{use.number}': '{use.name}' has {count} in all"
        return self._scanner.error(message, use.start)
