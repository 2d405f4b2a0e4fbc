"""A fast path for the bulk of a file: generic ops that MLIR printed on one line each.

Their attributes and types repeat, so each distinct text is parsed once. A line that is unusual or
wrong in any way is left to the parser.
"""

import re
from collections.abc import Callable
from typing import TypeVar

from prelite.formats.mlir.text.attribute_parser import Entries, read_entries
from prelite.formats.mlir.text.locations import Loc
from prelite.formats.mlir.text.nodes import Description, describe
from prelite.formats.mlir.text.origins import MlirOrigin, OpOrigin
from prelite.formats.mlir.text.scanner import BLANK
from prelite.formats.mlir.text.strings import SUFFIX
from prelite.formats.mlir.text.syntax import Syntax
from prelite.formats.mlir.text.types import CONTROL, read_signature
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Attributes, Block, Location, Node, Type, Value

_LINE = re.compile(
    rf"(?:(%{SUFFIX})(?::([1-9][0-9]{{0,3}}))?(?:, (%{SUFFIX}))? = )?"
    r"()(tf_executor\.island(?:\(([^()\n]*+)\))? wraps )?"
    r'"(tf\.(?!Yield")\w++)"\(([^()\n]*+)\)([^\n]{1,4000}+)'
    rf"\n{BLANK}(?=[%\"}}a-km-z])"  # The next line does not go on with this op.
)
_LOC_ALIAS = re.compile(rf"(#{SUFFIX})\)")

T = TypeVar("T")


class OneLiners:
    def __init__(self, syntax: Syntax, origin: MlirOrigin, located: list[Node]) -> None:
        self._syntax = syntax
        self._origin = origin
        self._located = located
        self._descriptions: dict[tuple[str, str], Description] = {}
        self._signatures: dict[str, tuple[list[Type], list[Type]]] = {}

    def read(self, block: Block) -> None:
        """Take lines for as long as they are plain."""
        scanner, scope = self._syntax.scanner, self._syntax.scope
        if scope.early or "tf" not in self._origin.dialects:
            return
        text, position, end = scanner.text, scanner.position, scanner.end
        while (line := _LINE.match(text, position)) and self._take(line, block):
            position, end = line.end(), line.end(9)
        scanner.position, scanner.end = position, end

    def _take(self, line: re.Match[str], block: Block) -> bool:
        first, count, second, _, island, awaited, name, operands, rest = line.groups()
        syntax = self._syntax
        known = syntax.scope.values
        if (island is None) != block.ordered or first in known or second in known:
            return False
        body, has_loc, loc_text = rest.partition(" loc(")
        attributes, colon, types = body.rpartition(" : (")
        if not colon:
            return False
        start = line.start(9)
        location = syntax.scanner.location(line.start(4))
        signature = self._signatures.get(types) or self._signature(types, start + len(attributes))
        description = self._descriptions.get((name, attributes)) or self._describe(
            name, attributes, start, location
        )
        inputs = self._values(operands) if operands else []
        tokens = self._values(awaited) if awaited else []
        if not signature or not description or inputs is None or tokens is None:
            return False
        if [value.type for value in inputs] != signature[0]:
            return False
        if tokens and any(token.type != CONTROL for token in tokens):
            return False
        origin, source, node_name, device = description
        if has_loc:
            if not (loc := self._loc(loc_text, start + len(body) + 1)):
                return False
            origin = OpOrigin(name, origin.op, loc)
        attrs = Attributes(None, source)
        node = Node(origin.op, node_name, inputs, signature[1], attrs, device, origin, location)
        if first:
            values = node.outputs.copy()
            if island:
                values.append(Value(node, len(values), CONTROL))
            if int(count or 1) + (second is not None) != len(values) or first == second:
                return False
            defined = syntax.scope.regions[-1].names
            if second:
                known[second] = [values.pop()]
                defined.append(second)
            known[first] = values
            defined.append(first)
        if tokens:
            node.controls = tuple([token.node for token in tokens])
        if node_name:
            self._origin.names_as_attributes = True
        elif has_loc:
            self._located.append(node)
        block.nodes.append(node)
        return True

    def _values(self, uses: str) -> list[Value] | None:
        known, values = self._syntax.scope.values, []
        for use in uses.split(", "):
            if group := known.get(use):
                values.append(group[0])
                continue
            name, _, number = use.partition("#")
            group = known.get(name, [])
            if not (number.isdecimal() and len(number) < 9 and int(number) < len(group)):
                return None
            values.append(group[int(number)])
        return values

    def _parse(self, start: int, length: int, parse: Callable[[], T]) -> T | None:
        """Run `parse` on exactly this stretch of the text.

        Return None if it fails or ends elsewhere.
        """
        scanner = self._syntax.scanner
        scanner.move_to(start)
        try:
            parsed = parse()
        except PreliteError:
            return None
        return parsed if scanner.end == start + length else None

    def _signature(self, text: str, colon: int) -> tuple[list[Type], list[Type]] | None:
        scanner = self._syntax.scanner
        signature = self._parse(colon + len(" : "), len(text) + 1, lambda: read_signature(scanner))
        if not signature or CONTROL in signature[0]:
            return None
        self._signatures[text] = signature
        return signature

    def _describe(self, name: str, text: str, start: int, location: Location) -> Description | None:
        if (entries := self._parse(start, len(text), self._entries)) is None:
            return None
        description = describe(name, entries, self._syntax.blobs, location)
        if not description.name:
            self._descriptions[name, text] = description
        return description

    def _entries(self) -> Entries:
        scanner = self._syntax.scanner
        entries: Entries = {}
        if scanner.accept("<"):
            read_entries(scanner, entries, is_property=True)
            scanner.expect(">")
        return read_entries(scanner, entries) if scanner.sees("{") else entries

    def _loc(self, text: str, start: int) -> Loc | None:
        if alias := _LOC_ALIAS.fullmatch(text):
            self._syntax.awaited_aliases.setdefault(alias[1], start)
            return Loc(alias[1], self._syntax.locations)
        return self._parse(start, len("loc(") + len(text), self._syntax.loc)
