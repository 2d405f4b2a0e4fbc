"""Shapes and constants across a whole module.

Facts flow into a function only if one node alone runs it. Any other starts from what it declares.
"""

from collections.abc import Sequence
from functools import reduce

from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.facts import UNKNOWN, Fact, Joiner, as_dims
from prelite_passes.analysis.flow import (
    Invocation,
    inference_functions,
    invocations,
    live_nodes,
    owned_functions,
)
from prelite_passes.analysis.node_facts import NodeFacts, declared_shapes, with_hint
from prelite_passes.analysis.variables import variable_facts
from prelite_passes.ir import Block, Function, Module, Node, Value
from prelite_passes.ir.ops import WHILES
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.pipeline import Context

_MAX_CALL_DEPTH = 40


class Analysis:
    """A snapshot: `analysis[value]` is the fact about a value that existed when it was made."""

    def __init__(self, module: Module, context: Context) -> None:
        self.module = module
        self.effects = Effects(module, context.ops)
        self.owned = owned_functions(module)
        self.functions = inference_functions(module)
        self._nodes = NodeFacts(context, self.effects)
        self._given = variable_facts(module, context.ops)
        self._given |= {value: Fact(as_dims(value.type.shape)) for value in module.feeds}
        self._facts: dict[Value, Fact] = {}
        self._orders: dict[Function, list[Node]] = {}
        for function in self.functions:
            if function not in self._orders:
                self._run(function, [UNKNOWN] * len(function.arguments), depth=0)

    def __getitem__(self, value: Value) -> Fact:
        return self._facts.get(value) or Fact(as_dims(value.type.shape))

    def _run(self, function: Function, arguments: Sequence[Fact], depth: int) -> list[Fact]:
        facts, given = self._facts, self._given
        for value, fact in zip(function.arguments, arguments, strict=True):
            facts[value] = given.get(value) or with_hint(fact, value.type.shape)
        if function not in self._orders:
            live = Block(nodes=live_nodes(self.module, function), ordered=function.body.ordered)
            self._orders[function] = in_execution_order(live)
        for node in self._orders[function]:
            inputs = [facts.get(value, UNKNOWN) for value in node.inputs]
            if (inner := invocations(self.module, node)) is None:
                outputs = self._nodes.infer(node, inputs)
            else:
                outputs = self._invoke(node, inner, inputs, depth + 1)
                outputs = list(map(with_hint, outputs, declared_shapes(node)))
            for value, fact in zip(node.outputs, outputs, strict=True):
                facts[value] = given.get(value, fact)
        return [self[value] for value in function.body.results]

    def _invoke(
        self, node: Node, inner: Sequence[Invocation], inputs: list[Fact], depth: int
    ) -> list[Fact]:
        if depth > _MAX_CALL_DEPTH or any(each.function.name not in self.owned for each in inner):
            return [UNKNOWN] * len(node.outputs)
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
