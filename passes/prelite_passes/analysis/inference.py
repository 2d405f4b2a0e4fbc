"""Shapes and constants across a whole module.

Facts flow into a function only if one node alone runs it. Any other starts from what it declares.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.flow import (
    Invocation,
    inference_functions,
    invocations,
    owned_functions,
)
from prelite_passes.analysis.formula_facts import FormulaFacts
from prelite_passes.analysis.interfaces import is_folding_barrier
from prelite_passes.analysis.markers import is_marker
from prelite_passes.analysis.node_facts import NodeFacts, declared_shapes, with_hint
from prelite_passes.analysis.variables import variable_facts
from prelite_passes.ir import Attributes, Block, Function, Module, Node, Value
from prelite_passes.ir.opcodes import WHILES, WRAPPERS
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ops.facts import UNKNOWN, Dims, Fact, Joiner, as_dims
from prelite_passes.pipeline import Context

_MAX_CALL_DEPTH = 40


_Inference = tuple[Attributes, tuple[Any, ...], list[Fact]]
"""A node's attributes, all else that its facts were inferred from, and those facts."""


def analyze(module: Module, context: Context) -> "Analysis":
    """Return the module's analysis, up to date. Only what has changed is inferred again."""
    kept = context.analysis
    if isinstance(kept, Analysis) and kept.module is module:
        kept.update()
        return kept
    context.analysis = analysis = Analysis(module, context)
    return analysis


class Analysis:
    """`analysis[value]` is the fact about a value, as of the last update."""

    def __init__(
        self, module: Module, context: Context, formulas: Mapping[Value, Dims] | None = None
    ) -> None:
        """Analyze the module.

        If `formulas` gives the dimensions of some inputs, other sizes become formulas too.
        """
        self.module = module
        self.ops = context.ops
        self._formulas = formulas or {}
        self._nodes = FormulaFacts(context) if formulas else NodeFacts(context)
        self._facts: dict[Value, Fact] = {}
        self._given: dict[Value, Fact] = {}
        self._inferred: dict[Node, _Inference] = {}
        self.update()

    def __getitem__(self, value: Value) -> Fact:
        return self._facts.get(value) or Fact(as_dims(value.type.shape))

    def update(self) -> None:
        module = self.module
        self.effects = Effects(module, self.ops)
        self.owned = owned_functions(module)
        self.functions = inference_functions(module)
        self._facts = {}
        self._inferred_earlier, self._inferred = self._inferred, {}
        given = variable_facts(module, self.ops)
        given |= {value: Fact(as_dims(value.type.shape)) for value in module.feeds}
        given |= {value: Fact(dims) for value, dims in self._formulas.items()}
        self._given = {value: self._kept_if_alike(value, fact) for value, fact in given.items()}
        self._orders: dict[Block, list[Node]] = {}
        for function in self.functions:
            if function.body not in self._orders:
                self._run(function, [UNKNOWN] * len(function.arguments), depth=0)
        self._inferred_earlier = {}

    def add(self, node: Node) -> None:
        """Take in a new node whose operands are known, and give its results their shapes."""
        facts = self._nodes.infer(node, [self[value] for value in node.inputs])
        for value, fact in zip(node.outputs, facts, strict=True):
            self.assume(value, fact)

    def assume(self, value: Value, fact: Fact) -> None:
        """Take this fact to be true of the value, until the next update."""
        self._facts[value] = fact
        value.type = value.type.with_shape(fact.shape)

    def _kept_if_alike(self, value: Value, fact: Fact) -> Fact:
        """Return an input's earlier fact if it says the same as `fact`, and otherwise `fact`.

        Everything that was inferred from the earlier one then stays valid.
        """
        earlier = self._given.get(value)
        return earlier if earlier and _is_alike(earlier, fact) else fact

    def _run(self, function: Function, arguments: Sequence[Fact], depth: int) -> list[Fact]:
        facts, given = self._facts, self._given
        for value, fact in zip(function.arguments, arguments, strict=True):
            facts[value] = given.get(value) or with_hint(fact, value.type.shape)
        return self._run_block(function.body, depth)

    def _run_block(self, block: Block, depth: int) -> list[Fact]:
        facts, given = self._facts, self._given
        if block not in self._orders:
            order = in_execution_order(block)
            self._orders[block] = [node for node in order if node not in self.module.housekeeping]
        for node in self._orders[block]:
            inputs = [facts.get(value, UNKNOWN) for value in node.inputs]
            if node.regions:
                outputs = self._run_regions(node, depth + 1)
            elif inner := invocations(self.module, node):
                outputs = self._invoke(node, inner, inputs, depth + 1)
                outputs = list(map(with_hint, outputs, declared_shapes(node)))
            else:
                outputs = self._infer(node, inputs)
            for value, fact in zip(node.outputs, outputs, strict=True):
                facts[value] = given.get(value, fact)
        return [self[value] for value in block.results]

    def _infer(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        basis = (node.op, node.attrs.revision, inputs, [value.type for value in node.outputs])
        known = self._inferred.get(node) or self._inferred_earlier.get(node)
        if known is None or known[0] is not node.attrs or known[1] != basis:
            known = node.attrs, basis, self._nodes.infer(node, inputs)
        self._inferred[node] = known
        return known[2]

    def _run_regions(self, node: Node, depth: int) -> list[Fact]:
        outputs = [UNKNOWN] * len(node.outputs)
        blocks = [region[0] for region in node.regions if len(region) == 1]
        gives_results = node.op in WRAPPERS or node.op in ("IfRegion", "CaseRegion")
        if depth <= _MAX_CALL_DEPTH:
            results = [self._run_block(block, depth) for block in blocks]
            if gives_results and {len(each) for each in results} == {len(outputs)}:
                outputs = [reduce(Joiner().join, each) for each in zip(*results, strict=True)]
        return list(map(with_hint, outputs, declared_shapes(node)))

    def _invoke(
        self, node: Node, inner: Sequence[Invocation], inputs: list[Fact], depth: int
    ) -> list[Fact]:
        if depth > _MAX_CALL_DEPTH or any(each.function.name not in self.owned for each in inner):
            return [UNKNOWN] * len(node.outputs)
        if is_folding_barrier(inner[0].function):  # Later passes must see what the converter sees.
            return [Fact(fact.dims) for fact in inputs]
        if is_marker(inner[0].function):
            return self._run(inner[0].function, [Fact(fact.dims) for fact in inputs], depth)
        joiner = Joiner()
        if node.op not in WHILES:
            operands = inputs[len(inputs) - len(inner[0].operands) :]
            results = [self._run(each.function, operands, depth) for each in inner]
            return [reduce(joiner.join, options) for options in zip(*results, strict=True)]
        body, condition = (each.function for each in inner)
        shapes = [value.type.shape for value in body.arguments]
        carried = list(map(with_hint, inputs, shapes))
        while True:
            results_now = map(with_hint, self._run(body, carried, depth), shapes)
            joined = list(map(joiner.join, carried, results_now))
            if all(new is old for new, old in zip(joined, carried, strict=True)):
                self._run(condition, carried, depth)
                return carried
            carried = joined


def _is_alike(first: Fact, second: Fact) -> bool:
    if first.target and second.target:
        return _is_alike(first.target, second.target)
    return (first.shape, first.constant, first.target) == (
        second.shape,
        second.constant,
        second.target,
    )
