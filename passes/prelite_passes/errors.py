"""The errors that users see as a message, without a traceback."""

from collections.abc import Sequence
from typing import Any


class PreliteError(Exception):
    """Bad input or a failed check: what is wrong, where, and what to try."""

    excerpt: tuple[str, ...] = ()
    """Lines to show under the message, such as the faulty one and a caret."""

    report: Any = None
    """For an error from `convert`, the report as far as the conversion got."""

    def __init__(self, message: str, where: str = "", hint: str = "") -> None:
        super().__init__(message, where, hint)
        self.message = message
        self.where = where
        self.hint = hint

    def __str__(self) -> str:
        text = f"{self.where}: {self.message}" if self.where else self.message
        return f"{text}; {self.hint}" if self.hint else text


class UsageError(PreliteError):
    """A flag, pass or option that makes no sense, whatever the model."""


def first_few(names: Sequence[str], most: int) -> str:
    """List names for a message. Those past `most` are only counted, as in "a, b and 3 more"."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")
