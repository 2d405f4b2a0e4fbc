"""String literals, and the names that need quotes only sometimes."""

import re

STRING = r'"(?:[^"\\\n]++|\\(?:["\\nt]|[0-9a-fA-F]{2}))*+"'
BARE = r"[A-Za-z_][A-Za-z0-9_$.]*+"
SUFFIX = r"(?:[0-9]++|[A-Za-z_$.\-][A-Za-z0-9_$.\-]*+)"
"""What follows `%`, `^`, `#` or `!`."""

_BARE = re.compile(BARE)
_ESCAPE = re.compile(rb'\\(["\\nt]|[0-9a-fA-F]{2})')
_NAMED = {b'"': b'"', b"\\": b"\\", b"n": b"\n", b"t": b"\t"}
_UNPRINTABLE = re.compile(rb"[^ !#-\[\]-~]")
_SYMBOLS = re.compile(rf"{STRING}|//[^\r\n]*|@({BARE}|{STRING})")


def unquote_bytes(literal: str) -> bytes:
    return _ESCAPE.sub(
        lambda match: _NAMED.get(match[1]) or bytes([int(match[1], 16)]), literal[1:-1].encode()
    )


def unquote(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    return unquote_bytes(literal).decode(errors="surrogateescape")


def quote(value: str | bytes) -> str:
    raw = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    escaped = _UNPRINTABLE.sub(lambda m: b"\\\\" if m[0] == b"\\" else b"\\%02X" % m[0][0], raw)
    return f'"{escaped.decode()}"'


def name_of(token: str) -> str:
    return unquote(token) if token.startswith('"') else token


def name_text(name: str) -> str:
    return name if _BARE.fullmatch(name) else quote(name)


def symbols_in(text: str) -> tuple[str, ...]:
    if "@" not in text:
        return ()
    return tuple(name_of(match[1]) for match in _SYMBOLS.finditer(text) if match[1])
