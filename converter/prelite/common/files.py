"""Reading files, and writing them atomically: a failure leaves the old one and no partial one."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prelite_passes.errors import PreliteError


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # The reader has closed the pipe, which is not an error.
        raise
    except OSError as error:
        raise PreliteError(f"cannot write: {error.strerror or error}", str(target)) from None


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A scratch folder on `target`'s file system, from which a rename is atomic."""
    with (
        _writing(target),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".prelite-") as folder,
    ):
        yield Path(folder)


def write_file(target: Path, content: bytes | Iterable[bytes | memoryview]) -> None:
    write_files({target: content})


def write_files(files: Mapping[Path, bytes | Iterable[bytes | memoryview]]) -> None:
    """Write all the files. No file is replaced until all are written."""
    with ExitStack() as stack:
        staged = {}
        for target, content in files.items():
            path = target
            # A rename would replace the device or the pipe itself.
            if not (target.is_char_device() or target.is_fifo()):
                target = real_path(target) if target.is_symlink() else target
                path = staged[target] = stack.enter_context(staging(target)) / "new"
            with _writing(target), path.open("wb") as stream:
                stream.writelines([content] if isinstance(content, bytes) else content)
        for target, path in staged.items():
            with _writing(target):
                path.replace(target)


def real_path(path: Path) -> Path:
    try:
        return path.resolve()
    except RuntimeError:
        raise PreliteError("its symbolic links lead in a circle", str(path)) from None


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PreliteError(f"cannot read: {error.strerror}", str(path)) from None


def decode_text(content: bytes, file: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise PreliteError(f"not UTF-8 text (at byte {error.start})", file) from None
