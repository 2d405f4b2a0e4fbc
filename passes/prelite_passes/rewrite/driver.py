"""Applying rules until none fits.

The driver deals with names, control edges, nested functions, composites and remarks, so that rules
need not. It visits each node once, operands first, and then visits the nodes that replaced it. A
rule is never applied to nodes that descend from its own output, so the process always ends.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from prelite_passes.analysis.flow import inference_functions, live_nodes
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.analysis.node_facts import with_hint
from prelite_passes.analysis.storage import Storage
from prelite_passes.ir import Block, DType, Function, Module, Node, Rewriter, Tensor, Value, walk
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.traversal import ancestors, in_execution_order, nested_blocks
from prelite_passes.ir.types import shapes_compatible
from prelite_passes.ops.tfl import full_operands
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.builder import FINAL, Builder
from prelite_passes.rewrite.expr import Expr
from prelite_passes.rewrite.matcher import Match, Matcher, attribute_values, is_typed
from prelite_passes.rewrite.rule import ANY_OP, DeclinedError, Rule
from prelite_passes.rewrite.tflite_builder import TfliteBuilder
from prelite_passes.rewrite.use_counts import UseCounts
from prelite_passes.targets import DEFAULT_TARGET, Target

_WIDE_TYPES = ("float64", "complex128")
_Ancestry = frozenset[Rule]
"""The rules whose replacements, one after another, produced a node."""


class Replacement(NamedTuple):
    rule: Rule
    removed: Sequence[Node]
    added: Sequence[Node]


_Check = Callable[[Replacement], bool]


def apply_rules(
    module: Module,
    context: Context,
    rules: Sequence[Rule],
    target: Target = DEFAULT_TARGET,
    analysis: Analysis | None = None,
    accepts: _Check | None = None,
) -> int:
    """Apply the rules to the module, and return how many nodes were replaced.

    An op's rules are tried in order. `accepts`, if given, can refuse each replacement.
    """
    count, index = 0, _Index(rules, target)
    for is_last in False, True:
        first = _Index([rule for rule in rules if rule.last == is_last], target)
        functions = [
            function
            for function in (_unguarded_functions(module) if first else ())
            if any(map(first.rules_for, live_nodes(module, function)))
        ]
        if functions:
            later = index if is_last else first
            driver = _Driver(
                analysis or analyze(module, context), context, first, later, target, accepts
            )
            count += driver.run(functions, needed_only=is_last)
    return count


class _Index(dict[str, list[Rule]]):
    def __init__(self, rules: Sequence[Rule], target: Target) -> None:
        self._target = target
        for rule in rules:
            for op in rule.ops:
                self.setdefault(op, []).append(rule)

    def rules_for(self, node: Node) -> list[Rule]:
        if not node.op.startswith(opcodes.PREFIX):
            rules = *self.get(ANY_OP, ()), *self.get(node.op, ())
        else:  # Writing a variable tensor is an effect, which a replacement would not have.
            rules = () if any(map(tensors.is_variable, node.outputs)) else (*self.get(node.op, ()),)
        return [
            rule
            for rule in rules
            if (rule.when is None or rule.when(node))
            and (rule.only_if is None or rule.only_if(self._target, node))
        ]


def _unguarded_functions(module: Module) -> list[Function]:
    return [each for each in inference_functions(module) if not is_guarded(each)]


def _operands_first(blocks: Sequence[Block]) -> Iterator[Node]:
    for block in blocks:
        for node in in_execution_order(block):
            for region in node.regions:
                yield from _operands_first(region)
            yield node


def _candidates(
    rules: Sequence[Rule], node: Node, ancestry: _Ancestry, matcher: Matcher
) -> Iterator[tuple[Rule, Match | None]]:
    """Yield the rules to try on a node.

    A rule with a pattern comes once for each of its matches.
    """
    for rule in rules:
        if rule not in ancestry:
            yield from ((rule, match) for match in matcher.matches(rule, node))


def _as_argument(captured: Any, builder: Builder) -> Any:
    """Wrap a capture for the rule's function. An operand that is left out becomes None."""
    if isinstance(captured, list):
        return [_as_argument(each, builder) for each in captured]
    if not isinstance(captured, Value):
        return captured
    return None if captured.node.op == opcodes.NO_VALUE else builder.wrap(captured)


