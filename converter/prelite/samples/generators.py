"""Data as an iterable that yields one call's inputs at a time, with or without its signature."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from heapq import merge
from typing import Any

import numpy as np

from prelite.common.calls import Tensors
from prelite.common.lazy import mapped
from prelite.samples.arrays import type_fault
from prelite.samples.storage import Spool
from prelite.samples.tables import (
    FORMAT_HINT,
    UNNAMED,
    Specs,
    Stored,
    Table,
    keys_for,
    label,
    no_samples_for,
    numbered,
    unused,
)
from prelite_passes.errors import PreliteError


class Generated(Stored):
    """The samples of an iterable, kept in a temporary file since a generator can run only once."""

    def __init__(self, source: Any) -> None:
        self._spool = Spool()
        self._numbers: dict[str | None, array[int]] = defaultdict(lambda: array("q"))
        """The samples of each signature. Those under None are for every signature."""
        self._keys: dict[str, None] = {}
        try:
            for item in source() if callable(source) else source:
                signature, inputs = item if is_pair(item) else (None, item)
                self._spool.append(sample := _arrays(inputs))
                self._numbers[signature].append(len(self._spool) - 1)
                self._keys |= dict.fromkeys(sample)
        except PreliteError as error:
            raise PreliteError(error.message, numbered(len(self._spool)), error.hint) from None
        except Exception as error:  # The generator is the user's code, and may raise anything.
            message = f"the data's generator raised {type(error).__name__}: {error}"
            raise PreliteError(message, numbered(len(self._spool))) from error
        if not self._numbers:
            raise PreliteError("the data holds no samples")

    def table(self, names: Sequence[str], specs: Specs, sample_rate: int | None) -> Table:
        numbers = array("q", merge(*(self._numbers.get(name, ()) for name in (None, *names))))
        if not numbers:
            raise no_samples_for(names[0], list(filter(None, self._numbers)))

        def sample(number: int) -> Tensors:
            arrays = self._spool[number]
            return {name: arrays[key] for name, key in keys_for(arrays, list(specs)).items()}

        return Table(mapped(sample, numbers), lambda at: numbered(numbers[at]), fills_batches=False)

    def ignored(self, signatures: Mapping[str, Specs]) -> list[str]:
        others = [name for name in self._numbers if name and name not in signatures]
        if others:  # Their inputs need no mention of their own.
            return [f"the samples for the signature '{name}' are ignored" for name in others]
        return unused(self._keys, signatures)

    def scalars(self) -> Collection[str]:
        firsts = (self._spool[numbers[0]] for numbers in self._numbers.values())
        return {name for sample in firsts for name, values in sample.items() if not values.ndim}


def is_pair(item: Any) -> bool:
    """Whether this is `(signature, inputs)`, as TFLite's converter takes it."""
    if not (isinstance(item, list | tuple) and len(item) == 2 and type(item[0]) is str):
        return False
    return isinstance(item[1], Mapping | list | tuple) or hasattr(item[1], "shape")


def _arrays(inputs: Any) -> Tensors:
    """Name a sample's arrays. A sequence gives the inputs in order, as in TFLite's converter."""
    if isinstance(inputs, list | tuple) and all(hasattr(each, "shape") for each in inputs):
        inputs = {f"arr_{position}": each for position, each in enumerate(inputs)}
    named = inputs if isinstance(inputs, Mapping) else {UNNAMED: inputs}
    if not (arrays := {str(key): np.asarray(value) for key, value in named.items()}):
        raise PreliteError("the data holds no array", hint=FORMAT_HINT)
    for key, values in arrays.items():
        if fault := type_fault(values.dtype) or ("" if values.size else "holds no values"):
            raise PreliteError(f"{label(key)} {fault}", hint=FORMAT_HINT)
    return arrays
