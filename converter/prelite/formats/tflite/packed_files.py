"""The zip archive of labels and other files that TFLite's metadata tools append to a model."""

import io
import zipfile
import zlib

from prelite.formats.tflite.flatbuffer import MAX_SIZE, damaged
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.metadata import PACKED_FILES


def read_packed_files(content: bytes) -> bytes | None:
    """The files behind a model as an archive of their own, or None if it has none."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return None
    try:
        return moved_archive(content, 0)
    except PreliteError as error:
        raise damaged(error.message) from None


def packed_file_names(module: Module) -> list[str]:
    if not (packed := module.graph.attrs.get(PACKED_FILES)):
        return []
    with zipfile.ZipFile(io.BytesIO(packed.array)) as archive:
        return archive.namelist()


class _Behind(io.BytesIO):
    """The end of a file whose first `start` bytes are elsewhere."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self._start + super().seek(offset - self._start * (whence == io.SEEK_SET), whence)


def moved_archive(content: bytes, start: int) -> bytes:
    """The archive in `content`, for the position `start`: its offsets count from the file's top."""
    target = _Behind(start)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(target, "w") as new:
            if sum(each.file_size for each in old.infolist()) > MAX_SIZE:
                raise PreliteError("its packed files would unpack to more than 2 GB")
            for member in old.infolist():
                copy = zipfile.ZipInfo(member.filename, member.date_time)
                copy.compress_type, copy.external_attr = member.compress_type, member.external_attr
                new.writestr(copy, old.read(member))
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise PreliteError(f"its packed files cannot be read ({error})") from None
    return target.getvalue()
