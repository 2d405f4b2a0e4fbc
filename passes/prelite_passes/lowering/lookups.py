"""Table lookups."""

import numpy as np

from prelite_passes.analysis.tables import FIND, FIXED_TABLE, IMPORTS, is_builtin_table, tables_of
from prelite_passes.ir import Array
from prelite_passes.ir.types import STRING
from prelite_passes.lowering.searching import search
from prelite_passes.rewrite.rules import Builder, Expr, lowers, require


def table_contents(b: Builder) -> list[Array]:
    """Returns the keys and values of the node's table, which must be filled once, by constants."""
    handle, tables = b.node.inputs[0], tables_of(b.analysis.module)
    own = [table for table in tables if any(use.value is handle for use in table.uses)]
    writers = own[0].writers or [] if [table.node.op for table in own] == [FIXED_TABLE] else []
    require([node.op in IMPORTS for node in writers] == [True], "its table is not filled just once")
    return [b.wrap(each).need_constant("the data in its table") for each in writers[0].inputs[1:]]


def find_ranges(b: Builder, lows: Array, highs: Array, wanted: Expr) -> Expr:
    """Returns which range each integer is in, or else the number of ranges.

    The ranges include both ends, are sorted, and do not overlap.
    """
    if not (count := len(lows)):
        return b.broadcast_to(0, b.shape(wanted))
    flat = b.reshape(wanted, [1, -1])
    first = search(b, b.expr(highs[None], wanted.dtype), flat, past_equals=False)
    is_inside = b.gather(b.expr(lows, wanted.dtype), b.minimum(first, count - 1)) <= flat
    return b.reshape(b.where(is_inside, first, count), b.shape(wanted))


def values_at(b: Builder, values: Array, positions: Expr, default: Expr) -> Expr:
    """Gathers a table's values. The position after the last stands for the default."""
    fallback = default.constant
    if fallback is not None and fallback.shape == values.shape[1:]:
        return b.gather(b.expr(np.concatenate([values, fallback[None]]), default.dtype), positions)
    require(default.dtype != STRING, "its default is not one constant string")
    padded = np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])
    is_found = positions < len(values)
    is_found = b.expand(is_found, -1) if values.ndim > 1 else is_found
    return b.where(is_found, b.gather(b.expr(padded, default.dtype), positions), default)


@lowers(
    FIND,
    because="the converter loses the rank of its result, which breaks the ops that read it",
    needs="strings as keys or as values",
    examples=[],
)
def look_up_with_shape(b: Builder, table: Expr, wanted: Expr, default: Expr) -> Expr | None:
    if not is_builtin_table(wanted.dtype, default.dtype) or wanted.known_shape is None:
        return None
    if default.known_shape != ():  # The table's values are vectors.
        return None
    return b.op("Reshape", b.same_op(table, wanted, default)[0], wanted.sizes)


@lowers(
    FIND,
    because="LiteRT's tables only map between strings and int64",
    needs="integer keys, and constant contents",
    examples=[],
)
def look_up(b: Builder, table: Expr, wanted: Expr, default: Expr) -> Expr | None:
    """Searches the sorted keys, and returns the default where a key is missing."""
    if not wanted.dtype.is_integer or is_builtin_table(wanted.dtype, default.dtype):
        return None
    keys, values = table_contents(b)
    keys, order = np.unique(keys, return_index=True)
    return values_at(b, values[order], find_ranges(b, keys, keys, wanted), default)


@lowers(
    "LookupTableSizeV2",
    because="the table itself may be left out of the file",
    needs="constant contents",
    examples=[],
)
def count_keys(b: Builder, table: Expr) -> Expr:
    return b.expr(len(set(table_contents(b)[0].tolist())), b.result_type())
