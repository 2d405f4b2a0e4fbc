"""Finding every way in which a pattern matches at a node.

The search recurses along the pattern, so its depth and its cost do not grow with the graph.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Array, DType, Node, Rewriter, Value
from prelite_passes.ir.derived import missing_attributes
from prelite_passes.ir.tfl.opcodes import NO_VALUE, PREFIX, QUANTIZED_CONSTANT
from prelite_passes.ir.types import STRING
from prelite_passes.ops.arity import takes
from prelite_passes.ops.families import BROADCASTING_IN_BOTH_DIALECTS
from prelite_passes.ops.operators import COMMUTATIVE, PLAIN_ATTRIBUTES
from prelite_passes.ops.tfl import PLAIN_OPTIONS, full_operands, is_quantized
from prelite_passes.rewrite.builder import FINAL
from prelite_passes.rewrite.pattern import ANY, Absent, Constant, Many, OneOf, Op, Pattern
from prelite_passes.rewrite.rule import Rule
from prelite_passes.rewrite.use_counts import UseCounts

_Edge = tuple[Node, int]
"""A node, and the position of one of its operands."""


@dataclass(frozen=True)
class Match:
    captures: Mapping[str, Any] = field(default_factory=dict)
    """For each name, a value, a list of values, or the value of an attribute."""
    inner: Mapping[_Edge, Node] = field(default_factory=dict)
    """The matched ops and constants, by the operand through which each was reached."""
    unshared: tuple[Node, ...] = ()

    @property
    def controls(self) -> list[Node]:
        """What the inner nodes wait for. Whatever replaces them must wait for it too."""
        return [each for node in self.inner.values() for each in node.controls]


def is_typed(node: Node) -> bool:
    """Whether the node's element types are all known, so that rules can be tried on it.

    They can be unknown in a template, and beside an op that has no definition.
    """
    values = [each for each in (*node.inputs, *node.outputs) if each.node.op != NO_VALUE]
    if not node.op.startswith(PREFIX) and any(value.type.quantization for value in values):
        return False  # TensorFlow's ops would compute on the stored integers.
    return all(isinstance(value.type.dtype, DType) for value in values)


def attribute_values(node: Node, keys: Sequence[str], analysis: Analysis) -> dict[str, Any]:
    """The values that the node states or implies, with None for an attribute that it lacks."""
    implied: dict[str, Any] = {}
    if keys and (definition := analysis.ops.get(node.op)):
        implied = {**definition.defaults, **missing_attributes(node, definition)}
    return {key: node.attrs.get(key, implied.get(key)) for key in keys}


class Matcher:
    """Matches patterns in a function as it will be once the rewriter has applied its edits."""

    def __init__(self, analysis: Analysis, rewriter: Rewriter, uses: UseCounts | None) -> None:
        """`uses` is needed only for patterns that have an unshared node."""
        self._analysis = analysis
        self._current = rewriter.current
        self._uses = uses
        self._feeds = set(analysis.module.feeds)
        self._sources: dict[Value, Value] = {}

    def matches(self, rule: Rule, node: Node) -> Iterator[Match | None]:
        """Yield each way in which the rule matches the node, or one None if it has no pattern."""
        if is_quantized(node) and not rule.quantized:
            return
        # A rule that asks for an option, such as a fused activation, deals with all its values.
        plain = PLAIN_OPTIONS.get(node.op, {})
        asked = {key: ANY for key in rule.attributes if key in plain}
        if not rule.patterns:
            others = [key for key in plain if key not in asked]
            is_plain = attribute_values(node, others, self._analysis).items() <= plain.items()
            if is_plain and takes(rule.function, 1 + len(full_operands(node))):
                yield None
        for root in rule.patterns:
            root = replace(root, attrs={**asked, **root.attrs}) if asked else root
            for match in self._match_node(root, node, Match()):
                if not rule.quantized and any(map(is_quantized, match.inner.values())):
                    continue
                if not match.unshared or self._has_no_outside_uses(match, node):
                    yield match

    def _match_node(self, pattern: Op, node: Node, match: Match) -> Iterator[Match]:
        if node.op not in pattern.ops or not is_typed(node):
            return
        if (found := self._match_attributes(pattern, node, match)) is None:
            return
        patterns, positions = list(pattern.operands), _positions(pattern, node)
        for start, each in enumerate(pattern.operands):
            if isinstance(each, Many) and len(positions) >= len(patterns) - 1:
                stop = start + len(positions) - len(patterns) + 1
                values = [self._operand((node, at)) for at in range(start, stop)]
                del patterns[start], positions[start:stop]
                if (found := self._capture(each.name, values, found)) is None:
                    return
        if len(patterns) != len(positions):
            return
        yield from self._match_operands(patterns, [(node, at) for at in positions], found)
        if len(positions) == 2 and _commutes(node):
            yield from self._match_operands(patterns, [(node, 1), (node, 0)], found)

    def _match_attributes(self, pattern: Op, node: Node, match: Match | None) -> Match | None:
        wanted = {**PLAIN_ATTRIBUTES.get(node.op, {}), **pattern.attrs}
        for key, actual in attribute_values(node, list(wanted), self._analysis).items():
            if match is not None and isinstance(wanted[key], Pattern):
                match = self._capture(wanted[key].name, actual, match)
            elif wanted[key] != actual:
                return None
        return match

    def _match_operands(
        self, patterns: Sequence[Pattern], edges: Sequence[_Edge], match: Match
    ) -> Iterator[Match]:
        if not patterns:
            yield match
            return
        for found in self._match_operand(patterns[0], edges[0], match):
            yield from self._match_operands(patterns[1:], edges[1:], found)

    def _match_operand(self, pattern: Pattern, edge: _Edge, before: Match) -> Iterator[Match]:
        value = self._operand(edge)
        source = self._source(value)
        captured = source if isinstance(pattern, Op | OneOf) else value
        if (match := self._capture(pattern.name, captured, before)) is None:
            return
        if isinstance(pattern, OneOf):
            for alternative in pattern.alternatives:
                yield from self._match_operand(alternative, edge, match)
        elif isinstance(pattern, Absent) or value.node.op == NO_VALUE:
            if value.node.op == NO_VALUE and not isinstance(pattern, Constant | Op):
                yield match
        elif isinstance(pattern, Constant):
            if self._is_constant(pattern, edge):
                yield replace(match, inner={**match.inner, edge: source.node})
        elif isinstance(pattern, Op):
            node = source.node
            if node.op not in pattern.ops or source.index != pattern.index:
                return
            # A replacement that computed a fed value or an effect anew would get another result.
            if source not in self._feeds and not self._analysis.effects.of(node):
                unshared = (*match.unshared, node) if pattern.is_unshared else match.unshared
                match = Match(match.captures, {**match.inner, edge: node}, unshared)
                yield from self._match_node(pattern, node, match)
        else:
            yield match

    def _capture(self, name: str, found: Any, match: Match) -> Match | None:
        """Return the match with this capture, or None if the name stands for something else."""
        if name in match.captures:
            return match if self._are_same(match.captures[name], found) else None
        return replace(match, captures={**match.captures, name: found}) if name else match

    def _are_same(self, first: Any, second: Any) -> bool:
        if isinstance(first, list) and isinstance(second, list):
            return len(first) == len(second) and all(map(self._are_same, first, second))
        if not (isinstance(first, Value) and isinstance(second, Value)):
            return bool(first == second)
        first, second = self._source(first), self._source(second)
        return first is second or self._are_equal_small_constants(first, second)

    def _are_equal_small_constants(self, first: Value, second: Value) -> bool:
        """Whether two values are small constants with the same elements.

        Exporters repeat a constant, such as a list of axes, for each op that reads it.
        """
        a, b = self._analysis[first], self._analysis[second]
        if first.type.dtype != second.type.dtype or not a.is_small or a.sizes != b.sizes:
            return False
        if set(first.node.controls) != set(second.node.controls):
            return False
        return a.array is not None and b.array is not None and np.array_equal(a.array, b.array)

    def _is_constant(self, pattern: Constant, edge: _Edge) -> bool:
        fact, wanted = self._analysis[self._operand(edge)], pattern.value
        if wanted is None or fact.constant is None:
            is_quantized_constant = self._operand(edge).node.op == QUANTIZED_CONSTANT
            return fact.array is not None or (wanted is None and is_quantized_constant)
        fits = fact.sizes == wanted.shape or (not wanted.ndim and self._acts_as_scalar(edge))
        return fits and fact.array is not None and _are_close(fact.array, wanted, pattern.relative)

    def _acts_as_scalar(self, edge: _Edge) -> bool:
        """Whether the operand is broadcast, and adds nothing to the shape of the result."""
        node, position = edge
        if node.op not in BROADCASTING_IN_BOTH_DIALECTS:
            return False
        result = self._analysis[node.output]
        others = (self._operand((node, at)) for at in range(len(node.inputs)) if at != position)
        return any(self._analysis[other].has_shape_of(result) for other in others)

    def _operand(self, edge: _Edge) -> Value:
        node, position = edge
        operands = node.inputs if position < len(node.inputs) else full_operands(node)
        return self._current(operands[position])

    def _is_plain_copy(self, value: Value) -> bool:
        """Whether the value is the result of an Identity that a pattern may look through.

        A copy of a reference is not plain, since it reads the variable at a certain time.
        """
        node = value.node
        if node.op != "Identity" or node.controls or value in self._feeds:
            return False
        if len(node.inputs) != 1:
            return False
        producer = self._analysis.ops.get(node.inputs[0].node.op)
        return producer is None or not any(port.type.is_ref for port in producer.outputs)

    def _source(self, value: Value) -> Value:
        """The value that a chain of plain copies starts from. No chain is walked twice."""
        passed: dict[Value, None] = {}
        while value not in passed and self._is_plain_copy(value):
            passed[value] = None
            value = self._current(self._sources.get(value) or value.node.inputs[0])
        self._sources.update(dict.fromkeys(passed, value))
        return value

    def _has_no_outside_uses(self, match: Match, root: Node) -> bool:
        """Whether the match accounts for every use of its unshared nodes."""
        uses = self._uses
        assert uses is not None
        if not uses[root]:
            return False
        inside: Counter[Node] = Counter()
        pending = list(match.inner)
        while pending:
            value = self._operand(pending.pop())
            inside[value.node] += 1
            if self._is_plain_copy(value) and inside[value.node] == uses[value.node]:
                pending.append((value.node, 0))  # Only the match uses this copy.
        return all(inside[n] == uses[n] and FINAL not in n.attrs for n in match.unshared)


def _positions(pattern: Op, node: Node) -> list[int]:
    """Return the positions of the operands to match.

    A pattern need not list the last ones if they are left out.
    """
    operands = full_operands(node)
    while len(operands) > len(pattern.operands) and operands[-1].node.op == NO_VALUE:
        operands.pop()
    return list(range(len(operands)))


def _commutes(node: Node) -> bool:
    """Whether to try the operands swapped too.

    `Add` does not commute on strings, which it concatenates. With one value as both operands, a
    swap finds nothing new.
    """
    if node.op not in COMMUTATIVE or len(node.inputs) != 2:
        return False
    return node.inputs[0] is not node.inputs[1] and node.output.type.dtype != STRING


def _are_close(actual: Array, wanted: Array, relative: float) -> bool:
    if actual.dtype.kind not in "fc":
        return actual.dtype.kind in "biu" and bool(np.all(actual == wanted))
    if wanted.dtype.kind == "c" and actual.dtype.kind == "f":
        return False
    with np.errstate(over="ignore"):
        rounded = wanted.astype(actual.dtype)
    return bool(np.allclose(actual, rounded, rtol=relative, atol=0))
