"""The weights that a TensorFlow.js manifest lists, read from its shards."""

import math
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prelite.common.files import read_file, real_path
from prelite.formats.json_files import member
from prelite.formats.recognition import check_downloaded
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array

MAX_WEIGHT_BYTES = 2**31 - 1
MAX_RANK = 32
_TYPES = {"float32": "<f4", "int32": "<i4", "bool": "u1", "complex64": "<c8", "string": "<u4"}
"""How each type is stored. For a string, that is its length, which its bytes follow."""
_QUANTIZED_TYPES = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}
_ABSOLUTE = re.compile(r"/|[A-Za-z][A-Za-z0-9+.-]*:")
"""The start of a path from the root, of one with a drive, and of a URL."""


@dataclass(frozen=True)
class _Weight:
    name: str
    shape: tuple[int, ...]
    dtype: str
    stored: "np.dtype[Any]"
    scaling: tuple[float, float] | None
    """The step and the minimum of a weight that is stored as integers."""
    is_optimizers: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read_weights(document: Any, folder: Path, *, follow_links: bool) -> dict[str, Array]:
    """The model's weights by name. With `follow_links`, a shard may be a link to elsewhere."""
    groups = [
        (
            [_weight(each) for each in member(group, "weights", list)],
            [_shard(each, folder, follow_links) for each in member(group, "paths", list)],
        )
        for group in member(document, "weightsManifest", list, [])
    ]
    decoded = sum(w.size * np.dtype(_TYPES[w.dtype]).itemsize for ws, _ in groups for w in ws)
    stored = sum(shard.stat().st_size for _, shards in groups for shard in shards)
    if (size := max(decoded, stored)) > MAX_WEIGHT_BYTES:
        raise PreliteError(f"the weights take {_count(size)} bytes, and at most 2 GB can be read")
    arrays: dict[str, Array] = {}
    for weights, shards in groups:
        for weight, array in zip(weights, _group(weights, shards), strict=True):
            if weight.is_optimizers:
                continue
            if weight.name in arrays:
                raise PreliteError(f"two weights are named '{weight.name}'")
            arrays[weight.name] = array
    return arrays


def _count(size: int) -> str:
    return f"{size:,}" if size < 2**64 else "more than 2^64"


def _weight(entry: Any) -> _Weight:
    name, shape = member(entry, "name", str), member(entry, "shape", list)
    is_shape = len(shape) <= MAX_RANK and all(type(size) is int and size >= 0 for size in shape)
    if not is_shape or (0 in shape and math.prod(filter(None, shape)) > MAX_WEIGHT_BYTES):
        raise PreliteError(f"the weight '{name}' has no valid shape")
    if (dtype := member(entry, "dtype", str)) not in _TYPES:
        raise PreliteError(f"the weight '{name}' has the unknown type '{dtype}'")
    stored, scaling = _TYPES[dtype], None
    if quantization := member(entry, "quantization", dict, {}):
        kind = member(quantization, "dtype", str)
        allowed = ("float32",) if kind == "float16" else ("float32", "int32")
        if kind not in _QUANTIZED_TYPES or dtype not in allowed:
            raise PreliteError(f"the {dtype} weight '{name}' cannot be quantized as '{kind}'")
        stored = _QUANTIZED_TYPES[kind]
        if kind != "float16":
            scale, least = quantization.get("scale"), quantization.get("min")
            if not all(isinstance(x, int | float) and abs(x) < 1e39 for x in (scale, least)):
                raise PreliteError(f"the quantized weight '{name}' has no valid scale and minimum")
            scaling = float(scale), float(least)
    is_optimizers = entry.get("group") == "optimizer"
    return _Weight(name, tuple(shape), dtype, np.dtype(stored), scaling, is_optimizers)


def _shard(written: Any, folder: Path, follow_links: bool) -> Path:
    if not isinstance(written, str) or not written.isprintable():
        raise PreliteError("a path in the manifest is not a file name")
    relative = posixpath.normpath(written.replace("\\", "/"))
    outside = f"the shard '{written}' lies outside the model's folder"
    if _ABSOLUTE.match(relative) or relative.partition("/")[0] == "..":
        raise PreliteError(outside, hint="put it beside the JSON, and list it by its name alone")
    try:
        if not follow_links and not real_path(folder / relative).is_relative_to(real_path(folder)):
            hint = "pass --trust if you made these links, as a download cache does"
            raise PreliteError(outside, hint=hint)
        if (folder / relative).is_file():
            return folder / relative
    except OSError as error:
        raise PreliteError(f"cannot read the shard '{written}': {error.strerror}") from None
    raise PreliteError(f"the shard '{written}' is missing", hint="copy the model's whole folder")


def _group(weights: list[_Weight], shards: list[Path]) -> list[Array]:
    """Decode a group's weights. Its shards are one run of bytes, which may be cut in a weight."""
    content, start, arrays = b"".join(map(read_file, shards)), 0, []
    for weight in weights:
        if (end := start + weight.size * weight.stored.itemsize) > len(content):
            raise _wrong_size(shards, f"end within the weight '{weight.name}'")
        if weight.dtype == "string":
            array, end = _strings(content, start, weight.size)
        else:
            array = _decoded(np.frombuffer(content, weight.stored, weight.size, start), weight)
        arrays.append(array.reshape(weight.shape))
        start = end
    if start != len(content):  # The weights would be shifted, or those of another model.
        raise _wrong_size(shards, f"hold {len(content):,} bytes, and their weights {start:,}")
    return arrays


def _wrong_size(shards: list[Path], what: str) -> PreliteError:
    for shard in shards:
        check_downloaded(shard)
    names = ", ".join(each.name for each in shards[:3]) + ", ..." * (len(shards) > 3)
    hint = "copy them again as binary files, from where the JSON came"
    return PreliteError(f"the shards ({names}) {what}", hint=hint)


def _strings(content: bytes, start: int, count: int) -> tuple[Array, int]:
    strings = np.empty(count, object)
    for index in range(count):
        end = start + 4 + int.from_bytes(content[start : start + 4], "little")
        strings[index], start = content[start + 4 : end], end
        if start > len(content):
            break
    return strings, start


def _decoded(stored: Array, weight: _Weight) -> Array:
    """Convert a stored weight to its own type.

    As in TensorFlow.js, it is scaled in float64, and an integer's halves are rounded up.
    """
    with np.errstate(all="ignore"):
        if weight.scaling:
            stored = stored.astype(np.float64) * weight.scaling[0] + weight.scaling[1]
            stored = np.floor(stored + 0.5) if weight.dtype == "int32" else stored
        return stored.astype(weight.dtype)
