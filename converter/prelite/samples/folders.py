"""Data as a folder of pictures or of WAV files."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from prelite.common.lazy import mapped
from prelite.samples import pictures, sounds
from prelite.samples.storage import Spool
from prelite.samples.tables import FORMAT_HINT, Specs, Stored, Table, numbered
from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError
from prelite_passes.ir.types import shape_text

SUFFIXES = (*pictures.SUFFIXES, ".wav")
_UNREAD_SUFFIXES = ".heic", ".heif", ".avif", ".dng", ".mp3", ".m4a", ".flac", ".ogg", ".aac"
"""The formats that are not read.

The user will have meant such files as samples, so leaving them out gets a warning.
"""

_Decoded = Iterator[tuple[Path, NDArray[Any]]]


@dataclass(frozen=True)
class Folder(Stored):
    path: Path
    files: Sequence[Path]
    unread: Mapping[str, int]
    """By suffix, how many pictures or sounds are in a format that is not read."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """List the files below a folder, in the order of their paths. One file will do too."""
        found = sorted(_files_below(path), key=lambda each: each.parts) if path.is_dir() else [path]
        suffixes = Counter(each.suffix.lower() for each in found)
        files = [each for each in found if each.suffix.lower() in SUFFIXES]
        if not files:
            others = ", ".join(suffix or "no suffix" for suffix, _ in suffixes.most_common(3))
            message = f"the folder holds no pictures or WAV files{others and f', only {others}'}"
            raise PreliteError(message, str(path), f"give such files, or {FORMAT_HINT}")
        if 0 < suffixes[".wav"] < len(files):
            message = "the folder holds both pictures and WAV files"
            raise PreliteError(message, str(path), "give a folder with one kind")
        return cls(path, files, {key: n for key, n in suffixes.items() if key in _UNREAD_SUFFIXES})

    @property
    def _is_pictures(self) -> bool:
        return self.files[0].suffix.lower() != ".wav"

    def table(self, names: Sequence[str], specs: Specs, sample_rate: int | None) -> Table:
        """Decode the files once, into a temporary file, and return them as a table."""
        if len(specs) != 1:
            raise PreliteError(
                f"a folder gives one input, and the signature '{names[0]}' has "
                f"{len(specs)}: {', '.join(specs)}",
                str(self.path),
                FORMAT_HINT,
            )
        (name, spec), spool, origins = *specs.items(), Spool(), list[Path]()
        decoded = (
            self._pictures(name, spec)
            if self._is_pictures
            else self._clips(name, spec, sample_rate)
        )
        for path, values in decoded:
            spool.append({name: values})
            origins.append(path)
        return Table(
            mapped(spool.__getitem__, range(len(spool))),
            lambda number: f"{numbered(number)} ({origins[number]})",
            is_pictures=self._is_pictures,
        )

    def ignored(self, signatures: Mapping[str, Specs]) -> list[str]:
        return [
            f"{suffix} files are not read, and the folder has {count}"
            for suffix, count in self.unread.items()
        ]

    def _pictures(self, name: str, spec: InputSpec) -> _Decoded:
        if not (layout := pictures.layout_of(spec)):
            raise self._misfit(name, spec, "pictures, of 1, 3 or 4 channels")
        for path in self.files:
            yield path, (pixels := pictures.decode(path, layout))
            layout = pictures.with_sizes_of(layout, pixels) if layout.batch > 1 else layout

    def _clips(self, name: str, spec: InputSpec, sample_rate: int | None) -> _Decoded:
        if not (layout := sounds.layout_of(spec)):
            raise self._misfit(name, spec, "a waveform")
        sounds.check_rates(self.files, sample_rate)
        length = layout.length
        for path in self.files:
            for clip in sounds.clips(path, layout, length):
                yield path, clip
                length = clip.shape[layout.time_axis] if layout.batch > 1 else length

    def _misfit(self, name: str, spec: InputSpec, kind: str) -> PreliteError:
        dtype = "text" if spec.dtype.kind == "O" else spec.dtype
        return PreliteError(
            f"the input '{name}' is {dtype} {shape_text(spec.shape)}, which does not take {kind}",
            str(self.path),
            "prepare the samples as the model's application does, and save them with np.savez",
        )


def _files_below(top: Path) -> Iterator[Path]:
    """Yield the files below a folder, except hidden ones and those in hidden folders.

    A link to a folder is followed once.
    """

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, subfolders, names in os.walk(top, onerror=fail, followlinks=True):
        is_new = (real := Path(folder).resolve()) not in seen
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if is_new and name[0] != ".")
        yield from (Path(folder, name) for name in names if is_new and name[0] != ".")
