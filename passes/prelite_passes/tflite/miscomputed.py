"""Declaring rules for the forms of ops that the target accepts, and gets wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

from prelite_passes.ir import Node
from prelite_passes.ops.tfl import data_type
from prelite_passes.rewrite.rule import Rule, lowers
from prelite_passes.targets import Target
from prelite_passes.targets.gpu_wrong import ROWS
from prelite_passes.targets.table import Condition, Support
from prelite_passes.tflite.lacking import legalizes

in_float16 = partial(
    lowers, runtime="gpu", only_if=lambda target, _: target.table.computes_in_float16
)
"""Declares a rule that keeps the results in float32, and makes them hold in float16 too."""


def corrects(*forms: Condition, **more: Any) -> Callable[[Callable[..., Any]], Rule]:
    """Declare a rule for the forms that the GPU computes wrongly under these conditions.

    The rule leaves alone a node that the GPU refuses.
    """
    rows = [row for row in ROWS if row.when in forms]

    def is_wrong(target: Target, node: Node) -> bool:
        table, type = target.table, data_type(node)
        listed = (table.verdict_on(node.op, type, form).support == Support.WRONG for form in forms)
        return any(listed) and table.verdict(node).row in rows

    ops = sorted({op for row in rows for op in row.ops})
    return legalizes(*ops, because=f"the GPU {rows[0].reason}", only_if=is_wrong, **more)
