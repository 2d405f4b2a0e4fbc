"""Replacing many nodes of a function at once, or none of them."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

from prelite_passes.analysis.flow import inference_functions
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.ir import Function, Module, Node, NodeList, Rewriter, Uses, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.facts import Dim, Fact, Symbol
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.builder import FINAL
from prelite_passes.rewrite.emitter import Operand
from prelite_passes.rewrite.rules import DeclinedError, Expr, TfliteBuilder
from prelite_passes.rewrite.use_counts import UseCounts
from prelite_passes.targets import Target

LEAST_GAIN = 1000
"""A rewrite is worth making only if it saves copying at least this many elements."""
_OPEN_SIZE = 32
"""What an open size is taken to be, when costs are compared."""


def elements(dims: Iterable[Dim]) -> int:
    return math.prod(dim if isinstance(dim, int) else _OPEN_SIZE for dim in dims)


class Editor:
    """Collects the edits of one sweep over a function.

    The function's nodes stay as they are until `finish` applies the edits.
    """

    def __init__(
        self, function: Function, analysis: Analysis, target: Target, budget: SizeBudget
    ) -> None:
        self.function, self.analysis, self.target = function, analysis, target
        self.rewriter = Rewriter(analysis.module, function)
        self.nodes = opcodes.operators(function)
        self.count = 0
        self._budget = budget
        self._removed: set[Node] = set()
        self._replaced: list[Value] = []

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.function)

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.function.body.nodes)}

    @cached_property
    def origins(self) -> dict[Dim, tuple[Value, int]]:
        """Map each open size to the first value that has it, and the axis that it is on."""
        found: dict[Dim, tuple[Value, int]] = {}
        for value in (*self.function.arguments, *(v for n in self.nodes for v in n.outputs)):
            for axis, dim in enumerate(self.dims(value)):
                if isinstance(dim, Symbol):
                    found.setdefault(dim, (value, axis))
        return found

    @cached_property
    def _counts(self) -> UseCounts:
        return UseCounts(
            self.function, Rewriter(self.analysis.module, self.function), self.analysis
        )

    def dims(self, value: Value) -> tuple[Dim, ...]:
        """Return the value's dimensions, or an empty tuple if its rank is unknown."""
        return self.analysis[value].dims or ()

    def is_movable(self, node: Node) -> bool:
        """Whether the node is still there, has one result, and may be computed in another way."""
        values = [each for each in (*node.inputs, *node.outputs) if not tensors.is_absent(each)]
        return (
            len(node.outputs) == 1
            and node in self.positions
            and node not in self._removed
            and FINAL not in node.attrs
            and node.op not in opcodes.PSEUDO_OPS
            and not any(tensors.is_variable(v) or self.analysis[v].dims is None for v in values)
        )

    def is_large(self, value: Value) -> bool:
        return elements(self.dims(value)) >= LEAST_GAIN

    def sole_source(self, value: Value, ops: Collection[str]) -> Node | None:
        """Return the node that computes the value, if its op is in `ops` and it is movable.

        The value must have exactly one reader, and must not be a result of the function.
        """
        is_unshared = len(self.uses.readers(value)) == 1 and not self.uses.is_returned(value)
        node = value.node
        return node if node.op in ops and is_unshared and self.is_movable(node) else None

    def freed_with(self, node: Node, still_read: Iterable[Value]) -> list[Node]:
        """Return the nodes that become unused when `node` is removed.

        Nodes that led to a value that was replaced earlier in the sweep are not counted again.
        """
        return self._counts.freed_with(node, [*still_read, *self._replaced])

    def attempt(self, build: Callable[["Edit"], object]) -> bool:
        """Build an edit, and return whether it was accepted.

        It is dropped if `build` declines, the runtime lacks a new op, or the file has no room.
        """
        edit = Edit(self)
        try:
            build(edit)
        except DeclinedError:
            return False
        added = [node for made in edit.made.values() for node in made.nodes]
        operators = (node for node in added if node.op not in opcodes.PSEUDO_OPS)
        if not edit.results or not all(map(self.target.table.on_the_cpu.takes_node, operators)):
            return False
        read = [*edit.results.values(), *(value for node in added for value in node.inputs)]
        removed = edit.removed or {
            each for old in edit.results for each in self.freed_with(old.node, read)
        }
        if not self._budget.allows(list(removed), added):
            return False
        self._removed.update(removed)
        self._replaced += edit.results
        for node, made in edit.made.items():
            self.rewriter.before(node).nodes += made.nodes
        new_nodes = set(added)
        for old, new in edit.results.items():
            if new.node in new_nodes:
                # Keep the layer's name, as `old` may come from an op that only moved its result.
                name = new.node.name
                tensors.take_over_fields(new, old)
                new.node.name = name
                self.analysis.assume(new, Fact(self.analysis[old].dims))
            self.rewriter.redirect(old, new)
        self.count += 1
        return True

    def finish(self) -> None:
        self.rewriter.apply()
        body = self.function.body
        with_effects = filter(self.analysis.effects.of, body.nodes)
        needed = ancestors([*(value.node for value in body.results), *with_effects])
        body.nodes = [node for node in body.nodes if node in needed]
        tensors.set_results(self.function, body.results)


