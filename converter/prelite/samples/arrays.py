"""Data as arrays whose first axis counts samples: in memory, or in an `.npy` or `.npz` file."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, Self

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import NDArray

from prelite.common.lazy import mapped
from prelite.samples.storage import FileArray
from prelite.samples.tables import (
    FORMAT_HINT,
    UNNAMED,
    Specs,
    Stored,
    Table,
    keys_for,
    label,
    no_samples_for,
    unused,
)
from prelite_passes.errors import PreliteError

_Array = NDArray[Any] | FileArray
_DAMAGE = ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error, RuntimeError
_TABLE_SUFFIXES = ".csv", ".tsv", ".txt"


@dataclass(frozen=True)
class Arrays(Stored):
    """Data that is held as named arrays.

    A key is an input's name, or `SIGNATURE/INPUT` if the array is for one signature only.
    """

    arrays: Mapping[str, _Array]
    where: str = ""

    def __post_init__(self) -> None:
        if not self.arrays:
            raise PreliteError("the data holds no array", self.where, FORMAT_HINT)
        if all(map(self._fault, self.arrays)):  # Otherwise the faulty ones may be labels.
            self._check(list(self.arrays))

    @classmethod
    def of(cls, data: Any) -> Self:
        """Make the data from an array, a mapping of arrays, or a mapping of those by signature."""
        flat: dict[str, Any] = {}
        for key, each in data.items() if isinstance(data, Mapping) else [(UNNAMED, data)]:
            if isinstance(each, Mapping):
                flat |= {f"{key}/{name}": values for name, values in each.items()}
            else:
                flat[str(key)] = each
        for key, values in flat.items():
            try:
                flat[key] = np.asarray(values)
            except ValueError:
                hint = "samples that differ in shape can come from a generator"
                raise PreliteError(f"{label(key)} is not a plain array", hint=hint) from None
        return cls(flat)

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            start = file.read(len(MAGIC_PREFIX))
        if not start.startswith((MAGIC_PREFIX, b"PK")):
            raise _no_arrays(path, start)
        try:
            is_archive = start.startswith(b"PK")
            arrays = _unpacked(path) if is_archive else {UNNAMED: FileArray(path.open("rb"))}
        except _DAMAGE:
            raise PreliteError("the data is damaged", str(path), FORMAT_HINT) from None
        return cls(arrays, str(path))

    def table(self, names: Sequence[str], specs: Specs, sample_rate: int | None) -> Table:
        keys = self._keys(names, specs)
        self._check(list(keys.values()))
        arrays = {name: self.arrays[key] for name, key in keys.items()}
        count = next((each.shape[0] for each in arrays.values()), 1)
        return Table(
            mapped(lambda n: {k: np.asarray(a[n]) for k, a in arrays.items()}, range(count))
        )

    def ignored(self, signatures: Mapping[str, Specs]) -> list[str]:
        return unused(self.arrays, signatures)

    def scalars(self) -> Collection[str]:
        keys = [key for key, array in self.arrays.items() if len(array.shape) == 1]
        return {*keys, *(key.partition("/")[2] for key in keys)}

    def _own(self, signature: str) -> dict[str, str]:
        """The keys of the arrays that are for this signature only, by the rest of the key."""
        prefix = f"{signature}/"
        return {key.removeprefix(prefix): key for key in self.arrays if key.startswith(prefix)}

    def _keys(self, names: Sequence[str], specs: Specs) -> dict[str, str]:
        own = next(filter(None, map(self._own, names)), {})
        if not own and specs and all("/" in key and key not in specs for key in self.arrays):
            raise no_samples_for(names[0], dict.fromkeys(k.partition("/")[0] for k in self.arrays))
        visible = {key: key for key in self.arrays} | own
        return {name: visible[key] for name, key in keys_for(visible, list(specs)).items()}

    def _fault(self, key: str) -> str:
        array = self.arrays[key]
        if array.dtype.hasobject and self.where:
            return "is pickled"
        is_empty = not (array.shape and all(array.shape))
        return type_fault(array.dtype) or ("holds no samples" if is_empty else "")

    def _check(self, keys: Sequence[str]) -> None:
        for key in keys:
            if fault := self._fault(key):
                raise PreliteError(f"{label(key)} {fault}", self.where, FORMAT_HINT)
        if len({self.arrays[key].shape[0] for key in keys}) > 1:
            counts = ", ".join(f"'{key}' has {self.arrays[key].shape[0]}" for key in keys)
            message = f"the arrays differ in their number of samples: {counts}"
            raise PreliteError(message, self.where)


def type_fault(dtype: np.dtype[Any]) -> str:
    return "" if dtype.kind in "biufSU" else f"holds {dtype}, not numbers or text"


def _unpacked(path: Path) -> dict[str, FileArray]:
    """Open the arrays of an `.npz` file.

    Each is copied to a file of its own, since a compressed one has no random access.
    """
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        if archive.namelist() and not names:
            hint = f"unpack pictures or WAV files and give their folder, or {FORMAT_HINT}"
            raise PreliteError("the data is a ZIP archive with no array in it", str(path), hint)
        for name in names:
            with archive.open(name) as member:
                shutil.copyfileobj(member, file := tempfile.TemporaryFile())  # noqa: SIM115
            arrays[name.removesuffix(".npy")] = FileArray(file)
    return arrays


def _no_arrays(path: Path, start: bytes) -> PreliteError:
    """The error for a file that NumPy did not write."""
    hint = f"give a folder of pictures or WAV files, or {FORMAT_HINT}"
    if path.suffix.lower() in _TABLE_SUFFIXES:
        message = "the data is a CSV or text file, which does not say which columns are inputs"
        hint = "read those columns, for example with np.loadtxt, and save them with np.savez"
    elif start.startswith(b"\x80"):
        message, hint = "the data is pickled, and loading it could run code", FORMAT_HINT
    elif path.suffix.lower() in (".npy", ".npz"):
        message, hint = "the data is damaged", FORMAT_HINT
    else:
        message = "the data is not an .npy or .npz file"
    return PreliteError(message, str(path), hint)
