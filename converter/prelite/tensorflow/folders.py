"""The folders that TensorFlow reads a model from, and runs it in."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from prelite.common.files import decode_text, read_file

_WILDCARDS = frozenset("*?[]\\")
_TEXT_FILE = "saved_model.pbtxt"


def readable(folder: Path) -> Path:
    """Return `folder`, or a temporary folder of links to its entries that TensorFlow can read.

    TensorFlow takes a checkpoint's path for a pattern, and fails on a byte-order mark. The links
    last as long as the worker.
    """
    folder = folder.absolute()
    is_text = (folder / _TEXT_FILE).is_file() and not (folder / "saved_model.pb").exists()
    if _WILDCARDS.isdisjoint(folder.as_posix()) and not is_text:
        return folder
    view = Path(tempfile.mkdtemp())
    for entry in folder.iterdir():
        if is_text and entry.name == _TEXT_FILE:
            (view / entry.name).write_text(decode_text(read_file(entry), str(entry)), "utf-8")
        else:
            (view / entry.name).symlink_to(entry)
    return view


@contextlib.contextmanager
def in_empty_folder() -> Iterator[None]:
    """Run the block in an empty working folder.

    A model that takes a generated word for a path then finds no file of the user's.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield
