"""The errors that users see as a message, without a traceback."""

from typing import Any


class PreliteError(Exception):
    """Bad input or a failed check: what is wrong, where, and what to try."""

    excerpt: tuple[str, ...] = ()
    """Lines to show under the message, such as the faulty one and a caret."""

    report: Any = None
    """From `convert`: its report, as far as it got."""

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
