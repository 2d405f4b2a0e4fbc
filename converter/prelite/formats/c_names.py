"""The names of files that a compiler takes for C or C++."""

from pathlib import Path

from prelite_passes.errors import UsageError

HEADERS = {".h": ".c", ".hh": ".cc", ".hpp": ".cpp"}
COMPANIONS = dict.fromkeys((".c", ".cc", ".cpp", ".cxx"), ".h") | HEADERS
"""By the suffix of the file that the user names, that of the other one of the pair."""


def refuse_c_name(path: Path) -> None:
    """For a command that writes a model, and cannot write it as C."""
    if path.suffix.lower() in COMPANIONS:
        hint = "write a .tflite file, and give that to `prelite convert` with this output"
        raise UsageError(f"only `prelite convert` writes C, which {path.name} should be", hint=hint)