class Edit:
    """One change to a function: the new nodes, and the old values that they replace."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.made: dict[Node, NodeList] = {}
        self.results: dict[Value, Value] = {}
        self.removed: set[Node] = set()
        """The nodes that the edit removes.

        This may stay empty if each of them leads to just one of the replaced values.
        """

    def before(self, node: Node, named_for: Node | None = None) -> TfliteBuilder:
        editor = self.editor
        made = self.made.setdefault(node, NodeList(editor.rewriter.names))
        made.prefix = f"{(named_for or node).name}/"
        return TfliteBuilder(
            named_for or node, editor.target, made, editor.analysis, editor.analysis.ops
        )

    def replace(self, old: Value, new: Expr) -> None:
        self.results[old] = new.value


def edit_functions(
    module: Module,
    context: Context,
    target: Target,
    budget: SizeBudget,
    when: Callable[[Node], bool],
    sweep: Callable[[Editor], object],
) -> int:
    """Sweeps each function that has a node for which `when` holds. Returns the number of edits."""
    count, analysis = 0, None
    for function in inference_functions(module):
        if not is_guarded(function) and any(map(when, function.body.nodes)):
            analysis = analysis or analyze(module, context)
            sweep(editor := Editor(function, analysis, target, budget))
            if editor.count:
                editor.finish()
                analysis = None
            count += editor.count
    return count


def each_node(
    when: Callable[[Node], bool], build: Callable[[Edit, Node], object]
) -> tuple[Callable[[Node], bool], Callable[[Editor], None]]:
    """Return `when` and `sweep` for `edit_functions`, to try `build` on each matching node."""

    def sweep(editor: Editor) -> None:
        for node in filter(editor.is_movable, filter(when, editor.nodes)):
            editor.attempt(lambda edit: build(edit, node))  # noqa: B023

    return when, sweep


def copy_of(b: TfliteBuilder, node: Node, operands: Sequence[Operand], **changes: object) -> Expr:
    """Copy the node with its name, options and scale onto operands that may have other sizes."""
    attrs = {key: node.attrs[key] for key in node.attrs if key != tensors.FIELDS}
    (result,) = b.unchecked(
        node.op, operands, [node.output.type.with_shape(None)], **attrs | changes
    )
    result.value.node.name = node.name
    return result


def with_dims(x: Expr, dims: Sequence[Dim]) -> Expr:
    """Tell the analysis the dimensions of the new value `x`, and return `x`."""
    x.emitter.analysis.assume(x.value, Fact(tuple(dims)))
    return x
