"""Searches and table lookups."""

import numpy as np

from prelite_passes.analysis.constants import source_of
from prelite_passes.analysis.flow import live_nodes
from prelite_passes.ir import Array, DType
from prelite_passes.ir.types import INT32
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    floats,
    integers,
    lowers,
    require,
    usual,
)

_INITIALIZERS = ("LookupTableImportV2", "InitializeTableV2")


def search(b: Builder, rows: Expr, values: Expr, *, past_equals: bool) -> Expr:
    """Counts, by binary search, the items of each sorted row that come before each value.

    With `past_equals`, the items that equal the value are counted too.
    """
    length, flat = rows.size(1), b.concat([b.reshape(rows, [-1]), b.zeros([1], rows.dtype)], 0)
    starts = b.range(rows.size(0))[:, None] * length

    def step(first: Expr, count: Expr) -> list[Expr]:
        half = count // 2
        item = b.gather(flat, starts + first + half)
        is_before = (~(values < item) if past_equals else item < values) & (count > 0)
        return [
            b.where(is_before, first + half + 1, first),
            b.where(is_before, count - half - 1, half),
        ]

    state = [first := b.zeros(b.shape(values), INT32), first + length]
    if not isinstance(length, int):
        return b.loop(
            lambda remaining, *_: remaining > 0,
            lambda remaining, *bounds: [remaining // 2, *step(*bounds)],
            [length, *state],
        )[1]
    for _ in range(length.bit_length()):
        state = step(*state)
    return state[0]


@lowers(
    "LowerBound",
    "UpperBound",
    because=LACKING,
    examples=[
        example(floats(2, 7, nan=False, adjust=np.sort), floats(2, 5, nan=False)),
        example(usual(2, 6), usual(2, 5)),
        example(
            integers(2, 8, high=6, adjust=np.sort, hidden=True, batched=False),
            integers(2, 5, high=7, batched=False),
            out_type="int64",
        ),
    ],
)
def bound(b: Builder, rows: Expr, values: Expr, *, out_type: DType) -> Expr:
    return b.cast(search(b, rows, values, past_equals=b.node.op == "UpperBound"), out_type)


@lowers(
    "ListDiff",
    because=LACKING,
    examples=[example(integers(8, high=9), integers(4, high=9, batched=False))],
)
def list_difference(b: Builder, x: Expr, y: Expr, *, out_idx: DType) -> list[Expr]:
    """Keeps the items of x whose lower and upper bound in the sorted y are equal."""
    ordered = b.op("ReverseV2", b.op("TopKV2", y, y.size(0)), [0])[None]
    first, past = (search(b, ordered, x[None], past_equals=each)[0] for each in (False, True))
    positions = b.indices(b.equal(first, past))
    return [b.gather(x, positions), b.cast(positions, out_idx)]


@lowers(
    "InTopKV2",
    because=LACKING,
    examples=[example(floats(4, 6), integers(4, low=-1, high=7), 2)],
)
def in_top_k(b: Builder, scores: Expr, targets: Expr, count: Expr) -> Expr:
    targets, classes = b.cast(targets, INT32), scores.size(1)
    target_score = b.gather(scores, b.clip(targets, 0, classes - 1)[:, None], 1, batch_dims=1)
    better = b.sum(b.cast(scores > target_score, INT32), 1)
    is_finite = b.equal(b.sum(b.cast(b.abs(scores) <= 3.4028235e38, INT32), 1), classes)
    return (better < b.cast(count, INT32)) & (targets >= 0) & (targets < classes) & is_finite


@lowers(
    "UnravelIndex",
    because=LACKING,
    examples=[
        example(integers(5, high=24, least=1), [2, 3, 4]),
        example(integers(high=24), [6, 4]),
    ],
)
def unravel(b: Builder, flat: Expr, sizes: Expr) -> Expr:
    column = [sizes.size(0), *[1] * flat.rank]
    strides = b.op("Cumprod", sizes, 0, exclusive=True, reverse=True)
    return flat // b.reshape(strides, column) % b.reshape(sizes, column)


def _table_contents(b: Builder, table: Expr) -> list[Array]:
    """Returns the keys and values of a table that is initialized once, from constants."""
    module = b.analysis.module
    table_node = source_of(table.value, module).node
    initializers = [n for n in live_nodes(module, module.graph) if n.op in _INITIALIZERS]
    initializers = [n for n in initializers if source_of(n.inputs[0], module).node is table_node]
    require(
        table_node.op == "HashTableV2" and len(initializers) == 1,
        "its table is not initialized exactly once",
    )
    return [
        b.wrap(value).need_constant("the data in its table") for value in initializers[0].inputs[1:]
    ]


def _has_builtin_table(keys: Expr, default: Expr) -> bool:
    return not keys.dtype.is_integer or str(default.dtype) == "string"


@lowers(
    "LookupTableFindV2",
    because="the converter loses the rank of its result, which breaks the ops that read it",
    needs="strings as keys or as values",
    examples=[],
)
def look_up_with_shape(b: Builder, table: Expr, wanted: Expr, default: Expr) -> Expr | None:
    if not _has_builtin_table(wanted, default) or wanted.known_shape is None:
        return None
    if default.known_shape != ():  # The table's values are vectors.
        return None
    return b.op("Reshape", b.same_op(table, wanted, default)[0], wanted.sizes)


@lowers(
    "LookupTableFindV2",
    because="LiteRT's tables only map between strings and int64",
    needs="integer keys, and constant contents",
    examples=[],
)
def look_up(b: Builder, table: Expr, wanted: Expr, default: Expr) -> Expr | None:
    """Searches the sorted keys, and returns the default where a key is missing."""
    if _has_builtin_table(wanted, default):
        return None
    keys, values = _table_contents(b, table)
    if not keys.size:
        return b.broadcast_to(default, b.shape(wanted))
    order, flat = np.argsort(keys), b.reshape(wanted, [1, -1])
    ordered = b.expr(keys[order], wanted.dtype)
    positions = b.minimum(search(b, ordered[None], flat, past_equals=False), len(keys) - 1)
    found = b.gather(b.expr(values[order], default.dtype), positions)
    return b.reshape(
        b.where(b.equal(b.gather(ordered, positions), flat), found, default), b.shape(wanted)
    )
