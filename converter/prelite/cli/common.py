"""What both commands do around their work: logging, errors and exit codes."""

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prelite_passes.errors import PreliteError, UsageError

_INTERRUPTED = 130
_BROKEN_PIPE = 141
_TERMINATED = 143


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


class _Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that it unwinds and cleans up as Ctrl-C does."""


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():  # Only it may set a handler.
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _settle_stdout() -> None:
    """Python flushes stdout again on exit, and would complain if that failed again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_fault(error: Exception, *, verbose: bool) -> None:
    if verbose:
        for line in "".join(traceback.format_exception(error)).splitlines():
            print(plain(line), file=sys.stderr)
    cause = f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ")
    advice = "" if verbose else "; --verbose shows the traceback"
    print_error(PreliteError(f"this is a fault in prelite ({cause}){advice}"))


def run_command(body: Callable[[], int], *, verbose: bool) -> int:
    log = logging.getLogger("prelite")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PlainFormatter())
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if verbose else logging.WARNING)
    try:
        with _unwinding_on_sigterm():
            status = body()
            sys.stdout.flush()
    except PreliteError as error:
        print_error(error)
        return 2 if isinstance(error, UsageError) else 1
    except _Terminated:
        print("terminated", file=sys.stderr)
        return _TERMINATED
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        return _BROKEN_PIPE
    except OSError as error:
        print_error(PreliteError(error.strerror or str(error), str(error.filename or "")))
        return 1
    except Exception as error:
        _print_fault(error, verbose=verbose)
        return 1
    finally:
        _settle_stdout()
        log.removeHandler(handler)
    return status
