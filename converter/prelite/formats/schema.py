"""TensorFlow's protobuf classes and op list, without TensorFlow.

They come from the worker once for each version of TensorFlow, and then from the user's cache.
"""

import contextlib
import io
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import platformdirs
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from prelite.common.files import write_file
from prelite.workers.tensorflow import registry
from prelite_passes.errors import PreliteError

_PARTS = ("descriptors", "ops")
_CACHE_FORMAT = 1


def _tensorflow_version() -> str:
    # The name of the folder tells it, in a fraction of the time that importlib.metadata takes.
    if (spec := find_spec("tensorflow")) and spec.origin:
        records = list(Path(spec.origin).parents[1].glob("tensorflow-*.dist-info"))
        if len(records) == 1:
            return records[0].stem.removeprefix("tensorflow-")
    from importlib import metadata

    return metadata.version("tensorflow")


@cache
def _parts() -> dict[str, bytes]:
    name = f"tensorflow-{_tensorflow_version()}.{_CACHE_FORMAT}.zip"
    path = platformdirs.user_cache_path("prelite") / name
    # A zip, for its checksums. Whatever is wrong with the cache, the worker can replace it.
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
