"""Reproducers: an input followed by the pipeline that failed on it, in MLIR's resource syntax.

mlir-opt refuses keys that it does not know under `mlir_reproducer`, so ours have their own group.
After a GraphDef the same lines are comments.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent

from prelite.cli.opt.source import Source
from prelite.common.files import decode_text, write_file
from prelite.formats import io
from prelite.formats.graphdef.encoding import parse_binary, to_text
from prelite_passes.errors import PreliteError

VERSION = "1"

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_GROUP = rf'(?:mlir|prelite)_reproducer\s*:\s*\{{(?:{_STRING}|[^"{{}}])*\}}'
_RESOURCES = re.compile(rf"external_resources\s*:\s*\{{(?:\s*{_GROUP}\s*,?)+\s*\}}")
_ENTRY = re.compile(rf"(\w+)\s*:\s*({_STRING}|true|false)")
_COMMENTED = re.compile(r"^# \{-#\n(?:# .*\n)*?# #-\}\n?", re.MULTILINE)


@dataclass(frozen=True)
class Reproducer:
    source: Source
    pipeline: str
    allow_unregistered: bool = False

    def write(self, path: Path) -> None:
        source = self.source
        ours: dict[str, str | bool] = {"version": VERSION}
        if self.allow_unregistered:
            ours["allow_unregistered_dialect"] = True
        for key, names in (("feeds", source.feeds), ("fetches", source.fetches)):
            if names:
                ours[key] = json.dumps(names)
        content = source.content
        if source.format == io.SAVED_MODEL:  # No single file holds its variables and signatures.
            ours["saved_model"] = str(Path(source.file).resolve())
        elif source.format == "graphdef":
            content = to_text(parse_binary("GraphDef", content, source.file))
        theirs: dict[str, str | bool] = {
            "pipeline": f"builtin.module({self.pipeline})",
            "disable_threading": True,
            "verify_each": True,
        }
        groups = f"{_group('mlir_reproducer', theirs)},\n{_group('prelite_reproducer', ours)}"
        block = f"{{-#\n  external_resources: {{\n{indent(groups, '    ')}\n  }}\n#-}}\n"
        text, _ = _take_resources(decode_text(content, source.file))
        text = f"{text.rstrip()}\n\n{block if source.format == 'mlir' else indent(block, '# ')}"
        write_file(path, text.encode())

    @classmethod
    def read(cls, source: Source) -> "Reproducer":
        """Read a reproducer of prelite's or of mlir-opt's. Its content decides the format."""
        whole = decode_text(source.content, source.file)
        text, resources = _take_resources(whole)
        entries = {key: _unquote(value) for key, value in _ENTRY.findall(resources)}
        if (version := entries.get("version", VERSION)) != VERSION:
            message = f"this reproducer is of version {version}, and prelite reads {VERSION}"
            raise PreliteError(message, source.file, "upgrade prelite")
        if "pipeline" not in entries:
            hint = "--mlir-pass-pipeline-crash-reproducer=FILE writes one"
            raise PreliteError("not a reproducer: it holds no pipeline", source.file, hint)
        source = replace(
            source,
            format="pbtxt" if _COMMENTED.search(whole) else "mlir",
            content=text.encode(),
            feeds=source.feeds or _names(entries, "feeds", source.file),
            fetches=source.fetches or _names(entries, "fetches", source.file),
        )
        if folder := entries.get("saved_model"):
            source = replace(source, file=folder, format=io.SAVED_MODEL, content=b"")
        return cls(source, entries["pipeline"], entries.get("allow_unregistered_dialect") == "true")


def _take_resources(text: str) -> tuple[str, str]:
    """Split the text into the input and the reproducer's resources."""
    if match := _COMMENTED.search(text):
        return text[: match.start()] + text[match.end() :], match[0]
    if not (match := _RESOURCES.search(text)):
        return text, ""
    before, after = text[: match.start()].rstrip().removesuffix(","), text[match.end() :].lstrip()
    if before.endswith("{-#"):
        after = after.removeprefix(",")
        if after.startswith("#-}"):
            before, after = before.removesuffix("{-#"), after.removeprefix("#-}")
    return f"{before}\n{after}", match[0]


def _group(name: str, entries: Mapping[str, str | bool]) -> str:
    lines = ",\n".join(f"  {key}: {_quote(value)}" for key, value in entries.items())
    return f"{name}: {{\n{lines}\n}}"


def _quote(value: str | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    raw = value.encode(errors="surrogateescape")
    return '"' + re.sub(rb'[^ -~]|["\\]', lambda m: b"\\%02X" % m[0][0], raw).decode() + '"'


def _unquote(text: str) -> str:
    def character(match: re.Match[bytes]) -> bytes:
        if match[1]:
            return bytes([int(match[1], 16)])
        return {b"n": b"\n", b"t": b"\t"}.get(match[2], match[2])

    raw = text.removeprefix('"').removesuffix('"').encode()
    return re.sub(rb"\\(?:([0-9A-Fa-f]{2})|(.))", character, raw).decode(errors="surrogateescape")


def _names(entries: Mapping[str, str], key: str, file: str) -> list[str]:
    try:
        return [str(name) for name in json.loads(entries.get(key, "[]"))]
    except (ValueError, TypeError):
        raise PreliteError(f"the reproducer's '{key}' is not a list of names", file) from None