class _Sweep(NamedTuple):
    """What the driver holds while it goes through one function."""

    function: Function
    rewriter: Rewriter
    matcher: Matcher
    uses: UseCounts | None


class _Driver:
    def __init__(
        self,
        analysis: Analysis,
        context: Context,
        first: _Index,
        later: _Index,
        target: Target,
        accepts: _Check | None,
    ) -> None:
        """`first` has the rules for the original nodes, and `later` those for new nodes."""
        self._target = target
        self._accepts = accepts
        self._analysis = analysis
        self._module = analysis.module
        self._context = context
        self._first, self._later = first, later
        self._pending: list[tuple[Function, _Ancestry]] = []
        self._replaced = 0
        self._is_tflite = opcodes.is_tflite(self._module)

    def run(self, functions: Iterable[Function], *, needed_only: bool) -> int:
        self._pending = [(function, frozenset()) for function in functions]
        rules = (rule for each in self._later.values() for rule in each)
        counts_uses = self._accepts or any(rule.needs_use_counts for rule in rules)
        for function, ancestry in self._pending:
            replaced_before = self._replaced
            with Rewriter(self._module, function) as rewriter:
                uses = UseCounts(function, rewriter, self._analysis) if counts_uses else None
                sweep = _Sweep(function, rewriter, Matcher(self._analysis, rewriter, uses), uses)
                nodes = list(_operands_first(function.blocks))
                needed = self._needed(function) if needed_only else set(nodes)
                stack = [(node, ancestry) for node in reversed(nodes) if node in needed]
                while stack:
                    stack += reversed(self._visit(sweep, *stack.pop()))
            if self._is_tflite and self._replaced > replaced_before:
                # No converter follows that would drop the nodes which the rules have bypassed.
                needed = self._needed(function)
                function.body.nodes = [node for node in function.body.nodes if node in needed]
                tensors.set_results(function, function.body.results)
        return self._replaced

    def _needed(self, function: Function) -> set[Node]:
        """The function's nodes, except those that earlier rules have left without a reader."""
        effects, blocks = self._analysis.effects, nested_blocks(function.blocks)
        roots = [value.node for block in blocks for value in block.results]
        roots += [n for n in walk(function) if n in self._module.anchors or effects.of(n)]
        return ancestors(roots)

    def _visit(
        self, sweep: _Sweep, node: Node, ancestry: _Ancestry
    ) -> list[tuple[Node, _Ancestry]]:
        """Applies the first rule that fits the node, and returns the new nodes."""
        if node in self._module.housekeeping:
            return []
        rewriter = sweep.rewriter
        node.inputs = [rewriter.current(value) for value in node.inputs]
        rules = (self._later if ancestry else self._first).rules_for(node)
        if not rules or FINAL in node.attrs or not is_typed(node):
            return []
        reason = ""
        for rule, match in _candidates(rules, node, ancestry, sweep.matcher):
            made = rewriter.before(node)
            kind = TfliteBuilder if node.op.startswith(opcodes.PREFIX) else Builder
            builder = kind(node, self._target, made, self._analysis, self._context.ops)
            try:
                results = self._results(rule, match, builder)
            except DeclinedError as decline:
                results, reason = None, reason or str(decline)
            if results is None:
                made.nodes.clear()
                continue
            if constants := self._constants(node):
                made.nodes.clear()
                results, builder.functions = list(map(builder.from_tensor, constants)), []
            if not self._is_accepted(sweep, rule, node, made.nodes, results):
                made.nodes.clear()
                continue
            new, ancestry = list(made.nodes), ancestry | {rule}
            if match and (controls := match.controls):
                node.wait_for(controls)
            self._replace(rule, node, results, rewriter)
            if sweep.uses is not None:
                sweep.uses.note_replacement(node, made.nodes)
            for message in builder.warnings:
                self._context.remarks.warn(message)
            self._pending += [(self._module.functions.add(f), ancestry) for f in builder.functions]
            return [(each, ancestry) for each in new]
        if reason:
            where = sweep.function.where(node)
            self._context.remarks.declined.setdefault(node.op, reason)
            self._context.remarks.remark(f"this {node.op} stays: {reason}", where)
        return []

    def _is_accepted(
        self, sweep: _Sweep, rule: Rule, node: Node, added: Sequence[Node], results: Sequence[Expr]
    ) -> bool:
        if self._accepts is None or sweep.uses is None:
            return True
        read = [*(each.value for each in results), *(v for each in added for v in each.inputs)]
        removed = sweep.uses.freed_with(node, read)
        return bool(sweep.uses[node]) and self._accepts(Replacement(rule, removed, added))

    def _results(self, rule: Rule, match: Match | None, builder: Builder) -> Sequence[Expr] | None:
        node = builder.node
        attrs = self._attributes(rule, node)
        if match is None:
            results = rule.function(builder, *_as_argument(full_operands(node), builder), **attrs)
        else:
            captures = {
                name: _as_argument(found, builder)
                for name, found in match.captures.items()
                if name in rule.captures
            }
            results = rule.function(builder, **captures, **attrs)
        listed: Sequence[Expr] | None = [results] if isinstance(results, Expr) else results
        for old, new in zip(node.outputs, listed or (), strict=False):
            if new.value.type.quantization != old.type.quantization:
                raise DeclinedError("its replacement would have another scale")
        return listed

    def _constants(self, node: Node) -> list[Tensor]:
        """The node's results if they are constant, and not much larger than their sources.

        Results of 64 bits are always folded, since a replacement would compute them in 32.
        """
        facts = [self._analysis[value] for value in node.outputs]
        if not all(fact.constant for fact in facts):
            return []
        is_wide = any(str(v.type.dtype) in _WIDE_TYPES for v in (*node.inputs, *node.outputs))
        may_stay = not (is_wide or self._is_tflite)
        if may_stay and any(map(Storage(self._analysis).grows, node.outputs)):
            return []
        tensors = [Tensor.of(array) for fact in facts if (array := fact.array) is not None]
        return tensors if len(tensors) == len(facts) else []

    def _attributes(self, rule: Rule, node: Node) -> dict[str, Any]:
        """The attributes that the rule asks for, with None for any that this op does not have."""
        if not rule.attributes or (definition := self._context.ops.get(node.op)) is None:
            return {}
        attrs = attribute_values(node, rule.attributes, self._analysis)
        required = definition.attributes.keys() - definition.optional
        if lacking := [key for key in attrs if attrs[key] is None and key in required]:
            raise DeclinedError(f"it lacks the attribute '{lacking[0]}'")
        return attrs

    def _replace(self, rule: Rule, node: Node, results: Sequence[Expr], rewriter: Rewriter) -> None:
        analysis = self._analysis
        if len(results) != len(node.outputs):
            raise TypeError(f"{rule.name} gives {len(results)} results for {node.op}")
        made = set(rewriter.before(node).nodes)
        for old, new in zip(node.outputs, results, strict=True):
            if isinstance(old.type.dtype, DType) and new.dtype != old.type.dtype.base:
                raise TypeError(f"{rule.name} gives {new.dtype} for {old.type.dtype}")
            if new.value.node in made and node.op.startswith(opcodes.PREFIX):
                tensors.take_over_fields(new.value, old)
            if new.value.node in made and shapes_compatible(new.known_shape, analysis[old].shape):
                analysis.assume(new.value, with_hint(new.fact, analysis[old].shape))
        rewriter.replace(node, [each.value for each in results])
        self._replaced += 1
