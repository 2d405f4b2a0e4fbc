"""Finding the files of a TensorFlow 1 checkpoint: its `.meta` graph, and its weights."""

import re
from dataclasses import dataclass
from pathlib import Path

from prelite.common.files import decode_text, read_file
from prelite.formats.recognition import SHARD, is_checkpoint_table, missing_part
from prelite_passes.errors import PreliteError

MAX_STATE_BYTES = 16 << 20
_STATE = "checkpoint"
"""The text file in which a saver names its latest checkpoint."""
_LATEST = re.compile(r'^[ \t]*model_checkpoint_path[ \t]*:[ \t]*"(.*)"', re.MULTILINE)
_ESCAPE = re.compile(rb"""\\([23][0-7]{2}|[\\"'])""")
_STEP = re.compile(r"-\d+$")
_OLD_SHARD = re.compile(r"-\d{5}-of-\d{5}$")


@dataclass(frozen=True)
class CheckpointFiles:
    meta_graph: Path
    stem: str
    """What the names of the weights' files start with. They lie in the graph's folder."""


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a file, the prefix or the folder of a checkpoint that may have a graph."""
    if path.is_dir():
        return bool(_meta_stems(path))
    if path.name.endswith(".meta"):
        return path.is_file()
    if not path.exists():
        is_part = any(Path(f"{path}{ending}").is_file() for ending in (".index", ".meta"))
    else:
        is_part = bool(path.name == _STATE or SHARD.fullmatch(path.name) or _is_table(path))
    return is_part and bool(_meta_stems(path.parent))


def checkpoint_files(path: Path) -> CheckpointFiles:
    """Find the graph and the weights of the checkpoint that `path` names.

    A saver may write the graph only once, so the step in the two names may differ.
    """
    folder = path if path.is_dir() else path.parent
    if path.is_dir() or path.name == _STATE:
        stem = _latest(folder)
    elif match := SHARD.fullmatch(path.name):
        stem = match["stem"]
    else:
        stem = _OLD_SHARD.sub("", re.sub(r"\.(meta|index)$", "", path.name))
    graphs = _meta_stems(folder)
    alike = [each for each in graphs if _STEP.sub("", each) == _STEP.sub("", stem)]
    if not alike:
        message = f"the checkpoint '{stem}' has no .meta file"
        raise PreliteError(message, str(folder), f"name one, such as {folder / graphs[-1]}.meta")
    meta_graph = folder / f"{stem if stem in alike else alike[0]}.meta"
    if not _weights(folder, stem) and (folder / _STATE).is_file():
        stem = latest if _STEP.sub("", latest := _latest(folder)) == stem else stem
    weights = _weights(folder, stem)
    is_old = weights is not None and not (folder / f"{stem}.index").exists()
    if not is_old and (missing := missing_part(folder, stem)):
        message = f"the graph's weights are missing: there is no {missing}"
        raise PreliteError(message, str(meta_graph), "copy all files of the checkpoint")
    return CheckpointFiles(meta_graph, weights or stem)


def _is_table(path: Path) -> bool:
    """Whether the file is a checkpoint's table, under a name that TensorFlow can find.

    A table of version 1 has no extension of its own, and a later index must end in `.index`.
    """
    is_old = Path(f"{_OLD_SHARD.sub('', str(path))}.meta").is_file()
    return (is_old or path.name.endswith(".index")) and is_checkpoint_table(path)


def _meta_stems(folder: Path) -> list[str]:
    files = (each for each in folder.glob("*.meta") if each.is_file())
    return sorted(each.name.removesuffix(".meta") for each in files)


def _weights(folder: Path, stem: str) -> str | None:
    """The prefix or, for the shards of version 1, the pattern that TensorFlow finds them by."""
    names = {each.name for each in folder.iterdir()}
    if f"{stem}.index" in names or (stem in names and is_checkpoint_table(folder / stem)):
        return stem
    has_shards = any(name != stem and _OLD_SHARD.sub("", name) == stem for name in names)
    return f"{stem}-?????-of-?????" if has_shards else None


def _latest(folder: Path) -> str:
    """Return the stem of the folder's latest checkpoint.

    Only the last part of the path in the state file counts, since the rest belongs to the machine
    that trained.
    """
    if not (state := folder / _STATE).is_file():
        if len(graphs := _meta_stems(folder)) == 1:
            return graphs[0]
        hint = f"name one, such as {folder / graphs[-1]}.meta"
        raise PreliteError("the folder holds several checkpoints", str(folder), hint)
    if state.stat().st_size > MAX_STATE_BYTES:
        raise PreliteError(f"the file has more than {MAX_STATE_BYTES:,} bytes", str(state))
    if not (match := _LATEST.search(decode_text(read_file(state), str(state)))):
        raise PreliteError("the file names no checkpoint", str(state), "name the .meta file")
    # Protobuf's parser is not used, since a Windows path that was typed by hand has single
    # backslashes.
    path = _ESCAPE.sub(_unescaped, match[1].encode()).decode(errors="replace")
    return re.split(r"[/\\]", path)[-1]


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 8)]) if len(match[1]) == 3 else match[1]
