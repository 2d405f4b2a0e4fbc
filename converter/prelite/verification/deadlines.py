"""This module decides how long a runtime may take for one call, and words the error past that."""

from collections.abc import Sequence

_LEAST_SECONDS = 20
_SLOWDOWN = 300
"""A file may take this many times as long as its source, as Micro's kernels are plain loops."""
_SECONDS_PER_BYTE = 2e-6
_FACTOR_WITHOUT_LOOPS = 30
"""Without a loop, only a fault in a kernel can keep a call from ending."""
_LOOPS_NAMED = 3


def deadline_after(source_seconds: float, calls: int) -> float:
    """Return the seconds for one call of a file, whose source took this long for all its calls."""
    return _LEAST_SECONDS + _SLOWDOWN * source_seconds / max(1, calls)


def first_deadline(content: bytes, *, may_not_end: bool) -> float:
    """Return the seconds for one call of a file with no source's time to go by."""
    seconds = _LEAST_SECONDS + _SECONDS_PER_BYTE * len(content)
    return seconds if may_not_end else _FACTOR_WITHOUT_LOOPS * seconds


def endless_loop(loops: Sequence[str], seconds: float | None = None) -> str:
    """Say that one of these loops did not end, or without loops that the call did not."""
    names = ", ".join(f"'{name}'" for name in loops[:_LOOPS_NAMED])
    names += f" and {len(loops) - _LOOPS_NAMED} more" * (len(loops) > _LOOPS_NAMED)
    subject = (
        f"{'one of the loops' if len(loops) > 1 else 'the loop'} {names}" if loops else "a call"
    )
    return f"{subject} does not end" + (f" within {seconds:.0f} s" if seconds else "")
