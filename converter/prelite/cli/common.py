"""What both commands do around their work: logging, errors and exit codes."""

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prelite_passes.errors import PreliteError, UsageError

_INTERRUPTED = 130
_BROKEN_PIPE = 141
_SIGNALLED = 128
_STOPPING = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]


def plain(text: str) -> str:
    """Escape every character of `text` that a terminal would act on."""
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
    """A signal to stop, raised so that it unwinds and cleans up as Ctrl-C does."""


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    def terminate(number: int, _: object) -> None:
        for each in previous:  # A closing terminal sends its signal twice.
            signal.signal(each, signal.SIG_IGN)
        raise _Terminated(number)

    # Only the main thread may set a handler.
    is_main = threading.current_thread() is threading.main_thread()
    # `nohup` asks for its signal to be ignored.
    heeded = [each for each in _STOPPING if is_main and signal.getsignal(each) != signal.SIG_IGN]
    previous = {each: signal.getsignal(each) for each in heeded}
    try:
        for each in heeded:
            signal.signal(each, terminate)
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def _settle_stdout() -> None:
    """Flush stdout now. If that fails, silence it, or Python would complain again on exit."""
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
        with _unwinding_on_signals():
            status = body()
            sys.stdout.flush()
    except PreliteError as error:
        print_error(error)
        return 2 if isinstance(error, UsageError) else 1
    except _Terminated as stop:
        with suppress(OSError):  # The terminal may be gone.
            print("terminated", file=sys.stderr)
        return _SIGNALLED + int(stop.args[0])
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        return _BROKEN_PIPE
    except OSError as error:
        print_error(PreliteError(error.strerror or str(error), str(error.filename or "")))
        return 1
    except MemoryError:
        print_error(PreliteError("out of memory: the model is too large at these shapes"))
        return 1
    except Exception as error:
        _print_fault(error, verbose=verbose)
        return 1
    finally:
        _settle_stdout()
        log.removeHandler(handler)
    return status
