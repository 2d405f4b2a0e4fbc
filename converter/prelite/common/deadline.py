"""Ending a worker whose call takes too long."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

TIMED_OUT = 124
"""The exit status of a worker whose job has passed its deadline."""


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """End the whole worker if the block takes longer, since native code cannot be interrupted."""
    timer = threading.Timer(seconds, os._exit, [TIMED_OUT]) if seconds else None
    if timer:
        timer.start()
    try:
        yield
    finally:
        if timer:
            timer.cancel()
