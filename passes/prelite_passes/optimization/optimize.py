"""The pass that makes a TFLite file faster."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

from prelite_passes.ir import Module
from prelite_passes.ir.tfl import metadata, opcodes
from prelite_passes.optimization import arithmetic, fast_kernels, less_work
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.graph_rewrites import GraphRewrite, graph_rewrites_in
from prelite_passes.optimization.less_work.scales import folded_scales
from prelite_passes.pipeline import Context, option
from prelite_passes.rewrite.driver import Replacement, apply_rules
from prelite_passes.rewrite.rule import Rule, rules_of
from prelite_passes.targets import Runtime, RuntimeTable, Target
from prelite_passes.tflite.base import TflitePass
from prelite_passes.tflite.shared_results import SeparateResults
from prelite_passes.tflite.shrinking_outputs import CopyShrinkingOutputs

PACKAGES = less_work, arithmetic, fast_kernels
"""The packages run in this order, as a rewrite for a kernel may hide what the others look for."""


@dataclass(frozen=True)
class Optimize(TflitePass):
    """Rewrite a TFLite file so that it runs faster, within the error limits of its mode.

    The file grows by at most a tenth, or by 128 kB if that is more. Runtimes without XNNPACK get
    only the rewrites that leave out work.
    """

    name = "optimize"

    runtime: Runtime = option("interpreter", "the runtime that the file is for")
    integers: bool = option(False, "the file will be quantized to integers, as for lower-ops")
    keep_integers: bool = option(False, "no op that is or will be in integers may become float")
    skip: str = option("", "the names of the rewrites to leave out, with ; between them")

    def rewrite(self, module: Module, context: Context) -> None:
        self.apply(module, context)

    def apply(
        self,
        module: Module,
        context: Context,
        release: RuntimeTable | None = None,
        packages: Sequence[ModuleType] = PACKAGES,
    ) -> None:
        """Apply the rewrites of `packages`.

        If an older `release` is given, it too must have the ops that a rule adds.
        """
        entries = module.graph.attrs.get(metadata.METADATA, ())
        if any(entry["name"] == metadata.MEMORY_PLAN for entry in entries):
            return  # Any new tensor would make that plan wrong.
        target, skipped = Target(self.runtime, self.integers), self.skip.split(";")
        applied, budget = Counter[Rule | GraphRewrite](), SizeBudget(module)
        tables = [target.table.on_the_cpu, *filter(None, [release])]

        def accepts(replacement: Replacement) -> bool:
            operators = (node for node in replacement.added if node.op not in opcodes.PSEUDO_OPS)
            is_taken = all(table.takes_node(node) for node in operators for table in tables)
            if is_taken and budget.allows(replacement.removed, replacement.added):
                applied[replacement.rule] += 1
                return True
            return False

        is_free = target.table.has_xnnpack and not self.keep_integers
        for package in (each for each in packages if is_free or each is less_work):
            for each in (each for each in graph_rewrites_in(package) if each.name not in skipped):
                applied[each] += each.function(module, context, target, budget)
            rules = [rule for rule in rules_of(package) if rule.name not in skipped]
            apply_rules(module, context, rules, target, accepts=accepts)
        if (
            any(each in rules_of(fast_kernels) for each in +applied)
            and folded_scales.name not in skipped
        ):
            # A convolution that has lost the ops around it can now take the scales behind them.
            applied[folded_scales] += folded_scales.function(module, context, target, budget)
        context.remarks.rewrites.update({each.name: count for each, count in (+applied).items()})
        if +applied:  # A rewrite may have removed the op that gave a result a tensor of its own.
            SeparateResults().rewrite(module, context)
            CopyShrinkingOutputs().rewrite(module, context)
