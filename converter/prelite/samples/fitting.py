"""This module reads the user's samples, checks them, and turns them into calls."""

import os
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prelite.common.calls import Call, Tensors
from prelite.common.lazy import mapped
from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError

Data = (
    str | os.PathLike[str] | Mapping[str, ArrayLike] | Iterable[Any] | Callable[[], Iterable[Any]]
)
"""Samples are a file, arrays whose first axis counts samples, or an iterable of inputs."""

_UNNAMED = "arr_0"  # `np.savez` gives this name to an unnamed array.
_FORMAT_HINT = "save arrays with np.savez, one per input, whose first axis counts samples"


class Spool:
    """Stores a generator's samples in a temporary file, because a generator can run only once."""

    def __init__(self, source: Any) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._entries: list[tuple[int, tuple[str, ...]]] = []
        try:
            for item in source() if callable(source) else source:
                arrays = _checked(
                    {key: np.asarray(value)[None] for key, value in _named(item).items()}
                )
                self._entries.append((self._file.tell(), tuple(arrays)))
                for array in arrays.values():
                    np.save(self._file, array, allow_pickle=False)
        except PreliteError as error:
            raise PreliteError(error.message, f"sample {len(self)}", error.hint) from None
        except Exception as error:  # The generator is the user's code, and may raise anything.
            message = f"the data's generator raised {type(error).__name__}: {error}"
            raise PreliteError(message, f"sample {len(self)}") from error
        if not self._entries:
            raise PreliteError("the data holds no samples")

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, number: int) -> Tensors:
        """Return one sample, as arrays whose first axis has length 1."""
        start, names = self._entries[number]
        with self._lock:
            self._file.seek(start)
            return {name: np.load(self._file, allow_pickle=False) for name in names}


def _named(item: Any) -> Mapping[str, Any]:
    """Name a sample's arrays. A sequence gives the inputs in order, as in TFLite's converter."""
    if isinstance(item, list | tuple) and all(hasattr(each, "shape") for each in item):
        return {f"arr_{position}": each for position, each in enumerate(item)}
    return item if isinstance(item, Mapping) else {_UNNAMED: item}


Stored = Tensors | Spool


def read_arrays(data: Data) -> Stored:
    """Read the data, and make every check that does not need the model."""
    is_plain_list = isinstance(data, list | tuple) and not (
        data and isinstance(data[0], Mapping | np.ndarray | tuple)
    )
    if not (
        is_plain_list or isinstance(data, str | os.PathLike | Mapping) or hasattr(data, "__array__")
    ):
        return Spool(data)
    where = str(data) if isinstance(data, str | os.PathLike) else ""
    label = "the data"
    try:
        loaded = np.load(where, allow_pickle=False) if where else data
        named = loaded if isinstance(loaded, Mapping) else {_UNNAMED: loaded}
        arrays = {}
        for name in named:
            label = _label(name)
            arrays[name] = np.asarray(named[name])
    except OSError as error:
        raise PreliteError(f"cannot read the data: {error.strerror}", where, _FORMAT_HINT) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        message = f"{label} is pickled, damaged or not plain arrays"
        raise PreliteError(message, where, _FORMAT_HINT) from None
    return _checked(arrays, where)


def _checked(arrays: Tensors, where: str = "") -> Tensors:
    if not arrays:
        raise PreliteError("the data holds no array", where, _FORMAT_HINT)
    for name, array in arrays.items():
        if array.dtype.kind not in "biufSU":
            message = f"{_label(name)} holds {array.dtype}, not numbers or text"
            raise PreliteError(message, where, _FORMAT_HINT)
        if not array.ndim or not array.size:
            raise PreliteError(f"{_label(name)} holds no samples", where, _FORMAT_HINT)
        if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
            first = next(n for n, row in enumerate(array) if not np.isfinite(row).all())
            position = f" in sample {first}" if len(array) > 1 else ""
            message = f"{_label(name)} holds NaN or infinity{position}"
            raise PreliteError(message, where, "every value must be finite")
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"'{name}' has {len(array)}" for name, array in arrays.items())
        raise PreliteError(f"the arrays differ in their number of samples: {counts}", where)
    return arrays


