"""VHLO, the versioned form in which StableHLO is stored, read as StableHLO.

StableHLO's own text has a custom syntax for each op. VHLO prints in MLIR's generic syntax, but
wraps each type and attribute in one of its own. With those unwrapped, the MLIR reader takes it.
"""

import re

from prelite.formats.mlir.text import read_mlir
from prelite.formats.mlir.text.strings import STRING
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module

_TOKEN = re.compile(
    r'(?P<result>\n    "vhlo\.return_v\d+")'  # Only a function's own ops are indented so little.
    r'|"vhlo\.(?P<op>\w+)_v\d+"(?=\()'
    rf"|{STRING}"
    r"|(?P<function>vhlo\.func_v\d+)"
    r"|!vhlo\.(?P<type>\w+)_v\d+"
    r"|#vhlo<\w+ (?P<case>\w+)>"
    r"|(?P<wrapper>#vhlo\.(?:array|bool|dict|float|integer|string|tensor|type)_v\d+<)"
    r"|->|<|>"
)
_FUNCTION_ATTRIBUTES = re.compile(r"^  \} \{.*", re.MULTILINE)
_TYPES = {"bool": "i1", "token": "!stablehlo.token"}


def read_vhlo(text: str) -> Module:
    """Read VHLO text as a StableHLO module.

    Ops lose their versions, and the case of an enumeration becomes a string.
    """
    if "vhlo.func_v" not in text:
        raise PreliteError("it is not in the versioned form")
    closers: list[str] = []

    def unwrapped(token: re.Match[str]) -> str:
        if token["result"]:
            return '\n    "func.return"'
        if token["op"]:
            return f'"stablehlo.{token["op"]}"'
        if token["function"]:
            return "func.func"
        if token["type"]:
            return _TYPES.get(token["type"], token["type"])
        if token["case"]:
            return f'"{token["case"]}"'
        if token["wrapper"]:
            closers.append("")
            return ""
        if token[0] == "<":
            closers.append(">")
        return closers.pop() if token[0] == ">" and closers else token[0]

    return read_mlir(_TOKEN.sub(unwrapped, _FUNCTION_ATTRIBUTES.sub("  }", text)), "<StableHLO>")
