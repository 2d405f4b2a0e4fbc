"""A TFLite file as C or C++ source, for a device that has no file system."""

import json
import math
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from prelite.common.files import read_file
from prelite.formats.c_names import COMPANIONS, HEADERS
from prelite.formats.tflite.reader import read_tflite
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl.signatures import entry_points, main_function
from prelite_passes.ir.tfl.tensors import default_shape, numpy_type
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.tflite.summary import variable_names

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
    return path.suffix.lower() in COMPANIONS


def companion(path: Path) -> Path:
    """The file that is written beside the one that the user has named."""
    return path.with_suffix(COMPANIONS[path.suffix.lower()])


def check_header(path: Path) -> None:
    """Refuse to replace a companion file that prelite did not write.

    The user has named only the other file of the pair.
    """
    if path.is_file() and not read_file(path).removeprefix(BOM_UTF8).startswith(_MARK.encode()):
        hint = "move it away, or give the output another name"
        raise PreliteError("prelite did not write this file, and keeps it", str(path), hint)


def c_files(
    path: Path, content: bytes, micro: Micro | None, states: Collection[str] = ()
) -> dict[Path, bytes]:
    """The header and the source. `states` names the outputs that feed the input of their name."""
    name, other = "g_" + _identifier(path.stem), companion(path)
    header_path, source_path = (path, other) if path.suffix.lower() in HEADERS else (other, path)
    is_plain_c = source_path.suffix.lower() == ".c"
    constant = _c_constant if is_plain_c else _cpp_constant
    module, array = read_tflite(content), f"const unsigned char {name}_data[{len(content)}]"
    constants = [
        constant("unsigned int", f"{name}_size", len(content)),
        constant("int", f"{name}_variable_count", len(variable_names(module))),
        *_ports(name, module, states, constant),
    ]
    add_ops = []
    if micro:
        constants += [
            "",
            constant("unsigned int", f"{name}_arena_size", micro.arena_size),
            constant("unsigned int", f"{name}_op_count", len(micro.ops)),
            "",
        ]
        add_ops = [
            "template <typename Resolver>",
            f"void {name}_add_ops(Resolver& resolver) {{",
            *(f"  resolver.{resolver_method(op)}();" for op in micro.ops),
            "}",
        ]
    if is_plain_c:
        declaration = [*_only_in_cpp('extern "C" {'), f"extern {array};", *_only_in_cpp("}")]
        guard = [f"#ifndef {name}_h", f"#define {name}_h", ""]
        header = [*guard, *declaration, *constants, *_only_in_cpp(*add_ops), "#endif"]
        definition = ["#include <stdalign.h>", *declaration, f"alignas(16) {array} = {{"]
    else:
        header = ["#pragma once", "", f"alignas(16) extern {array};", *constants, *add_ops]
        definition = [f"alignas(16) extern {array} = {{"]
    rows = (content[at : at + _BYTES_PER_LINE] for at in range(0, len(content), _BYTES_PER_LINE))
    source = [*definition, *(f"  0x{row.hex(',').replace(',', ', 0x')}," for row in rows), "};"]
    files = {header_path: header, source_path: source}
    return {file: "\n".join([_MARK, *lines, ""]).encode() for file, lines in files.items()}


def _cpp_constant(type: str, name: str, value: object) -> str:
    return f"constexpr {type} {name} = {value};"


def _c_constant(type: str, name: str, value: object) -> str:
    """Declare a constant in C.

    An integer becomes an enumerator, which can be the size of an array, as a constant variable
    cannot.
    """
    if isinstance(value, int):
        return f"enum {{ {name} = {value} }};"
    return f"static const {type} {name} = {value};"


def _only_in_cpp(*lines: str) -> list[str]:
    return ["#ifdef __cplusplus", *lines, "#endif"] if lines else []


def _ports(
    name: str, module: Module, states: Collection[str], constant: Callable[[str, str, object], str]
) -> Iterator[str]:
    """Yield the lines that declare the index, scale and zero point of each port.

    They describe the first subgraph, which is the one that an interpreter's indices refer to.
    """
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
            yield constant("int", f"{prefix}_index", own[key])
            yield constant("float", f"{prefix}_scale", f"{scale:#.9g}f")
            yield constant("int", f"{prefix}_zero_point", zero)
    if fed := [key for key in indices["input"] if key in states]:
        yield "\n// After each call, these outputs hold what these inputs need in the next."
        yield constant("int", f"{name}_state_count", len(fed))
        for side in "output", "input":
            listed = ", ".join(str(indices[side][key]) for key in fed)
            yield constant("int", f"{name}_state_{side}s[]", f"{{{listed}}}")
        held = [entry.inputs[key] for key in fed]
        size = sum(math.prod(default_shape(each)) * numpy_type(each).itemsize for each in held)
        yield constant("unsigned int", f"{name}_state_size", size)


def _identifier(text: str) -> str:
    """Turn text into an identifier.

    It never has two underscores in a row, as C++ reserves those.
    """
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")


def _identifiers(names: Collection[str]) -> dict[str, str]:
    """Map each name to a different identifier. A name that is already a valid one keeps it."""
    taken = Names(name for name in names if _identifier(name) == name)
    return {
        name: name
        if name and _identifier(name) == name
        else taken.fresh(_identifier(name) or "port")
        for name in names
    }
