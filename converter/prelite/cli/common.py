"""What both commands do around their work: logging, errors and exit codes."""

import logging
import os
import sys
from collections.abc import Callable

from prelite_passes.errors import PreliteError, UsageError

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def plain(text: str) -> str:
    """`text` with every character that a terminal would act on written as an escape."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_error(error: PreliteError) -> None:
    place = f"{error.where}: " if error.where else ""
    lines = [f"{place}error: {error.message}", *error.excerpt]
    for line in [*lines, f"hint: {error.hint}"] if error.hint else lines:
        print(plain(line), file=sys.stderr)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def run_command(body: Callable[[], int], *, verbose: bool) -> int:
    log = logging.getLogger("prelite")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PlainFormatter())
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if verbose else logging.WARNING)
    try:
        status = body()
        sys.stdout.flush()
    except PreliteError as error:
        print_error(error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again on exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except OSError as error:
        print_error(PreliteError(error.strerror or str(error), str(error.filename or "")))
        return 1
    finally:
        log.removeHandler(handler)
    return status
