"""Checks on where a command is to write, made before it does any work."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from prelite.common.files import real_path, staging
from prelite.formats.recognition import SAVED_MODEL_FILES, saved_model_folder
from prelite_passes.errors import PreliteError, UsageError


def check_apart(inputs: Iterable[str | Path | None], outputs: Iterable[str | Path | None]) -> None:
    """Refuse an output that is one of the inputs, or lies in an input SavedModel."""
    targets = [Path(each) for each in outputs if each]
    for given in map(Path, filter(None, inputs)):
        real_path(given)
        source = saved_model_folder(given) or given
        if not (source.is_file() or any((source / name).exists() for name in SAVED_MODEL_FILES)):
            continue
        for target in targets:
            # `samefile` also sees through a file system that ignores case.
            real = real_path(target)
            if any(each.exists() and each.samefile(source) for each in (real, *real.parents)):
                raise PreliteError(
                    "the output would overwrite the input, or lie inside it",
                    str(target),
                    f"name a path outside {source}" if source.is_dir() else "name another file",
                )


def check_writable(targets: Mapping[str, Path | None]) -> None:
    """Refuse targets that cannot be written or are the same file.

    The keys name them in messages.
    """
    names: dict[Path, str] = {}
    for name, path in targets.items():
        if path is None or path.is_char_device() or path.is_fifo():
            continue
        if (first := names.setdefault(real_path(path), name)) != name:
            raise UsageError(f"{first} and {name} name the same file")
        if path.is_dir():
            raise PreliteError("cannot write: it is a folder", str(path), "name a file")
        with staging(path):
            pass
