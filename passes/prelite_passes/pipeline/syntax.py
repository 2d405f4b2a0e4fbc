"""mlir-opt's pipeline syntax: `a,b{k=v k2=v2},anchor(c)`."""

import re
from dataclasses import dataclass

from prelite_passes.errors import UsageError

MAX_NESTING = 32
_NAME = re.compile(r"\s*([\w.\-]+)\s*")
_QUOTED = r"""  "[^"]*" | '[^']*'  """
_OPTION_TOKEN = re.compile(rf"""{_QUOTED} | \s+ | [^\s{{}}"']+ | .""", re.VERBOSE | re.DOTALL)


@dataclass(frozen=True)
class Step:
    """A pass with its options as written, or an anchor op with the steps nested under it."""

    name: str
    options: str = ""
    nested: "tuple[Step, ...] | None" = None

    def __str__(self) -> str:
        if self.nested is not None:
            return f"{self.name}({','.join(map(str, self.nested))})"
        return f"{self.name}{{{self.options}}}" if self.options else self.name


def parse_steps(text: str) -> tuple[Step, ...]:
    steps, position = _steps(text, 0, depth=0)
    if text[position:].strip():
        raise _error(text, position, "expected ','")
    return steps


def parse_options(text: str) -> dict[str, str]:
    """Parse options that are separated by spaces, or by a comma that the next `key=` follows."""
    words, depth = [""], 0
    for match in _OPTION_TOKEN.finditer(text):
        token = match[0]
        depth += (token == "{") - (token == "}")
        if token in ('"', "'") or depth < 0:
            raise _error(text, match.start(), f"unmatched {token}")
        if depth or token[0] in "\"'":
            words[-1] += token
        else:
            first, *rest = re.split(r"\s+|,(?=[\w-]+=)", token)
            words[-1] += first
            words += rest
    if depth:
        raise _error(text, len(text), "expected '}'")
    pairs = [word.removesuffix(",").partition("=") for word in words if word]
    return {key: _unquote(value) for key, _, value in pairs}


def quote(value: str) -> str:
    if re.fullmatch(r"[\w.:/?*+-]+", value):
        return value
    return f"'{value}'" if '"' in value else f'"{value}"'


def _unquote(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] + value[-1] in ('""', "''", "{}") else value


def _steps(text: str, position: int, depth: int) -> tuple[tuple[Step, ...], int]:
    if depth > MAX_NESTING:
        raise _error(text, position, f"nested more than {MAX_NESTING} deep")
    steps: list[Step] = []
    if text[position:].lstrip()[:1] in ("", ")"):
        return (), _skip_spaces(text, position)
    while True:
        if not (match := _NAME.match(text, position)):
            raise _error(text, position, "expected the name of a pass")
        name, position = match[1], match.end()
        if text.startswith("(", position):
            nested, position = _steps(text, position + 1, depth + 1)
            if not text.startswith(")", position):
                raise _error(text, position, "expected ',' or ')'")
            steps.append(Step(name, nested=nested))
            position += 1
        elif text.startswith("{", position):
            end = _closing_brace(text, position)
            steps.append(Step(name, text[position + 1 : end].strip()))
            position = end + 1
        else:
            steps.append(Step(name))
        position = _skip_spaces(text, position)
        if not text.startswith(",", position):
            return tuple(steps), position
        position += 1


def _skip_spaces(text: str, position: int) -> int:
    return len(text) - len(text[position:].lstrip())


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for match in _OPTION_TOKEN.finditer(text, start):
        depth += (match[0] == "{") - (match[0] == "}")
        if depth == 0:
            return match.start()
    raise _error(text, start, "this '{' is never closed")


def _error(text: str, position: int, message: str) -> UsageError:
    return UsageError(message, f"pipeline '{text}', column {position + 1}")
