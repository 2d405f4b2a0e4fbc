"""The zip archive of labels and other files that TFLite's metadata tools append to a model."""

import io
import re
import shutil
import zipfile
import zlib
from collections.abc import Mapping

from prelite.formats.tflite.flatbuffer import MAX_SIZE, damaged
from prelite.formats.tflite.tables import byte_tensor
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.metadata import PACKED_FILES

_END_RECORD = b"PK\5\6"
_MEMBER_HEADER = re.compile(rb"PK\x03\x04[\x0a\x14\x2d]\0..[\0\x08]\0", re.DOTALL)
_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
"""The compression methods that are accepted. Only these unpack in bounded memory."""


def read_packed_files(content: bytes, start: int) -> bytes | None:
    """The files appended to a model as an archive of their own, or None if it has none.

    The model's buffers end at `start`. What looks like an archive before that is their content.
    """
    try:
        if content.find(_END_RECORD, start) < 0 or not zipfile.is_zipfile(io.BytesIO(content)):
            if _MEMBER_HEADER.search(content, start):
                raise PreliteError("it is cut off inside its packed files")
            return None
        return moved_archive(content, 0)
    except PreliteError as error:
        raise damaged(error.message) from None
    except zipfile.BadZipFile as error:
        raise damaged(f"its packed files cannot be read ({error})") from None


def packed_file_names(module: Module) -> list[str]:
    if not (packed := module.graph.attrs.get(PACKED_FILES)):
        return []
    with zipfile.ZipFile(io.BytesIO(packed.array)) as archive:
        return archive.namelist()


def packed_files(module: Module) -> dict[str, bytes]:
    if not (packed := module.graph.attrs.get(PACKED_FILES)):
        return {}
    with zipfile.ZipFile(io.BytesIO(packed.array)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def pack_files(module: Module, files: Mapping[str, bytes]) -> None:
    """Store these files as the module's packed files.

    Apps read them in place, so they are not deflated. They have a fixed date.
    """
    with zipfile.ZipFile(target := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    module.graph.attrs[PACKED_FILES] = byte_tensor(target.getvalue())


class _FileTail(io.BytesIO):
    """The end of a file whose first `start` bytes are elsewhere."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self._start + super().seek(offset - self._start * (whence == io.SEEK_SET), whence)


def moved_archive(content: bytes, start: int) -> bytes:
    """Rewrite the archive in `content` so that it can lie at the offset `start` of a file.

    Its offsets count from the start of that file.
    """
    target = _FileTail(start)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(target, "w") as new:
            if sum(each.file_size for each in old.infolist()) > MAX_SIZE:
                raise PreliteError("its packed files would unpack to more than 2 GB")
            for member in old.infolist():
                if member.compress_type not in _METHODS:
                    raise PreliteError("its packed files are neither stored nor deflated")
                copy = zipfile.ZipInfo(member.filename, member.date_time)
                copy.compress_type, copy.external_attr = member.compress_type, member.external_attr
                with old.open(member) as source, new.open(copy, "w") as destination:
                    shutil.copyfileobj(source, destination)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise PreliteError(f"its packed files cannot be read ({error})") from None
    return target.getvalue()
