"""Shapes and constants across a whole module.

Facts flow into a function only if one node alone runs it. Any other starts from what it declares.
"""

from collections.abc import Sequence
from functools import reduce

from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.flow import (
    Invocation,
    inference_functions,
    invocations,
    owned_functions,
)
from prelite_passes.analysis.node_facts import NodeFacts, declared_shapes, with_hint
from prelite_passes.analysis.variables import variable_facts
from prelite_passes.ir import Block, Function, Module, Node, Value
from prelite_passes.ir.opcodes import WHILES, WRAPPERS
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ops.facts import UNKNOWN, Fact, Joiner, as_dims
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
        self._orders: dict[Block, list[Node]] = {}
        for function in self.functions:
            if function.body not in self._orders:
                self._run(function, [UNKNOWN] * len(function.arguments), depth=0)

    def __getitem__(self, value: Value) -> Fact:
        return self._facts.get(value) or Fact(as_dims(value.type.shape))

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
                outputs = self._nodes.infer(node, inputs)
            for value, fact in zip(node.outputs, outputs, strict=True):
                facts[value] = given.get(value, fact)
        return [self[value] for value in block.results]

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
