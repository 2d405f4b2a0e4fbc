"""Samples to calibrate or verify with: read, checked against the inputs, and cut into calls."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prelite.common.calls import Call, Tensors
from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError

Data = str | os.PathLike[str] | Mapping[str, ArrayLike] | NDArray[Any]

_LONE = "arr_0"  # What `np.savez` calls an array that is given no name.
_FORMAT = "save arrays with np.savez, one per input, whose first axis counts samples"


def read_arrays(data: Data) -> Tensors:
    """All that can be checked without the model is checked here."""
    where = str(data) if isinstance(data, str | os.PathLike) else ""
    label = "the data"
    try:
        loaded = np.load(where, allow_pickle=False) if where else data
        named = loaded if isinstance(loaded, Mapping) else {_LONE: loaded}
        arrays = {}
        for name in named:
            label = _label(name)
            arrays[name] = np.asarray(named[name])
    except OSError as error:
        raise PreliteError(f"cannot read the data: {error.strerror}", where, _FORMAT) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        message = f"{label} is pickled, damaged or not plain arrays"
        raise PreliteError(message, where, _FORMAT) from None
    if not arrays:
        raise PreliteError("the data holds no array", where, _FORMAT)
    for name, array in arrays.items():
        if array.dtype.kind not in "biufSU":
            message = f"{_label(name)} holds {array.dtype}, not numbers or text"
            raise PreliteError(message, where, _FORMAT)
        if not array.ndim or not array.size:
            raise PreliteError(f"{_label(name)} holds no samples", where, _FORMAT)
        if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
            message = f"{_label(name)} holds NaN or infinity"
            raise PreliteError(message, where, "every value must be finite")
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f"'{name}' has {len(array)}" for name, array in arrays.items())
        raise PreliteError(f"the arrays differ in their number of samples: {counts}", where)
    return arrays


@dataclass(frozen=True)
class Samples:
    """Iterates over lists of calls, each list from a fresh state, without copying the data."""

    arrays: Tensors
    signatures: Mapping[str, Mapping[str, InputSpec]]

    @staticmethod
    def fit(arrays: Tensors, signatures: Mapping[str, Mapping[str, InputSpec]]) -> "Samples":
        wanted = sorted({name for specs in signatures.values() for name in specs})
        if len(wanted) == 1 and list(arrays) == [_LONE]:
            arrays = {wanted[0]: arrays[_LONE]}
        if sorted(arrays) != wanted:
            given = ", ".join(map(_label, arrays))
            hint = f"expected one array for each input: {', '.join(wanted)}"
            raise PreliteError(f"the data does not name the inputs: it has {given}", hint=hint)
        for specs in signatures.values():
            for name, spec in specs.items():
                _check(name, arrays[name], spec)
        return Samples(arrays, signatures)

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __iter__(self) -> Iterator[list[Call]]:
        for signature in self.signatures:
            yield from ([self._call(signature, start)] for start in self._starts(signature))

    def spread(self, count: int) -> dict[str, list[Call]]:
        """Up to `count` calls of each signature from all over the data, which may be sorted."""
        return {signature: self._spread(signature, count) for signature in self.signatures}

    def _spread(self, signature: str, count: int) -> list[Call]:
        starts = self._starts(signature)
        places = np.linspace(0, len(starts) - 1, min(count, len(starts)), dtype=int)
        return [self._call(signature, starts[place]) for place in places]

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
            inputs[name] = np.array(values, spec.dtype, order="C")
        return Call(signature, inputs)


def _batch(array: NDArray[Any], spec: InputSpec) -> int:
    """How many samples make one input; 0 if each has the batch axis already."""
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
    return "an unnamed array" if name == _LONE else f"'{name}'"
