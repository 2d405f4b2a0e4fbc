"""`--verify-diagnostics`: errors and remarks against the input's `expected-*` comments."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from prelite.cli.opt.source import Source
from prelite.common.files import decode_text
from prelite_passes.errors import PreliteError
from prelite_passes.pipeline import Remark

_EXPECTED = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<target>[+-][0-9]{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class _Expectation:
    severity: str
    line: int | None
    text: str
    pattern: re.Pattern[str]
    where: str


def mismatches(
    source: Source, remarks: Iterable[Remark], error: PreliteError | None
) -> Iterator[PreliteError]:
    """Yield an error for each unexpected diagnostic, and for each expectation that is not met."""
    expectations = list(_expectations(source))
    met: set[_Expectation] = set()
    emitted: list[tuple[str, str, str]] = [(r.severity, r.message, r.where) for r in remarks]
    if error:
        emitted.append(("error", error.message, error.where))
        if error.hint:
            emitted.append(("note", error.hint, error.where))
    for severity, message, where in emitted:
        place = re.fullmatch(rf"{re.escape(source.file)}:([0-9]+):[0-9]+", where)
        line = int(place[1]) if place else None
        fitting = [e for e in expectations if e.line == line and e.pattern.search(message)]
        if exact := [each for each in fitting if each.severity == severity]:
            met.add(next((each for each in exact if each not in met), exact[0]))
        elif severity != "note":  # A hint is advice, which a test need not spell out.
            hint = f"it is expected as '{fitting[0].severity}'" if fitting else ""
            yield PreliteError(f"unexpected {severity}: {message}", where, hint)
    for each in expectations:
        if each not in met:
            message = f'expected {each.severity} "{each.text}" was not produced'
            yield PreliteError(message, each.where)


def _expectations(source: Source) -> Iterator[_Expectation]:
    lines = enumerate(decode_text(source.content, source.file).split("\n"), source.first_line)
    found = {number: match for number, line in lines if (match := _EXPECTED.search(line))}
    for number, match in found.items():
        target, line = match["target"] or "+0", None
        if target in ("above", "below"):  # The nearest line that holds no expectation itself.
            line = next(n for n in count(number, 1 if target == "below" else -1) if n not in found)
        elif target != "unknown":
            line = number + int(target)
        where = f"{source.file}:{number}:{match.start() + 1}"
        text = match["text"]
        pattern = _pattern(text, where) if match["regex"] else re.compile(re.escape(text))
        yield _Expectation(match["severity"], line, text, pattern, where)


def _pattern(text: str, where: str) -> re.Pattern[str]:
    """Compile `text` to a regular expression. It is literal, except between `{{` and `}}`."""
    parts = re.split(r"\{\{(.*?)\}\}(?!\})", text)
    if "{{" in parts[-1]:
        raise PreliteError("this regular expression has no closing '}}'", where)
    try:
        return re.compile(
            "".join(f"(?:{part})" if i % 2 else re.escape(part) for i, part in enumerate(parts))
        )
    except re.error as error:
        raise PreliteError(f"invalid regular expression: {error.msg}", where) from None
