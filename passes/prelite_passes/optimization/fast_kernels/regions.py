"""Finding connected ops that can work in another layout together, and replacing them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from prelite_passes.analysis.flow import inference_functions
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.ir import Function, Module, Node, Rewriter, Uses, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops import tfl
from prelite_passes.ops.families import BROADCASTING, UNARY
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import Expr, TfliteBuilder

ELEMENTWISE = frozenset(tfl.counterparts_of(UNARY | BROADCASTING)) | tfl.named(
    "dequantize gelu hard_swish prelu quantize relu_0_to_1 relu_n1_to_1"
)
REDUCTIONS = tfl.named("mean reduce_max reduce_min sum")


def axes_of(reduction: Node) -> set[int] | None:
    """Counted from the front. None if they are computed, or if the rank is unknown."""
    shape, axes = reduction.inputs[0].type.shape, tensors.stored_array(reduction.inputs[1])
    return {int(axis) % len(shape) for axis in axes.flat} if shape and axes is not None else None


def drops_axes(node: Node) -> bool:
    return node.op in REDUCTIONS and not node.attrs.get("keep_dims")


class RegionEditor:
    """Collects the replacements for one region of a function after another."""

    def __init__(
        self, module: Module, function: Function, context: Context, budget: SizeBudget
    ) -> None:
        self.function = function
        self._module, self._context, self._budget = module, context, budget
        self._rewriter = Rewriter(module, function)
        self._builders: dict[Node, TfliteBuilder] = {}
        self._results: dict[Value, Value] = {}
        self.count = 0
        """How many regions were replaced."""

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.function)

    @cached_property
    def analysis(self) -> Analysis:
        return analyze(self._module, self._context)

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.function.body.nodes)}

    def regions(self, links: dict[Node, Sequence[Value]]) -> Iterator[list[Node]]:
        """The groups of these nodes that hand on or share these operands, each in its order.

        A reduction that drops axes hands nothing on.
        """
        seen: set[Node | Value] = set()
        for start in links:
            region, pending = [], list[Node | Value]([start])
            while pending:
                if (each := pending.pop()) in seen:
                    continue
                seen.add(each)
                if isinstance(each, Node):
                    region.append(each)
                    pending += [*links[each], *([] if drops_axes(each) else each.outputs)]
                else:
                    pending += [n for n in self.uses.readers(each) if each in links.get(n, ())]
                    pending += (
                        [each.node] if each.node in links and not drops_axes(each.node) else []
                    )
            if region:
                yield sorted(region, key=self.positions.__getitem__)

    def before(self, node: Node) -> TfliteBuilder:
        if node not in self._builders:
            self._builders[node] = TfliteBuilder.before(node, self._rewriter, self.analysis)
        return self._builders[node]

    def replace(self, old: Value, new: Expr) -> None:
        self._results[old] = new.value

    def commit(self) -> None:
        """Keep the replacements since the last call, if the file has room for them."""
        lists = [self._rewriter.before(node).nodes for node in self._builders]
        added = [node for nodes in lists for node in nodes]
        if self._budget.allows([old.node for old in self._results], added):
            self.count += 1
            is_new = set(added).__contains__
            for old, new in self._results.items():
                if is_new(new.node) and new.node in self._rewriter.before(old.node).nodes:
                    tensors.take_over_fields(new, old)
                self._rewriter.redirect(old, new)
        else:
            for nodes in lists:
                nodes.clear()
        self._builders, self._results = {}, {}

    def finish(self) -> None:
        body, effects = self.function.body, self.analysis.effects
        kept = list(filter(effects.of, body.nodes))
        self._rewriter.apply()
        needed = ancestors([*kept, *(value.node for value in body.results)])
        body.nodes = [node for node in body.nodes if node in needed]
        tensors.set_results(self.function, body.results)


def edit_regions(
    module: Module, context: Context, budget: SizeBudget, edit: Callable[[RegionEditor], None]
) -> int:
    """Run `edit` on each function. Returns how many regions it replaced."""
    count = 0
    for function in inference_functions(module):
        if not is_guarded(function):
            edit(editor := RegionEditor(module, function, context, budget))
            if editor.count:
                editor.finish()
            count += editor.count
    return count
