"""Decoding WAV files into the layout that an input has."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError

_FULL_SCALE = 32768
"""A 16-bit value of this size stands for 1."""


@dataclass(frozen=True)
class Layout:
    """How an input holds one clip."""

    shape: tuple[int | None, ...]
    time_axis: int
    batch: int
    is_16_bits: bool
    """Whether the model takes 16-bit values, and not -1 to 1."""

    @property
    def length(self) -> int | None:
        return self.shape[self.time_axis]

    @property
    def channels(self) -> int:
        return math.prod(n or 1 for axis, n in enumerate(self.shape) if axis != self.time_axis)


def layout_of(spec: InputSpec) -> Layout | None:
    """Return how the input holds a clip, or None if it cannot hold one.

    It must have one long axis, and beside it at most a batch and two channels.
    """
    shape = spec.known_shape or ()
    is_long = [size is None or size > 2 for size in shape]
    has_batch = any(is_long[1:])
    own, own_is_long = shape[has_batch:], is_long[has_batch:]
    if own_is_long.count(True) != 1 or not (spec.dtype.kind == "f" or spec.dtype == np.int16):
        return None
    divides = math.isclose(spec.scale.deviation[0], _FULL_SCALE, rel_tol=1e-3)
    batch = (shape[0] or 1) if has_batch else 1
    layout = Layout(own, own_is_long.index(True), batch, divides or spec.dtype.kind == "i")
    return layout if layout.channels <= 2 else None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            if not sound.frames:
                raise PreliteError("the WAV file holds no sound", str(path))
            yield sound
    except OSError as error:
        raise PreliteError(f"cannot read the WAV file: {error.strerror}", str(path)) from None
    except soundfile.LibsndfileError as error:
        message = f"the WAV file is damaged, or in another format: {error.error_string}"
        raise PreliteError(message.rstrip("."), str(path)) from None


def check_rates(paths: Sequence[Path], wanted: int | None) -> None:
    """Refuse files whose sample rates differ from each other or from `wanted`.

    Resampling is the application's choice, so all files must have the model's rate.
    """
    source = "--sample-rate is" if wanted else f"{paths[0].name} has"
    for path in paths:
        with _opened(path) as sound:
            if sound.samplerate != (wanted := wanted or sound.samplerate):
                raise PreliteError(
                    f"the sample rate is {sound.samplerate} Hz, and {source} {wanted} Hz",
                    str(path),
                    "resample the files to the rate that the model was trained on",
                )


def clips(path: Path, layout: Layout, length: int | None) -> Iterator[NDArray[Any]]:
    """The file's whole clips of this length. A shorter file is one clip, padded with silence."""
    with _opened(path) as sound:
        if layout.channels == 2 and sound.channels > 2:
            message = f"the WAV file has {sound.channels} channels, and the model takes 2"
            raise PreliteError(message, str(path))
        length = length or sound.frames
        for _ in range(max(1, sound.frames // length)):
            frames = sound.read(length, "float32", always_2d=True, fill_value=0)
            frames = frames.mean(1, keepdims=True) if layout.channels == 1 else frames
            if layout.is_16_bits:
                frames = np.rint(frames * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)
            others = [size for axis, size in enumerate(layout.shape) if axis != layout.time_axis]
            frames = np.broadcast_to(frames, (length, layout.channels)).reshape(length, *others)
            yield np.moveaxis(frames, 0, layout.time_axis)
