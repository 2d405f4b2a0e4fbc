"""Giving lookup tables the one form that the converter takes: filled once, from constants."""

import math
from collections.abc import Sequence

import numpy as np

from prelite.formats.saved_model.reader import initializers
from prelite.formats.saved_model.resources import add_initializers, replace_handle
from prelite.formats.saved_model.variables import saved_table
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.tables import (
    DENSE_TABLE,
    FIND,
    FIXED_TABLE,
    IMPORTS,
    Table,
    is_builtin_table,
    tables_of,
)
from prelite_passes.ir import (
    Array,
    Attributes,
    DType,
    Function,
    Module,
    Node,
    Rewriter,
    Tensor,
    Type,
    Uses,
)
from prelite_passes.ir.traversal import ancestors, in_execution_order
from prelite_passes.ir.types import INT64, RESOURCE, STRING
from prelite_passes.lowering.lookups import values_at
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.builder import Builder

_OLD_TABLES = ("HashTable", "MutableHashTable", "MutableHashTableOfTensors", DENSE_TABLE[:-2])
_OLD_USES = (
    *("InitializeTable", "InitializeTableFromTextFile", "LookupTableFind", "LookupTableSize"),
    *("LookupTableImport", "LookupTableExport", "LookupTableInsert"),
)
_IMPORT, _INITIALIZE = IMPORTS
_INSERT = "LookupTableInsertV2"


def upgrade_tables(module: Module) -> None:
    """Give TensorFlow 1's table ops their present form. In the oldest, the handle is a string."""
    if not (old := [n for n in module.graph.body.nodes if n.op in (*_OLD_TABLES, _INITIALIZE)]):
        return
    uses = Uses(module.graph)
    for table in (node for node in old if node.op in _OLD_TABLES):
        readers = list(dict.fromkeys(uses.readers(table.output)))
        if all(node.op in _OLD_USES for node in readers):
            table.output.type = Type(RESOURCE, ())
            table.attrs = table.attrs.without("_output_shapes")
            for node in table, *readers:
                node.op += "V2"
    for node in module.graph.body.nodes:
        if node.op == _INITIALIZE:
            node.op, node.attrs, node.origin = _IMPORT, Attributes(), None
    add_initializers(module, [])


def freeze_tables(module: Module, context: Context) -> None:
    """Replace a mutable table that no signature writes by a fixed one.

    LiteRT maps strings only to int64. So a table with other values for its strings becomes one of
    positions, which index a constant. The saver goes on restoring the old table. A model with an
    object graph stays as it is, since Python would pass its functions the old table.
    """
    has_objects = module.origin.meta_graph.HasField("object_graph_def")
    if has_objects or not (tables := list(filter(_needs_replacing, tables_of(module)))):
        return
    analysis, starting = analyze(module, context), ancestors(initializers(module))
    in_order = [node for node in in_execution_order(module.graph.body) if node in starting]
    rewriters = {function: Rewriter(module, function) for function in analysis.functions}
    fillers = []
    for table in tables:
        writers = [node for node in in_order if node in (table.writers or ())]
        is_fixed = table.writers is not None and len(writers) == len(table.writers)
        if (
            is_fixed
            and _can_gather(table, analysis)
            and (contents := _contents(table, writers, analysis))
        ):
            fillers.append(_replace(table, *contents, rewriters, analysis))
            for node in writers:
                rewriters[module.graph].substitute(node, [], node.controls)
    for rewriter in rewriters.values():
        rewriter.apply()
    add_initializers(module, fillers)


def _needs_replacing(table: Table) -> bool:
    return table.node.op != FIXED_TABLE or _is_indexed(table.node)


def _is_indexed(table: Node) -> bool:
    """Whether the new table gives positions. For integer keys, a rule takes its place."""
    keys, values = table.attrs["key_dtype"], table.attrs["value_dtype"]
    return bool(_value_shape(table)) or (keys == STRING and not is_builtin_table(keys, values))


