"""Rows about the ranks that a runtime's kernels take. `legalize` lowers the ranks above them."""

from dataclasses import dataclass

from prelite_passes.ir import Node
from prelite_passes.ops.tfl import data_type
from prelite_passes.targets.table import Row, RuntimeTable, Support

LOW_RANK = 4
"""Every runtime takes tensors of this rank, so the rules lower higher ranks to it."""


@dataclass(frozen=True)
class RankAbove:
    """The condition that an operand or a result has a higher rank."""

    limit: int

    def __call__(self, node: Node) -> bool:
        return any(len(v.type.shape or ()) > self.limit for v in (*node.inputs, *node.outputs))


def above_rank(limit: int, ops: frozenset[str]) -> Row:
    """Return a row that refuses these ops above a rank.

    Any other row whose condition is a `RankAbove` gets the same rewrites.
    """
    reason = f"takes no tensor of more than {limit} dimensions in {{ops}}"
    return Row(Support.REFUSED, ops, reason, when=RankAbove(limit))


def has_too_high_rank(table: RuntimeTable, node: Node) -> bool:
    """Whether a rank is among the reasons why the runtime refuses the node or gets it wrong."""
    return RankAbove(LOW_RANK)(node) and any(
        isinstance(row.when, RankAbove)
        and row.support >= Support.WRONG
        and node.op in row.ops
        and (not row.types or data_type(node) in row.types)
        and row.when(node)
        for row in table.rows
    )
