"""The spelling of `--input-shape`."""

import re

from prelite_passes.errors import UsageError

MAX_SIZE = 2**31 - 1
_SIZE = re.compile(r"[0-9]{1,10}")


def parse_input_shape(text: str) -> tuple[str, tuple[int | None, ...]]:
    """Read `NAME=1,?,40`. `?`, `-1` and `None` leave a dimension as it is."""
    name, equals, sizes = text.rpartition("=")
    if not name or not equals:
        raise UsageError(f"'{text}' is no input shape", hint="write it as NAME=1,49,40")
    parts = re.split("[,x]", sizes.strip().strip("[]()").removesuffix(","))
    return name, () if parts == [""] else tuple(_size(part.strip(), text) for part in parts)


def _size(part: str, text: str) -> int | None:
    if part in ("?", "-1", "None"):
        return None
    if not _SIZE.fullmatch(part) or not 0 < int(part) <= MAX_SIZE:
        raise UsageError(
            f"'{part}' in the input shape '{text}' is no size",
            hint=f"a size is a number from 1 to {MAX_SIZE}, or ? to leave it open",
        )
    return int(part)


def format_input_shape(name: str, shape: tuple[int | None, ...]) -> str:
    return f"{name}={','.join('?' if size is None else str(size) for size in shape)}"
