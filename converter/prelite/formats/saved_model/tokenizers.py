"""The ids that a text model takes: the vocabulary that a cut removes, and the type of the ports."""

import re
from collections.abc import Collection, Mapping

from prelite.formats.saved_model.port_types import retype_ports
from prelite.formats.tflite.tables import text_of
from prelite.formats.word_lists import Tokenizer
from prelite_passes.analysis.constants import constant_of, source_of
from prelite_passes.analysis.tables import IMPORTS, table_identity
from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import INT32, STRING

PAD, UNKNOWN = "<PAD>", "<UNKNOWN>"
"""What the metadata's tokenizer calls the padding, and a word that the vocabulary lacks."""

_ID_OPERANDS = {"Identity": 0, "Cast": 0, "RaggedTensorToTensor": 1, "SelectV2": 2}
"""For each op that `TextVectorization` has after its lookup, the operand that holds the ids."""
_STEPS = {"StringLower": "lower the case", "StaticRegexReplace": "strip characters"}
"""What `TextVectorization` does with these ops."""
_CHARACTER_CLASS = re.compile(r"\[(?:[^\]\\]|\\.)+\]")


def tokenizer_before(module: Module, fed: Mapping[str, Value]) -> Tokenizer | None:
    """The lookup of words from which one of these values is computed, if there is only one."""
    lookups = [
        (name, node)
        for name, value in fed.items()
        for node in ancestors([value.node], lambda node: (each.node for each in node.inputs))
        if node.op == "LookupTableFindV2" and node.inputs[1].type.dtype == STRING
    ]
    if len(lookups) != 1:
        return None
    ((name, lookup),) = lookups
    if not (ids := _contents(module, source_of(lookup.inputs[0], module).node)):
        return None
    node, special = fed[name].node, {UNKNOWN: lookup.inputs[2]}
    while node.op in _ID_OPERANDS:
        special |= {PAD: node.inputs[2]} if node.op == "RaggedTensorToTensor" else {}
        node = node.inputs[_ID_OPERANDS[node.op]].node
    for word, value in special.items():
        if (number := constant_of(value, module)) is not None and number.item() >= 0:
            ids.append((word, int(number.item())))
    ids.sort(key=lambda pair: pair[1])
    split = source_of(lookup.inputs[1], module).node
    separator = constant_of(split.inputs[1], module) if split.op == "StringSplitV2" else None
    if node is not lookup or separator is None or separator.item():
        return Tokenizer(tuple(ids), None, name)
    delimiter, preparation = _splitting(split)
    return Tokenizer(tuple(ids), delimiter, name, preparation)


def _contents(module: Module, table: Node) -> list[tuple[str, int]]:
    for node in module.graph.body.nodes:
        filled = source_of(node.inputs[0], module).node if node.op in IMPORTS else None
        if filled and table_identity(filled) == table_identity(table):
            words, ids = (constant_of(value, module) for value in node.inputs[1:])
            if words is not None and ids is not None and ids.dtype.kind == "i":
                return list(zip(map(text_of, words.ravel()), ids.ravel().tolist(), strict=True))
    return []


def _splitting(split: Node) -> tuple[str, str]:
    """Return the pattern between words, and a description of the steps before the split.

    A character that the model deletes also ends a word, for an app that leaves it in.
    """
    delimiters, steps = ["[[:space:]]"], []
    node = split.inputs[0].node
    while node.inputs:
        deletes = node.op == "StaticRegexReplace" and not node.attrs["rewrite"]
        if deletes and _CHARACTER_CLASS.fullmatch(node.attrs["pattern"]):
            delimiters.append(node.attrs["pattern"])
        if node.op not in ("Squeeze", "Identity", "Reshape", "ExpandDims"):
            steps.append(_STEPS.get(node.op, node.op))
        node = node.inputs[0].node
    return f"(?:{'|'.join(delimiters)})+", ", ".join(dict.fromkeys(reversed(steps)))


def take_as_int32(module: Module, ports: Collection[Value]) -> None:
    """Give these inputs the type int32. Their readers get a cast to the old type."""
    retype_ports(module, INT32, ports, ())
