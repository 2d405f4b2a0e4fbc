"""Labels and vocabularies, from the files in which people save them and from Python."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from prelite.common.files import decode_text, read_file
from prelite_passes.errors import PreliteError

WordList = str | os.PathLike[str] | Iterable[str] | Mapping[str, int] | Mapping[int, str]
"""A file, the words in the order of their ids, or a mapping between words and ids."""

_WORD_AND_ID = re.compile(r"(\S*)[ \t]([0-9]{1,9})[ \t]*")
_NUMBER = re.compile(r"[0-9]{1,9}")
_UNWRITABLE = re.compile("[\n\r\0\ud800-\udfff]")
_MAX_ID = 2**31 - 1


@dataclass(frozen=True)
class Tokenizer:
    """How an app turns text into the ids that a model takes."""

    ids: tuple[tuple[str, int], ...]
    """Each word, with its id."""
    delimiter: str | None = r"[^\pL\pM\pN_']+"
    """What stands between two words, in RE2's syntax. None if splitting does not give the ids."""
    input: str | None = None
    """The input that takes the ids, if that is known."""
    preparation: str = ""
    """What the app has to do to the text first."""


def read_labels(given: WordList) -> tuple[str, ...]:
    entries, where = _entries(given, "labels")
    labels = sorted(_numbered(entries, "labels", where), key=lambda pair: pair[1])
    if [number for _, number in labels] != list(range(len(labels))):
        raise PreliteError(f"the labels are not numbered from 0 to {len(labels) - 1}", where)
    return tuple(label for label, _ in labels)


def read_vocabulary(given: WordList) -> Tokenizer:
    """Read a vocabulary from a file, a list or a mapping.

    A line is a word, whose id is the line's number from 0, or every line is `word id`.
    """
    entries, where = _entries(given, "vocabulary")
    if where and isinstance(entries, list):
        matches = [_WORD_AND_ID.fullmatch(str(line)) for line in entries if line != ""]
        if matches and all(matches):
            entries = {match[1]: int(match[2]) for match in matches if match}
    ids = _numbered(entries, "vocabulary", where)
    if len({number for _, number in ids}) < len(ids):
        hint = "if the numbers count the words, leave them out"
        raise PreliteError("two words of the vocabulary have the same id", where, hint)
    return Tokenizer(tuple(ids))


def _entries(given: WordList, noun: str) -> tuple[Any, str]:
    """The list or the mapping, and the name of its file if it has one."""
    if not isinstance(given, str | os.PathLike):
        return given, ""
    path = Path(given)
    text = decode_text(read_file(path), str(path))
    if path.suffix.lower() != ".json":
        return text.rstrip("\n").split("\n") if text.strip() else [], str(path)
    try:
        return json.loads(text), str(path)
    except (ValueError, RecursionError) as error:
        raise PreliteError(f"cannot read the {noun} as JSON: {error}", str(path)) from None


def _numbered(entries: Any, noun: str, where: str) -> list[tuple[str, int]]:
    if isinstance(entries, Mapping):
        pairs = list(entries.items())
        if all(isinstance(word, str) and _NUMBER.fullmatch(str(key)) for key, word in pairs):
            pairs = [(word, int(key)) for key, word in pairs]
    elif isinstance(entries, Iterable) and not isinstance(entries, str | bytes | set | frozenset):
        pairs = [(word, number) for number, word in enumerate(entries)]
    else:
        kind = type(entries).__name__
        raise PreliteError(f"the {noun} must be a file, a list or a mapping, not {kind}", where)
    if not pairs:
        raise PreliteError(f"there is no entry in the {noun}", where)
    for word, number in pairs:
        if not isinstance(word, str) or _UNWRITABLE.search(word):
            raise PreliteError(f"{word!r:.60} in the {noun} is not one line of text", where)
        if not (isinstance(number, Integral) and 0 <= int(number) <= _MAX_ID):
            raise PreliteError(f"{word!r:.60} in the {noun} has {number!r:.60} as its id", where)
    return [(str(word), int(number)) for word, number in pairs]
