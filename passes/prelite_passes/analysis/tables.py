"""The lookup tables of a TensorFlow graph, and what they hold."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from prelite_passes.analysis.flow import Readers, Use, inference_functions, live_nodes
from prelite_passes.analysis.handles import Handle
from prelite_passes.ir import DType, Module, Node
from prelite_passes.ir.types import INT64, STRING

FIXED_TABLE = "HashTableV2"
DENSE_TABLE = "MutableDenseHashTableV2"
TABLES = (FIXED_TABLE, "MutableHashTableV2", "MutableHashTableOfTensorsV2", DENSE_TABLE)
IMPORTS = ("LookupTableImportV2", "InitializeTableV2")
FIND, SIZE = "LookupTableFindV2", "LookupTableSizeV2"


@dataclass(frozen=True)
class Table:
    handles: list[Handle]
    """The handles of the table. There are several if nodes share the table's name."""

    @property
    def node(self) -> Node:
        return self.handles[0].node

    @property
    def uses(self) -> list[Use]:
        return [use for handle in self.handles for use in handle.uses]

    @property
    def writers(self) -> list[Node] | None:
        """The nodes that do more than look up keys or count them, if all of them are known."""
        if any(handle.escapes for handle in self.handles):
            return None
        return [use.node for use in self.uses if use.node.op not in (FIND, SIZE)]


def tables_of(module: Module) -> list[Table]:
    """The tables that inference and the initializers use."""
    readers = Readers(module)
    handles: defaultdict[Hashable, list[Handle]] = defaultdict(list)
    for function in inference_functions(module):
        for node in (each for each in live_nodes(module, function) if each.op in TABLES):
            handles[table_identity(node)].append(Handle.of(module, readers, function, node))
    return list(map(Table, handles.values()))


def table_identity(node: Node) -> Hashable:
    """Return a key that is equal for all nodes that name the same table."""
    if node.op == "tfl.hashtable":
        return int(node.attrs.get("table_id", 0))
    return node.attrs.get("shared_name") or node


def is_builtin_table(keys: DType, values: DType) -> bool:
    """Whether LiteRT has a table for these types, given that each value is a scalar."""
    return {keys, values} == {STRING, INT64}
