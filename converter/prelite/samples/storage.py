"""Samples that wait in a file, so that memory does not grow with their number."""

import math
import os
import tempfile
import threading
import weakref
from array import array
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from prelite.common.calls import Tensors


class FileArray:
    """An `.npy` file whose rows are read one by one. A memory map would keep each page it read."""

    def __init__(self, file: IO[bytes]) -> None:
        """Take over the file. Raises `ValueError` if it does not hold a whole array."""
        self._file, self._lock = file, threading.Lock()
        weakref.finalize(self, file.close)
        file.seek(0)
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, is_transposed, self.dtype = read_header(file)
        self._start, self._whole = file.tell(), None
        size = math.prod(self.shape) * self.dtype.itemsize
        if self.dtype.hasobject:
            return
        if min(self.shape, default=0) < 0 or file.seek(0, os.SEEK_END) < self._start + size:
            raise ValueError("the array is cut short")
        if is_transposed and size:  # Each row is spread over the whole file.
            self._whole = np.memmap(file, self.dtype, "r", self._start, self.shape, "F")

    def __getitem__(self, row: int) -> NDArray[Any]:
        if self._whole is not None:
            return np.array(self._whole[row])
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self._lock:
            self._file.seek(self._start + row * size)
            return np.ndarray(self.shape[1:], self.dtype, self._file.read(size))


class Spool:
    """Samples of any shapes, in a temporary file."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("q")

    def append(self, sample: Tensors) -> None:
        self._starts.append(self._file.seek(0, os.SEEK_END))
        for each in np.array(list(sample), str), *sample.values():
            np.save(self._file, each, allow_pickle=False)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Tensors:
        with self._lock:
            self._file.seek(self._starts[number])
            return {
                name: npy.read_array(self._file) for name in npy.read_array(self._file).tolist()
            }
