"""TensorFlow's protobuf classes and op list, without TensorFlow.

They come from the worker once for each installation of TensorFlow, and then from the user's cache.
"""

import contextlib
import io
import zipfile
import zlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import platformdirs
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from prelite.common.files import write_file
from prelite.workers.tensorflow import registry
from prelite_passes.errors import PreliteError

_PARTS = ("descriptors", "ops", "version")
_CACHE_FORMAT = 2


def tensorflow_version() -> str:
    return _parts()["version"].decode()


def _installation() -> str:
    """Return a key that tells one installed TensorFlow from another, whatever its distribution."""
    if not (spec := find_spec("tensorflow")) or not spec.origin:
        hint = "run: pip install tensorflow, or tensorflow-cpu"
        raise PreliteError("TensorFlow is not installed", hint=hint)
    start = Path(spec.origin)
    records = sorted(each.name for each in start.parents[1].glob("tensorflow*-info"))
    return f"{zlib.crc32(repr((spec.origin, start.stat().st_mtime_ns, records)).encode()):08x}"


@cache
def _parts() -> dict[str, bytes]:
    name = f"tensorflow-{_installation()}.{_CACHE_FORMAT}.zip"
    path = platformdirs.user_cache_path("prelite") / name
    # The cache is a zip archive, for its checksums. Whatever is wrong with it, the worker can
    # replace it.
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        return {part: archive.read(part) for part in _PARTS}
    parts = registry.export()
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for part in _PARTS:
            archive.writestr(part, parts[part])
    with contextlib.suppress(OSError, PreliteError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content.getvalue())
    return parts


@cache
def _pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(_parts()["descriptors"]).file:
        pool.Add(file)
    return pool


@cache
def message(name: str) -> Any:
    """The class of the message `tensorflow.<name>`."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"tensorflow.{name}"))


@cache
def op_defs() -> dict[str, Any]:
    return {op.name: op for op in message("OpList").FromString(_parts()["ops"]).op}
