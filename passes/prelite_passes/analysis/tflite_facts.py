"""A `tfl` node as its TensorFlow counterpart, whose rules then give its shapes and values."""

from collections.abc import Sequence

import numpy as np

from prelite_passes.ir import Attributes, Node, Type
from prelite_passes.ir.types import INT32
from prelite_passes.ops.facts import Fact
from prelite_passes.ops.tfl import COUNTERPARTS


def as_counterpart(node: Node, inputs: Sequence[Fact]) -> tuple[Node, list[Fact]] | None:
    """Return a TensorFlow node that stands for this one, and the facts about its operands.

    That node is not part of any function.
    """
    counterpart = COUNTERPARTS.get(node.op)
    if counterpart is None or node.attrs.get("offset"):
        return None
    attrs = {counterpart.renamed.get(key, key): node.attrs[key] for key in node.attrs}
    operands, facts = list(node.inputs), list(inputs)
    if counterpart.has_axis_operand:
        if not isinstance(axis := attrs.pop("axis", 0), int):
            return None
        operands.append(Node("Const", types=[Type(INT32, ())]).output)
        facts.append(Fact.of(np.array(axis)))
    types = [value.type for value in node.outputs]
    return Node(counterpart.op, node.name, operands, types, Attributes(attrs)), facts
