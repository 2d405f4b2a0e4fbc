"""Telling which kind of data the user has given, and opening it."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from prelite.samples.arrays import Arrays
from prelite.samples.folders import SUFFIXES, Folder
from prelite.samples.generators import Generated, is_pair
from prelite.samples.tables import Stored
from prelite_passes.errors import PreliteError

Data = (
    str
    | os.PathLike[str]
    | Mapping[str, ArrayLike | Mapping[str, ArrayLike]]
    | Iterable[Any]
    | Callable[[], Iterable[Any]]
)
"""Samples are a file, a folder, arrays whose first axis counts them, or an iterable of inputs."""


def read_arrays(data: Data) -> Stored:
    """Open the data, and make the checks that do not need the model."""
    if isinstance(data, str | os.PathLike):
        return _read_path(Path(data))
    is_plain_list = isinstance(data, list | tuple) and not (
        data and (isinstance(data[0], Mapping | np.ndarray | tuple) or is_pair(data[0]))
    )
    if is_plain_list or isinstance(data, Mapping) or hasattr(data, "__array__"):
        return Arrays.of(data)
    return Generated(data)


def _read_path(path: Path) -> Stored:
    try:
        is_media = path.is_dir() or (path.suffix.lower() in SUFFIXES and path.exists())
        return Folder.read(path) if is_media else Arrays.read(path)
    except OSError as error:
        where = str(error.filename or path)
        raise PreliteError(f"cannot read the data: {error.strerror}", where) from None
