"""A cursor over the text: tokens on demand, positions and located errors."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from prelite.formats.mlir.text.strings import BARE, STRING, SUFFIX, name_of
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Location

MAX_NESTING = 64
"""The limit on the nesting of regions, types and attributes together.

It keeps every recursion well inside Python's stack.
"""
MAX_EXPANSION = 1 << 21
"""The characters that aliases may add to a file, beyond eight times its size."""

BLANK = r"(?:[ \t\r\n]++|//[^\r\n]*+)*+"
WORD = re.compile(BARE)
QUOTED = re.compile(STRING)
NAME = re.compile(f"{BARE}|{STRING}")
ALIAS = re.compile(rf"{STRING}|//[^\r\n]*|([#!]{SUFFIX})(?!<)")

_BLANK = re.compile(BLANK)
_COUNT = re.compile(r"[0-9]{1,18}+(?![0-9])")
_FOUND = re.compile(r"[%@^#!]?[\w$.]{1,30}|.", re.DOTALL)
_BRACKET = re.compile(rf'(?:[^"<>()\[\]{{}}\-]++|->|-|{STRING})*+(.?)', re.DOTALL)
_CLOSERS = {"<": ">", "(": ")", "[": "]", "{": "}"}
_EXCERPT_RADIUS = 80

T = TypeVar("T")


class Scanner:
    """`position` always rests on the start of a token, and `end` after the last one taken."""

    def __init__(self, text: str, file: str = "", first_line: int = 1) -> None:
        self.text = text
        self.file = file
        self.aliases: dict[str, str] = {}
        self.depth = 0
        self.position = self.end = 0
        self._room = MAX_EXPANSION + 8 * len(text)
        self._counted = (0, first_line, 0)  # An offset, its line, and where that line starts.
        self.move_to(0)

    def move_to(self, offset: int) -> None:
        self.end = offset
        self.position = _BLANK.match(self.text, offset).end()  # type: ignore[union-attr]

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def sees(self, token: str | tuple[str, ...]) -> bool:
        return self.text.startswith(token, self.position)

    def accept(self, token: str) -> bool:
        if found := self.text.startswith(token, self.position):
            self.move_to(self.position + len(token))
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(f"'{token}'")

    def accept_word(self, word: str) -> bool:
        match = WORD.match(self.text, self.position)
        return match is not None and match[0] == word and self.accept(word)

    def expect_word(self, word: str) -> None:
        if not self.accept_word(word):
            raise self.expected(f"'{word}'")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.move_to(match.end())
        return match

    def take(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if match := self.match(pattern):
            return match
        if self.sees('"') and not QUOTED.match(self.text, self.position):
            raise self._bad_string(self.position)
        raise self.expected(what)

    def string(self) -> str:
        """A string literal, with its quotes."""
        return self.take(QUOTED, "a string")[0]

    def symbol(self) -> str:
        if not self.accept("@"):
            raise self.expected("a symbol such as @name")
        return name_of(self.take(NAME, "a symbol's name")[0])

    def count(self) -> int:
        return int(self.take(_COUNT, "a number")[0])

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, opener: str, item: Callable[[], T]) -> list[T]:
        """A list in brackets, which may be empty."""
        self.expect(opener)
        closer = _CLOSERS[opener]
        items = [] if self.sees(closer) else self.separated(item)
        if not self.accept(closer):
            raise self.expected(f"',' or '{closer}'")
        return items

    def skip_brackets(self) -> None:
        """Skip the bracket at the cursor and all that it holds, whatever its grammar."""
        offset, opened = self.position, []
        while match := _BRACKET.match(self.text, offset):
            offset, mark = match.end(), match[1]
            if mark in _CLOSERS:
                opened.append(offset - 1)
                if self.depth + len(opened) > MAX_NESTING:
                    raise self._too_deep(offset - 1)
            elif mark == '"':
                raise self._bad_string(offset - 1)
            elif not mark:
                raise self.error(f"this '{self.text[opened[-1]]}' is never closed", opened[-1])
            elif mark == (closer := _CLOSERS[self.text[opened[-1]]]):
                opened.pop()
                if not opened:
                    break
            elif mark != ">" or not self.text.startswith("=", offset):
                raise self.error(f"expected '{closer}', found '{mark}'", offset - 1)
        self.move_to(offset)

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self.depth >= MAX_NESTING:
            raise self._too_deep(self.position)
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def since(self, start: int) -> str:
        """The text taken since `start`, with aliases replaced, so that it can stand anywhere."""
        return self.expand(self.text[start : self.end], start)

    def expand(self, text: str, start: int) -> str:
        if not self.aliases or ("#" not in text and "!" not in text):
            return text
        used = [self.aliases[m[1]] for m in ALIAS.finditer(text) if m[1] in self.aliases]
        if not used:
            return text
        self._room -= sum(map(len, used))
        if self._room < 0:
            raise self.error("the aliases up to here expand to too much text", start)
        return ALIAS.sub(lambda match: self.aliases.get(match[1], match[0]), text)

    def location(self, offset: int) -> Location:
        counted, line, line_start = self._counted
        if offset < line_start:
            line -= self.text.count("\n", offset, line_start)
            line_start = self.text.rfind("\n", 0, offset) + 1
        elif breaks := self.text.count("\n", counted, offset):
            line += breaks
            line_start = self.text.rfind("\n", counted, offset) + 1
        self._counted = (offset, line, line_start)
        return Location(self.file, line, offset - line_start + 1)

    def expected(self, what: str) -> PreliteError:
        if found := _FOUND.match(self.text, self.position):
            return self.error(f"expected {what}, found {found[0]!r}")
        return self.error(f"expected {what}, found the end of the input", self.end)

    def error(self, message: str, offset: int | None = None, hint: str = "") -> PreliteError:
        offset = self.position if offset is None else offset
        if not self.file:  # A fragment, such as a type that a caller passed.
            return PreliteError(f"{message} in {self.text[:_EXCERPT_RADIUS]!r}", hint=hint)
        location = self.location(offset)
        error = PreliteError(message, str(location), hint)
        clipped = location.column - 1 > _EXCERPT_RADIUS
        before = self.text[offset - min(location.column - 1, _EXCERPT_RADIUS) : offset]
        before = "..." * clipped + before
        after = self.text[offset : offset + _EXCERPT_RADIUS + 1].partition("\n")[0]
        if len(after) > _EXCERPT_RADIUS:
            after = after[:_EXCERPT_RADIUS] + "..."
        line = "".join(char if char.isprintable() else " " for char in before + after)
        error.excerpt = (line, " " * len(before) + "^")
        return error

    def error_at(self, message: str, location: Location | None) -> PreliteError:
        assert location is not None
        offset = 0
        for _ in range(location.line - self.location(0).line):
            offset = self.text.index("\n", offset) + 1
        return self.error(message, offset + location.column - 1)

    def _too_deep(self, offset: int) -> PreliteError:
        return self.error(f"nested more than {MAX_NESTING} levels deep", offset)

    def _bad_string(self, offset: int) -> PreliteError:
        return self.error("this string is never closed, or has an unknown escape", offset)
