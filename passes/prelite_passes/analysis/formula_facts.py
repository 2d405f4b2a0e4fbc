"""The facts about one node's outputs, where open sizes are formulas."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from prelite_passes.analysis.node_facts import NodeFacts, by_rule
from prelite_passes.ir import Array, Node, Shape
from prelite_passes.ops.dimensions import broadcast
from prelite_passes.ops.facts import Dims, Fact, as_dim
from prelite_passes.ops.families import REDUCTIONS
from prelite_passes.ops.formula_rules import ARITHMETIC, RULES, computed
from prelite_passes.ops.formulas import Formula, assuming_positive


class FormulaFacts(NodeFacts):
    """Follows the graph's own arithmetic on sizes. Its facts hold if no tensor is empty."""

    def _dims(self, node: Node, inputs: Sequence[Fact], hints: list[Shape]) -> list[Dims]:
        return [
            dims
            and tuple(as_dim(assuming_positive(d)) if isinstance(d, Formula) else d for d in dims)
            for dims in by_rule(node, inputs, RULES) or super()._dims(node, inputs, hints)
        ]

    def _elements(self, node: Node, inputs: Sequence[Fact]) -> list[Array] | None:
        if node.op == "Size" and (dims := inputs[0].dims):
            return [np.array(computed(ARITHMETIC["Prod"], *dims), object)]
        if node.op not in (*ARITHMETIC, "BroadcastArgs"):
            return super()._elements(node, inputs)
        arrays = [array for fact in inputs if (array := fact.partial()) is not None]
        if len(arrays) != len(inputs):
            return None
        if node.op == "BroadcastArgs":
            return [np.array(broadcast(*([*map(as_dim, each)] for each in arrays)), object)]
        function = partial(computed, ARITHMETIC[node.op])
        if node.op not in REDUCTIONS:
            return [np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)]
        if arrays[0].ndim > 1 or arrays[1].size != arrays[0].ndim:
            return None
        shape = arrays[0].ndim * (1,) if node.attrs.get("keep_dims") else ()
        return [np.full(shape, function(*arrays[0].flat), object)]
