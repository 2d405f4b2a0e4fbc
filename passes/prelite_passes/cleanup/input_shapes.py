"""The shapes that a user gives to inputs, and their spelling."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from prelite_passes.errors import UsageError

MAX_SIZE = 2**31 - 1
_SIZE = re.compile(r"[0-9]{1,10}")


@dataclass(frozen=True)
class InputShapes:
    """The shapes given to inputs, by input name. A size of None leaves that dimension as it is."""

    entries: tuple[tuple[str, tuple[int | None, ...]], ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(tuple(map(parse_input_shape, filter(None, text.split(";")))))

    @classmethod
    def of(cls, shapes: Mapping[str, Sequence[int | None]] | None) -> Self:
        return cls(
            tuple(
                (name, tuple(_size(str(size), name) for size in shape))
                for name, shape in (shapes or {}).items()
            )
        )

    def __str__(self) -> str:
        return ";".join(format_input_shape(*entry) for entry in self.entries)


NO_SHAPES = InputShapes()


def parse_input_shape(text: str) -> tuple[str, tuple[int | None, ...]]:
    """Read `NAME=1,?,40`. `?`, `-1` and `None` leave a dimension as it is."""
    name, equals, sizes = text.rpartition("=")
    if not name or not equals:
        raise UsageError(f"'{text}' is not an input shape", hint="write it as NAME=1,49,40")
    parts = re.split("[,x]", sizes.strip().strip("[]()").removesuffix(","))
    return name, () if parts == [""] else tuple(_size(part.strip(), text) for part in parts)


def _size(part: str, text: str) -> int | None:
    if part in ("?", "-1", "None"):
        return None
    if not _SIZE.fullmatch(part) or not 0 < int(part) <= MAX_SIZE:
        raise UsageError(
            f"'{part}' in the input shape '{text}' is not a size",
            hint=f"a size is a number from 1 to {MAX_SIZE}, or ? to leave it open",
        )
    return int(part)


def format_input_shape(name: str, shape: tuple[int | None, ...]) -> str:
    return f"{name}={','.join('?' if size is None else str(size) for size in shape)}"
