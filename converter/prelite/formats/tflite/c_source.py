"""A TFLite file as C++ source, for a device that has no file system."""

import json
import math
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from prelite.common.files import read_file
from prelite.formats.tflite.reader import read_tflite
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl.signatures import entry_points, main_function
from prelite_passes.ir.tfl.tensors import default_shape, numpy_type
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.tflite.summary import variable_names

SUFFIXES = (".cc", ".cpp")

_MARK = "// Written by prelite."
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


def is_c(path: Path) -> bool:
    return path.suffix in SUFFIXES


def companion(path: Path) -> Path:
    """The file that is written beside the one that the user has named."""
    return path.with_suffix(".h")


def check_header(path: Path) -> None:
    """`path` is not the file that the user named, so it is replaced only if it is ours."""
    if path.is_file() and not read_file(path).removeprefix(BOM_UTF8).startswith(_MARK.encode()):
        hint = "move it away, or give the output another name"
        raise PreliteError("prelite did not write this header, and keeps it", str(path), hint)


def c_files(
    path: Path, content: bytes, micro: Micro | None, states: Collection[str] = ()
) -> dict[Path, bytes]:
    """The header and the source. `states` names the outputs that feed the input of their name."""
    name = "g_" + _identifier(path.stem)
    module = read_tflite(content)
    declaration = f"alignas(16) extern const unsigned char {name}_data[{len(content)}]"
    header = [
        _MARK,
        "#pragma once",
        "",
        f"{declaration};",
        f"constexpr unsigned int {name}_size = {len(content)};",
        f"constexpr int {name}_variable_count = {len(variable_names(module))};",
        *_ports(name, module, states),
    ]
    if micro:
        header += [
            "",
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
        _MARK,
        f"{declaration} = {{",
        *(f"  0x{row.hex(',').replace(',', ', 0x')}," for row in rows),
        "};",
    ]
    files = {path.with_suffix(".h"): header, path: source}
    return {file: "\n".join([*lines, ""]).encode() for file, lines in files.items()}


def _ports(name: str, module: Module, states: Collection[str]) -> Iterator[str]:
    """Those of the first subgraph, which is the one that an interpreter's indices refer to."""
    main = main_function(module)
    if not (entry := next((e for e in entry_points(module).values() if e.function is main), None)):
        return
    indices: dict[str, dict[str, int]] = {}
    for side, positions, values in [
        ("input", entry.input_positions, entry.inputs),
        ("output", entry.output_positions, entry.outputs),
    ]:
        indices[side] = own = dict(sorted(positions.items(), key=lambda pair: pair[1]))
        for key, identifier in _identifiers(own).items():
            encoding = Encoding.of_value(values[key])
            scale, zero = (encoding.scale, encoding.zero_point) if encoding else (0.0, 0)
            prefix = f"{name}_{side}_{identifier}"
            yield "" if identifier == key else f"\n// {json.dumps(key)}"
            yield f"constexpr int {prefix}_index = {own[key]};"
            yield f"constexpr float {prefix}_scale = {scale:#.9g}f;"
            yield f"constexpr int {prefix}_zero_point = {zero};"
    if fed := [key for key in indices["input"] if key in states]:
        yield "\n// After each call, these outputs hold what these inputs need in the next."
        yield f"constexpr int {name}_state_count = {len(fed)};"
        for side in "output", "input":
            listed = ", ".join(str(indices[side][key]) for key in fed)
            yield f"constexpr int {name}_state_{side}s[] = {{{listed}}};"
        held = [entry.inputs[key] for key in fed]
        size = sum(math.prod(default_shape(each)) * numpy_type(each).itemsize for each in held)
        yield f"constexpr unsigned int {name}_state_size = {size};"


def _identifier(text: str) -> str:
    """C++ reserves names with two underscores in a row."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")


def _identifiers(names: Collection[str]) -> dict[str, str]:
    """A different one for each. A name that will do as it is keeps itself."""
    taken = Names(name for name in names if _identifier(name) == name)
    return {
        name: name
        if name and _identifier(name) == name
        else taken.fresh(_identifier(name) or "port")
        for name in names
    }
