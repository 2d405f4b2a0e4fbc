"""Declaring rules that run only on the nodes that the target's table objects to."""

from collections.abc import Callable
from functools import partial
from typing import Any

from prelite_passes.ir import Node
from prelite_passes.ops.tfl import data_type
from prelite_passes.rewrite.rule import lowers
from prelite_passes.targets import Target
from prelite_passes.targets.table import Condition

legalizes = partial(lowers, runtime="gpu", quantized=True)
"""Declares such a rule. Its examples run on the GPU, since that lacks the most ops."""
INT8: dict[str, Any] = {"quantize": "int8", "absolute": 1e-5}
"""The options of a quantized example.

The GPU holds integers as floats, so its zero is not exact.
"""


def lacked(*conditions: Condition | None) -> Callable[[Target, Node], bool]:
    """Return an `only_if` test: the target lacks the node's op, its type, or one of these forms.

    None stands for any form, and so does an empty list.
    """

    def holds(target: Target, node: Node) -> bool:
        type = data_type(node)
        return any(
            not target.table.takes(node.op, type, each) and (each is None or each(node))
            for each in conditions or [None]
        )

    return holds
