"""The names of files that a compiler takes for C or C++."""

from pathlib import Path

from prelite_passes.errors import UsageError

HEADERS = {".h": ".c", ".hh": ".cc", ".hpp": ".cpp"}
COMPANIONS = dict.fromkeys((".c", ".cc", ".cpp", ".cxx"), ".h") | HEADERS
"""Maps the suffix of the file that the user names to that of the other file of the pair."""


def refuse_c_name(path: Path) -> None:
    """Refuse an output named like a C file, for a command that cannot write a model as C."""
    if path.suffix.lower() in COMPANIONS:
        hint = "write a .tflite file, and give that to `prelite convert` with this output"
        raise UsageError(f"only `prelite convert` writes C, which {path.name} should be", hint=hint)
