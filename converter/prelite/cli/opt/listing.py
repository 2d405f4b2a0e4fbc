"""The list of passes in `--help`. prelite's own are cached, since importing them all is slow."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

import platformdirs

from prelite_passes import registry
from prelite_passes.errors import PreliteError

if TYPE_CHECKING:
    from prelite_passes.pipeline import Pass


def pass_listing() -> str:
    rows = [*_built_in_rows(), *_rows(registry.external_passes().values())]
    entries = (
        fill(text, 100, initial_indent=f"{label:<27} ", subsequent_indent=" " * 28)
        for label, text in rows
    )
    head = "passes, each with options as --PASS='k=v k2=v2':"
    return "\n".join(
        [head, *entries, "Any other name is looked up among TensorFlow's MLIR passes."]
    )


def _rows(passes: Iterable[type["Pass"]]) -> Iterator[tuple[str, str]]:
    for step in passes:
        yield f"  --{step.name}", step.summary()
        for key, field in step.options().items():
            default = "" if field.default in (None, "") else f" (default: {field.default})"
            yield f"      {key}:", field.metadata.get("help", "") + default


def _built_in_rows() -> list[tuple[str, str]]:
    path = platformdirs.user_cache_path("prelite") / "passes.json"
    sources = [Path(__file__), *sorted(Path(registry.__file__).parent.rglob("*.py"))]
    stamp = [f"{source} {source.stat().st_mtime_ns}" for source in sources]
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(path.read_bytes())
        if stored["stamp"] == stamp:
            return [(str(label), str(text)) for label, text in stored["rows"]]
    from prelite.common.files import write_file

    rows = list(_rows(registry.built_in_passes().values()))
    with contextlib.suppress(OSError, PreliteError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, json.dumps({"stamp": stamp, "rows": rows}).encode())
    return rows