def _can_gather(table: Table, analysis: Analysis) -> bool:
    """Whether a gather can do the table's lookups.

    LiteRT gathers strings only from a vector, and cannot choose between two of them.
    """
    defaults = (analysis[use.node.inputs[2]].array for use in table.uses if use.node.op == FIND)
    is_text = table.node.attrs["value_dtype"] == STRING
    return not is_text or all(each is not None and not each.ndim for each in defaults)


def _value_shape(table: Node) -> tuple[int, ...]:
    return tuple(getattr(table.attrs.get("value_shape"), "shape", None) or ())


def _contents(
    table: Table, writers: Sequence[Node], analysis: Analysis
) -> tuple[Array, Array] | None:
    """The keys and the values, once the loader has restored the table and run its `writers`."""
    node, shape = table.node, _value_shape(table.node)
    saved = saved_table(analysis.module, [handle.node for handle in table.handles])
    writes = [(_IMPORT, arrays) for arrays in saved]
    writes += [(n.op, [analysis[value].array for value in n.inputs[1:]]) for n in writers]
    if (node.op == FIXED_TABLE and not writes) or {op for op, _ in writes} - {*IMPORTS, _INSERT}:
        return None
    entries: dict[object, Array] = {}
    for op, (keys, values) in writes:
        if keys is None or values is None or keys.size * math.prod(shape) != values.size:
            return None
        entries = entries if op == _INSERT else {}
        entries |= zip(keys.ravel().tolist(), values.reshape(keys.size, *shape), strict=True)
    for value in node.inputs:  # With these keys, a dense table marks its free buckets.
        if (key := analysis[value].array) is None or key.size != 1:
            return None
        entries.pop(key.item(), None)
    return (
        np.array(list(entries), node.attrs["key_dtype"].numpy),
        np.array(list(entries.values()), node.attrs["value_dtype"].numpy).reshape(-1, *shape),
    )


def _replace(
    table: Table,
    keys: Array,
    values: Array,
    rewriters: dict[Function, Rewriter],
    analysis: Analysis,
) -> Node:
    """Make the table's readers read a new one. Returns the node that fills it."""
    graph, is_indexed = analysis.module.graph, _is_indexed(table.node)
    stored = np.arange(len(keys), dtype=np.int64) if is_indexed else values
    name = rewriters[graph].names.fresh(f"{table.node.name}_frozen")
    attrs = {"key_dtype": DType.of(keys), "value_dtype": DType.of(stored), "shared_name": name}
    # Otherwise Python's loader gives each node a table of its own.
    attrs["use_node_name_sharing"] = True
    with Builder.at_end(graph, analysis, rewriters[graph].names) as b:
        columns = (b.from_tensor(Tensor.of(each)) for each in (keys, stored))
        b.results(_IMPORT, b.op(FIXED_TABLE, **attrs), *columns)
    filler = graph.body.nodes[-1]
    for handle in table.handles:
        b = Builder.before(handle.node, rewriters[handle.function], analysis)
        replace_handle(handle, b.op(FIXED_TABLE, **attrs).value)
    for use in (each for each in table.uses if each.node.op == FIND):
        b = Builder.before(use.node, rewriter := rewriters[use.function], analysis)
        new, wanted, default = map(b.wrap, use.node.inputs)
        if not keys.size:  # The converter takes no empty table.
            found = values_at(b, values, b.zeros(b.shape(wanted), INT64), default)
        elif is_indexed:
            positions = b.op(FIND, new, wanted, b.expr(len(keys), INT64))
            positions = b.with_type(positions, Type(INT64, wanted.known_shape))
            found = values_at(b, values, positions, default)
        else:
            found = b.op(FIND, new, wanted, default)
            found = b.with_type(found, Type(default.dtype, wanted.known_shape))
        rewriter.replace(use.node, [found.value])
    return filler
