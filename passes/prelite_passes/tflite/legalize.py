"""Making a TFLite file one that a runtime takes."""

from dataclasses import dataclass

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl import opcodes
from prelite_passes.pipeline import Context, option
from prelite_passes.rewrite.driver import apply_rules
from prelite_passes.rewrite.rule import Rule, rule_families
from prelite_passes.targets import Runtime, Target
from prelite_passes.targets.table import Support
from prelite_passes.tflite import rules
from prelite_passes.tflite.base import TflitePass
from prelite_passes.tflite.shared_results import SeparateResults
from prelite_passes.tflite.shrinking_outputs import CopyShrinkingOutputs


def families() -> dict[str, list[Rule]]:
    return rule_families(rules)


@dataclass(frozen=True)
class Legalize(TflitePass):
    """Rewrite the `tfl` ops that a runtime refuses or gets wrong, and fail on those that are left.

    Custom ops stay, since an app can register kernels for them. So do the ops that the GPU
    refuses, since the CPU runs those.
    """

    name = "legalize"

    runtime: Runtime = option("interpreter", "the runtime that has to take the file")

    def rewrite(self, module: Module, context: Context) -> None:
        self.apply(module, context)
        table = Target(self.runtime).table
        builtin = [node for node in opcodes.all_operators(module) if node.op != opcodes.CUSTOM]
        left = table.objections(builtin)
        if table.fallback:
            wrong = (node for node in builtin if table.verdict(node).support == Support.WRONG)
            left = table.fallback.objections(builtin) or table.objections(wrong)
        if left:
            hint = "rewrite the model with other ops, or choose another --runtime"
            raise PreliteError("; ".join(left), hint=hint)

    def apply(self, module: Module, context: Context) -> None:
        """Rewrite what can be rewritten, and leave the rest."""
        listed = [rule for family in families().values() for rule in family]
        count = apply_rules(module, context, listed, Target(self.runtime))
        context.remarks.count("ops legalized", count)
        if count:  # A rule may have removed the op that gave a result a tensor of its own.
            SeparateResults().rewrite(module, context)
            CopyShrinkingOutputs().rewrite(module, context)
