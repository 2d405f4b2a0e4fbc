"""A TFLite file as C++ source, for a device that has no file system."""

import re
from dataclasses import dataclass
from pathlib import Path

SUFFIXES = (".cc", ".cpp")

_BYTES_PER_LINE = 16
_IRREGULAR = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}


@dataclass(frozen=True)
class Micro:
    arena_size: int
    ops: list[str]


def resolver_method(op: str) -> str:
    """The method of `MicroMutableOpResolver` that registers a builtin op."""
    return "Add" + _IRREGULAR.get(op, op.title().replace("_", ""))


def c_files(path: Path, content: bytes, micro: Micro | None) -> dict[Path, bytes]:
    """The header and the source. No name from the model appears in either."""
    name = "g_" + re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")
    declaration = f"alignas(16) extern const unsigned char {name}_data[{len(content)}]"
    header = [
        "// Written by prelite.",
        "#pragma once",
        "",
        f"{declaration};",
        f"constexpr unsigned int {name}_size = {len(content)};",
    ]
    if micro:
        header += [
            f"constexpr unsigned int {name}_arena_size = {micro.arena_size};",
            f"constexpr unsigned int {name}_op_count = {len(micro.ops)};",
            "",
            "template <typename Resolver>",
            f"void {name}_add_ops(Resolver& resolver) {{",
            *(f"  resolver.{resolver_method(op)}();" for op in micro.ops),
            "}",
        ]
    rows = (content[at : at + _BYTES_PER_LINE] for at in range(0, len(content), _BYTES_PER_LINE))
    source = [
        "// Written by prelite.",
        f"{declaration} = {{",
        *(f"  0x{row.hex(',').replace(',', ', 0x')}," for row in rows),
        "};",
    ]
    files = {path.with_suffix(".h"): header, path: source}
    return {file: "\n".join([*lines, ""]).encode() for file, lines in files.items()}
