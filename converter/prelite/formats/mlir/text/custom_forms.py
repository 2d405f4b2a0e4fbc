"""Printing ops in their custom syntax, where that syntax can express the whole op."""

from prelite.formats.mlir.text.attribute_parser import Entries
from prelite.formats.mlir.text.attribute_printer import braces
from prelite.formats.mlir.text.custom_syntax import SAME_TYPE_OPS
from prelite.formats.mlir.text.executor_syntax import (
    DEFAULT_PARALLEL_ITERATIONS,
    INDEX,
    SHORT_FORMS,
)
from prelite.formats.mlir.text.op_names import CALL, SINK, SOURCE
from prelite.formats.mlir.text.types import CONTROL, signature_text
from prelite_passes.ir import Type

Operand = tuple[str, str]
"""A value's name and type, as printed."""

_NO_FLAGS = ("#arith.fastmath<none>", "#arith.overflow<none>")
_ONLY_SHORT = ("tf_executor.Exit", SOURCE, SINK)


def names_text(operands: list[Operand]) -> str:
    return ", ".join([name for name, _ in operands])


def typed_text(operands: list[Operand]) -> str:
    """Return the operands in the form `%a, %b : type, type`."""
    return f"{names_text(operands)} : {', '.join([type for _, type in operands])}"


def custom_form(name: str, inputs: list[Operand], types: list[str], entries: Entries) -> str | None:
    """Return the op's text after its results, or None if its custom syntax cannot express it.

    `inputs` and `types` include control tokens.
    """
    if name.startswith("tf_executor."):
        return _executor(name, inputs, types, entries)
    if name == CALL and (callee := _pop(entries, "f")).startswith("@") and "::" not in callee:
        signature = signature_text([type for _, type in inputs], types)
        return f"{name} {callee}({names_text(inputs)}){_rest(entries)} : {signature}"
    if name == "arith.constant" and not inputs and (value := _pop(entries, "value")):
        return f"{name}{_rest(entries)} {value}"
    if name in SAME_TYPE_OPS and inputs and [*{type for _, type in inputs}] == types:
        entries = {key: entry for key, entry in entries.items() if entry.text not in _NO_FLAGS}
        if not any(entry.is_property for entry in entries.values()):
            return f"{name} {names_text(inputs)}{_rest(entries)} : {types[0]}"
    return None


def branch_form(inputs: list[Operand], targets: list[tuple[int, int]]) -> str:
    """`cf.br` or `cf.cond_br`, given each target's index and how many operands it takes."""
    start = len(targets) - 1
    parts = [name for name, _ in inputs[:start]]
    for index, count in targets:
        passed = f"({typed_text(inputs[start : start + count])})" if count else ""
        parts.append(f"^bb{index}{passed}")
        start += count
    return ", ".join(parts)


def _pop(entries: Entries, key: str) -> str:
    return entries.pop(key).text if key in entries else ""


def _pop_count(entries: Entries, key: str, default: int) -> str:
    return _pop(entries, key).partition(":")[0].strip() or str(default)


def _rest(entries: Entries) -> str:
    return braces(list(entries.values()))


def _executor(name: str, inputs: list[Operand], types: list[str], entries: Entries) -> str | None:
    data = [type for _, type in inputs if type != CONTROL.spelling]
    outputs = types if name == SINK else types[:-1]
    if name == "tf_executor.ControlTrigger":
        # With no operands, MLIR would take the next op's results for them.
        is_plain = inputs and not data and not outputs
        return f"{name} {names_text(inputs)}{_rest(entries)}" if is_plain else None
    if not (data or outputs):
        return None
    type = (outputs or data[::-1])[0]
    if name == "tf_executor._SwitchN":
        count = _pop_count(entries, "num_outs", len(outputs))
        if data != [type, INDEX.spelling] or {*outputs} != {type} or count != str(len(outputs)):
            return None
        controls = f" ({names_text(inputs[2:])})" if inputs[2:] else ""
        return f"{name} {names_text(inputs[:2])} of {count}{controls} : {type}{_rest(entries)}"
    if name not in SHORT_FORMS:
        return None
    short = [[each.spelling for each in side] for side in SHORT_FORMS[name](Type(spelling=type))]
    if short != [data, outputs]:
        if name in _ONLY_SHORT:
            return None
        type = signature_text([each for _, each in inputs], types)
    operands = f" {names_text(inputs)}" if inputs else ""
    if name == SINK:
        operands = f"[{inputs[0][0]}] {names_text(inputs[1:])}"
    elif name == SOURCE and inputs:
        return None
    elif name == "tf_executor.Enter":
        frame, constant = _pop(entries, "frame_name"), _pop(entries, "is_constant") or "false"
        count = _pop_count(entries, "parallel_iterations", DEFAULT_PARALLEL_ITERATIONS)
        if frame[:1] + frame[-1:] != '""' or not count.isdecimal():
            return None
        operands += f" frame {frame}"
        if count != str(DEFAULT_PARALLEL_ITERATIONS):
            operands += f" parallel_iterations {count}"
        operands += " constant" if constant == "true" else ""
    return f"{name}{operands} : {type}{_rest(entries)}"
