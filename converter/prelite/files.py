"""Reading files, and writing them atomically: a failure leaves the old one and no partial one."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from prelite_passes.errors import PreliteError


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A scratch folder on `target`'s file system, from which a rename is atomic."""
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".prelite-") as folder:
            yield Path(folder)
    except OSError as error:
        raise PreliteError(f"cannot write: {error.strerror or error}", str(target)) from None


def write_file(target: Path, content: bytes | Iterable[bytes | memoryview]) -> None:
    chunks = [content] if isinstance(content, bytes) else content
    if target.is_char_device() or target.is_fifo():  # A rename would replace /dev/null itself.
        with target.open("wb") as stream:
            stream.writelines(chunks)
        return
    target = target.resolve() if target.is_symlink() else target
    with staging(target) as folder:
        with (folder / "new").open("wb") as stream:
            stream.writelines(chunks)
        (folder / "new").replace(target)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PreliteError(f"cannot read: {error.strerror}", str(path)) from None


def decode_text(content: bytes, file: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PreliteError(f"not UTF-8 text (at byte {error.start})", file) from None
