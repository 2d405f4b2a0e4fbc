"""Locations, `loc(...)`, which are kept as text and searched for the name of the node."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from prelite.formats.mlir.text.attribute_parser import read_attribute
from prelite.formats.mlir.text.scanner import ALIAS, MAX_EXPANSION, Scanner
from prelite.formats.mlir.text.strings import SUFFIX, unquote

_ALIAS = re.compile(f"#{SUFFIX}")
_LINE_AND_COLUMN = re.compile(r":\s*[0-9]+(?:\s*:\s*[0-9]+)?(?:\s*to\s*[0-9]*\s*:\s*[0-9]+)?")


class Loc(NamedTuple):
    """What stands between the parentheses. Aliases stay, since call stacks share long tails."""

    text: str
    table: "Locations"

    def expanded(self) -> str:
        return "".join(self.table.pieces(self.text)) if "#" in self.text else self.text


class Locations:
    """A file's location aliases."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._names: dict[str, str] = {}

    def __contains__(self, alias: str) -> bool:
        return alias in self._texts

    def name_in(self, text: str) -> str:
        """The node's name in a location that was read, if it has one."""
        return self._names.get(text, "")

    def read(self, scanner: Scanner) -> Loc:
        """Read what follows the word `loc`. A lone alias may be defined later."""
        scanner.expect("(")
        start = scanner.position
        if not scanner.match(_ALIAS):
            name = self._name(scanner)
            self._names[scanner.since(start)] = name
        loc = Loc(scanner.since(start), self)
        scanner.expect(")")
        return loc

    def define(self, alias: str, scanner: Scanner) -> None:
        scanner.expect("(")
        start = scanner.position
        self._names[alias] = self._name(scanner)
        text = self._texts[alias] = scanner.since(start)
        scanner.expect(")")
        self._sizes[alias] = len(text) + sum(self._sizes.get(a, 0) for a in ALIAS.findall(text))
        if self._sizes[alias] > MAX_EXPANSION:
            raise scanner.error("the aliases up to here expand to too much text", start)

    def pieces(self, text: str) -> Iterator[str]:
        pending = [(text, 0)]
        while pending:
            text, start = pending.pop()
            for match in ALIAS.finditer(text, start):
                if match[1] in self._texts:
                    yield text[start : match.start()]
                    pending += [(text, match.end()), (self._texts[match[1]], 0)]
                    break
            else:
                yield text[start:]

    def _name(self, scanner: Scanner) -> str:
        with scanner.nested():
            names = []
            # This loops, as stacks can be too deep to recurse.
            while scanner.accept_word("callsite"):
                scanner.expect("(")
                names.append(self._name(scanner))
                scanner.expect_word("at")
            last = self._innermost_name(scanner)
            for _ in names:
                scanner.expect(")")
            return names[0] if names else last

    def _innermost_name(self, scanner: Scanner) -> str:
        if alias := scanner.match(_ALIAS):
            if alias[0] not in self:
                raise scanner.error(f"undefined location '{alias[0]}'", alias.start())
            return self._names[alias[0]]
        if scanner.accept_word("unknown"):
            return ""
        if scanner.accept_word("fused"):
            if scanner.accept("<"):
                read_attribute(scanner)
                scanner.expect(">")
            return next(filter(None, scanner.enclosed("[", lambda: self._name(scanner))), "")
        if not scanner.sees('"'):
            raise scanner.expected("a location")
        name = unquote(scanner.string())
        if scanner.match(_LINE_AND_COLUMN):
            return ""
        if scanner.accept("("):
            self._name(scanner)
            scanner.expect(")")
        # TensorFlow writes the op's type as "Op:", and the node as "name@function".
        return "" if name.endswith(":") else name.partition("@")[0]