@dataclass(frozen=True)
class _ArraySamples:
    """Samples that are held in arrays, which are not copied."""

    arrays: Tensors
    signatures: Mapping[str, Mapping[str, InputSpec]]

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def calls(self) -> dict[str, Sequence[Call]]:
        """Return the calls of each signature. Each is made when it is asked for."""
        return {k: mapped(partial(self._call, k), self._starts(k)) for k in self.signatures}

    def constant_inputs(self) -> list[str]:
        """List the inputs that have the same value in every sample."""
        return [
            name
            for name, rows in self.arrays.items()
            if all((row == rows[0]).all() for row in rows)
        ]

    def _starts(self, signature: str) -> range:
        specs = self.signatures[signature]
        sizes = (_batch(self.arrays[name], spec) or 1 for name, spec in specs.items())
        return range(0, len(self), min(sizes, default=len(self)))

    def _call(self, signature: str, start: int) -> Call:
        inputs = {}
        for name, spec in self.signatures[signature].items():
            array = self.arrays[name]
            batch = _batch(array, spec)
            rows = np.arange(start, start + batch) % len(array) if batch else start
            values = np.char.encode(array[rows]) if array.dtype.kind == "U" else array[rows]
            if spec.encoding and array.dtype == spec.encoding.dtype:  # These are the port's own.
                values = spec.encoding.quantization.dequantize(values)
            inputs[name] = np.array(values, spec.dtype, order="C")
        return Call(signature, inputs)


@dataclass(frozen=True)
class _SpooledSamples:
    """Samples that are held in a spool, and may differ in shape. It works like `_ArraySamples`."""

    spool: Spool
    signatures: Mapping[str, Mapping[str, InputSpec]]

    def __len__(self) -> int:
        return len(self.spool)

    def calls(self) -> dict[str, Sequence[Call]]:
        return {k: mapped(partial(self._call, k), range(len(self))) for k in self.signatures}

    def _call(self, signature: str, number: int) -> Call:
        return self.sample(number).calls()[signature][0]

    def constant_inputs(self) -> list[str]:
        first, rest = self.sample(0).arrays, range(1, len(self))
        return [
            k
            for k in first
            if all(np.array_equal(first[k], self.sample(n).arrays[k]) for n in rest)
        ]

    def sample(self, number: int) -> _ArraySamples:
        try:
            return _fit(self.spool[number], self.signatures)
        except PreliteError as error:
            raise PreliteError(error.message, f"sample {number}", error.hint) from None


Samples = _ArraySamples | _SpooledSamples


def fit_samples(data: Stored, signatures: Mapping[str, Mapping[str, InputSpec]]) -> Samples:
    """Match the data to the signatures' inputs, or raise an error that says why it does not fit."""
    if not isinstance(data, Spool):
        return _fit(data, signatures)
    spooled = _SpooledSamples(data, signatures)
    for number in range(len(spooled)):
        spooled.sample(number)
    return spooled


def _fit(arrays: Tensors, signatures: Mapping[str, Mapping[str, InputSpec]]) -> _ArraySamples:
    wanted = list(dict.fromkeys(name for specs in signatures.values() for name in specs))
    if list(arrays) == [f"arr_{position}" for position in range(len(wanted))]:
        arrays = dict(zip(wanted, arrays.values(), strict=True))
    if sorted(arrays) != sorted(wanted):
        given = ", ".join(map(_label, arrays))
        hint = f"expected one array for each input: {', '.join(wanted)}"
        raise PreliteError(f"the data does not name the inputs: it has {given}", hint=hint)
    for specs in signatures.values():
        for name, spec in specs.items():
            _check(name, arrays[name], spec)
    return _ArraySamples(arrays, signatures)


def _batch(array: NDArray[Any], spec: InputSpec) -> int:
    """Return how many samples make one input, or 0 if each sample already has the batch axis."""
    if spec.shape is None:
        return 1
    return (spec.shape[0] or 1) if array.ndim == len(spec.shape) else 0


def _check(name: str, array: NDArray[Any], spec: InputSpec) -> None:
    if spec.shape is not None:
        wanted = spec.shape[1:] if _batch(array, spec) else spec.shape
        sizes = zip(wanted, array.shape[1:], strict=False)
        if len(wanted) != array.ndim - 1 or any(want not in (None, got) for want, got in sizes):
            forms = dict.fromkeys(
                ", ".join(["samples", *(str(size or "any") for size in shape)])
                for shape in (spec.shape[1:], spec.shape)
            )
            raise PreliteError(
                f"the data for '{name}' has shape {list(array.shape)}",
                hint=f"expected {' or '.join(f'[{form}]' for form in forms)}",
            )
    is_text = array.dtype.kind in "SU"
    if is_text != (spec.dtype.kind == "O") or (
        array.dtype.kind == "f" and spec.dtype.kind in "biu"
    ):
        message = f"the data for '{name}' is {array.dtype}"
        raise PreliteError(
            message, hint=f"the input takes {'text' if spec.dtype.kind == 'O' else spec.dtype}"
        )
    if spec.dtype.kind in "iuf":
        limits = np.finfo(spec.dtype) if spec.dtype.kind == "f" else np.iinfo(spec.dtype)
        low, high = (0, spec.index_limit - 1) if spec.index_limit else (limits.min, limits.max)
        if float(array.min()) < float(low) or float(array.max()) > float(high):
            message = f"the data for '{name}' is out of range"
            raise PreliteError(message, hint=f"expected values from {low} to {high}")


def _label(name: str) -> str:
    return "an unnamed array" if name == _UNNAMED else f"'{name}'"
