"""An op in a custom syntax that we do not know: kept as text, if its uses can be told."""

import re

from prelite.formats.mlir.text.attribute_parser import read_entries
from prelite.formats.mlir.text.scope import read_use
from prelite.formats.mlir.text.strings import STRING
from prelite.formats.mlir.text.syntax import Op, Syntax
from prelite_passes.errors import PreliteError
from prelite_passes.ir.types import UNKNOWN

_TOKEN = re.compile(rf'{STRING}|->|[#!@]?[\w$.]+|[^"]')
_LOC = re.compile(r"loc\s*\(")
_JOINERS = (",", ":", "->", "=")
_KNOWN_WHOLE = ("builtin.", "func.", "tf_executor.")


def unknown(syntax: Syntax, op: Op) -> None:
    """Read an op in an unknown custom syntax, and keep its text.

    The op ends with its line, unless a bracket is open or punctuation joins the next line.
    """
    scanner = syntax.scanner
    if "." not in op.name or op.name.startswith(_KNOWN_WHOLE):
        raise scanner.error(f"unknown op '{op.name[:80]}'", op.start)

    def refuse(reason: str, offset: int) -> PreliteError:
        return scanner.error(
            f"the custom syntax of '{op.name}' is unknown, and {reason}",
            offset,
            f'write it in the generic form, "{op.name}"(...), as --mlir-print-op-generic does',
        )

    start, last = scanner.end, ""
    opened: list[int] = []
    while not scanner.at_end:
        here = scanner.position
        if not opened:
            on_new_line = scanner.text.find("\n", scanner.end, here) >= 0
            if on_new_line and last not in _JOINERS and not scanner.sees(_JOINERS):
                break
            if scanner.sees("}") or _LOC.match(scanner.text, here):
                break
        last = ""
        if scanner.sees("%"):
            use = read_use(scanner)
            values = syntax.scope.values.get(use.name, [])
            if use.number >= len(values):
                raise refuse(f"'{use.name}' is an undefined value or one that it defines", here)
            op.uses.append(use)
            op.operands.append(values[use.number])
        elif scanner.sees("{"):
            try:
                read_entries(scanner, {})
            except PreliteError:
                raise refuse("it seems to have a region", here) from None
        elif scanner.sees("<"):
            scanner.skip_brackets()
            if scanner.text.find("%", here, scanner.end) >= 0:
                raise refuse("its operands cannot be told", here)
        elif scanner.sees("^"):
            raise refuse("it branches", here)
        elif (last := scanner.take(_TOKEN, "the rest of the op")[0]) in ("(", "["):
            opened.append(here)
        elif last in (")", "]", "}") and (
            not opened or scanner.text[opened.pop()] + last not in ("()", "[]")
        ):
            raise scanner.error(f"this '{last}' closes nothing", here)
    if opened:
        raise scanner.error(f"this '{scanner.text[opened[-1]]}' is never closed", opened[-1])
    if last in _JOINERS:
        raise scanner.expected("the rest of the op")
    op.types = [UNKNOWN] * op.result_count
    syntax.keep_text(op, start, is_understood=False)
