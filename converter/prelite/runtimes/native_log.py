"""Capturing the log of native runtimes, which give the cause of a failure only there."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def native_log() -> Iterator[Callable[[], str]]:
    """Capture stderr, and give a function that reads it so far. It is passed on at the end."""
    with tempfile.TemporaryFile(buffering=0) as file:

        def read() -> str:
            file.seek(0)
            return file.read().decode(errors="replace")

        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield read
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            print(read(), end="", file=sys.stderr, flush=True)
