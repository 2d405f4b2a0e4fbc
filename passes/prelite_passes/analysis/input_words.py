"""The words or integer keys that a graph looks an input up among."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from prelite_passes.analysis.constants import constant_of, source_of
from prelite_passes.analysis.flow import Readers, Use
from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.tables import table_identity
from prelite_passes.ir import Array, Function, Node, Value
from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ir.tfl.opcodes import operator_name
from prelite_passes.ops.domains import KEEP_VALUES
from prelite_passes.ops.tfl import tensorflow_op

_TABLES = ("HashTableV2", "tfl.hashtable")
_IMPORTS = ("LookupTableImportV2", "InitializeTableV2", "tfl.hashtable_import")
_FINDS = ("LookupTableFindV2", "tfl.hashtable_find")
_MAX_KEYS = 4096
"""A larger table is thinned out to this many evenly spaced keys."""


@dataclass(frozen=True)
class Vocabulary:
    keys: tuple[bytes | int, ...]
    separator: bytes | None = None
    """If it is set, the graph splits its text, and this stands between two words."""


class Vocabularies:
    """Finds the tables that an input reaches, in either dialect."""

    def __init__(self, analysis: Analysis, readers: Readers) -> None:
        self._analysis = analysis
        self._readers = readers

    def of(self, function: Function, value: Value) -> Vocabulary | None:
        keys: list[bytes | int] = []
        separator = None
        for use, between in self._readers.follow(function, value, None, self._step):
            if (found := self._keys(use)) is not None and found.size:
                stride = -(-found.size // _MAX_KEYS)
                keys += [*found.ravel()[::stride].tolist(), *found.ravel()[-1:].tolist()]
            separator = separator if between is None else between
        if not keys and separator is None:
            return None
        return Vocabulary(tuple(dict.fromkeys(keys)), separator)

    def _step(self, use: Use, separator: bytes | None) -> Iterator[tuple[Value, bytes | None]]:
        """Follow integers while they are only moved, and text through any op that gives text."""
        node, name = use.node, operator_name(use.node)
        if not _is_text(use.value):
            yield from ((each, separator) for each in node.outputs if node.op in KEEP_VALUES)
        elif node.op not in _FINDS:
            if "STRINGSPLIT" in name or "TOKENIZE" in name:
                given = self._constant(node.inputs[1]) if len(node.inputs) == 2 else None
                is_given = given is not None and given.size == 1 and given.dtype == object
                separator = (given.item() if given is not None and is_given else b"") or b" "
            yield from ((each, separator) for each in node.outputs if _is_text(each))

    def _keys(self, use: Use) -> Array | None:
        node = use.node
        if node.op in _FINDS and use.position == 1:
            keys = self._keys_by_lookup.get(node)
        elif (node.op, use.position) == ("tfl.hashtable_lookup", 0):
            keys = self._constant(node.inputs[1])
        elif tensorflow_op(node) in ("Equal", "NotEqual") and _is_text(use.value):
            keys = self._constant(node.inputs[1 - use.position])
        else:
            return None
        return keys if keys is not None and (keys.dtype == object) == _is_text(use.value) else None

    @cached_property
    def _keys_by_lookup(self) -> dict[Node, Array | None]:
        module = self._analysis.module
        nodes = [(each, node) for each in module.all_functions() for node in each.body.nodes]
        keys = {
            table_identity(source_of(node.inputs[0], module).node): self._constant(node.inputs[1])
            for _, node in nodes
            if node.op in _IMPORTS
        }

        def step(use: Use, _: None) -> list[tuple[Value, None]]:
            return [(each, None) for each in use.node.outputs if use.node.op in IDENTITIES]

        return {
            use.node: keys.get(table_identity(table))
            for function, table in nodes
            if table.op in _TABLES
            for use, _ in self._readers.follow(function, table.output, None, step)
        }

    def _constant(self, value: Value) -> Array | None:
        array = self._analysis[value].array
        return constant_of(value, self._analysis.module) if array is None else array


def _is_text(value: Value) -> bool:
    return str(value.type.dtype) == "string"
