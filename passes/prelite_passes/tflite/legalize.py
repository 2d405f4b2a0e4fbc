"""Rewriting a TFLite file so that a given runtime takes it."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Node, Uses
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import entry_functions
from prelite_passes.pipeline import Context, option
from prelite_passes.rewrite.driver import apply_rules
from prelite_passes.rewrite.rule import Rule, rule_families, rules_of
from prelite_passes.targets import RUNTIMES, Runtime, Target
from prelite_passes.targets.table import RuntimeTable, Support
from prelite_passes.targets.wrong_forms import is_real
from prelite_passes.tflite import decompositions, rules
from prelite_passes.tflite.base import TflitePass
from prelite_passes.tflite.copies import copy_results
from prelite_passes.tflite.decompositions import arithmetic
from prelite_passes.tflite.fixed_batch import fix_open_batch
from prelite_passes.tflite.shared_results import SeparateResults
from prelite_passes.tflite.shrinking_outputs import CopyShrinkingOutputs

_MOST_ROUNDS = 3
"""A rule never sees its own output in one round, but another rule may turn it into a match."""


def families() -> dict[str, list[Rule]]:
    return rule_families(rules)


@cache
def decompositions_where_lacked() -> list[Rule]:
    """Return the quantizer's decompositions, limited to ops that the runtime lacks in floats."""
    found = rule_families(decompositions)
    listed = *found["activations"], *found["volumes"], arithmetic.sum_of_many
    return [replace(rule, only_if=_is_lacked_in_floats, runtime="gpu") for rule in listed]


def rewritable_ops() -> set[str]:
    """The ops that have a rule which does not need all their operands to be constants."""
    listed = (rule for name, own in families().items() if name != "constants" for rule in own)
    return {op for rule in (*listed, *decompositions_where_lacked()) for op in rule.ops}


def _is_lacked_in_floats(target: Target, node: Node) -> bool:
    """Whether the target lacks the node's op.

    For the ADD of a bias, the convolution before it decides.
    """
    nodes = [value.node for value in node.inputs] if node.op == "tfl.add" else [node]
    operators = (each for each in nodes if each.op not in opcodes.PSEUDO_OPS)
    return not all(map(target.table.takes_node, operators))


@dataclass(frozen=True)
class Legalize(TflitePass):
    """Rewrite the `tfl` ops that a runtime refuses or gets wrong, and fail on those that are left.

    Custom ops stay, since an app can register kernels for them. So do the ops that the GPU
    refuses, since the CPU runs those. For the GPU, an open batch gets its stored size.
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
            hint = "rewrite the model with other ops"
            if others := [name for name, each in RUNTIMES.items() if not each.objections(builtin)]:
                hint += f", or use --runtime {others[0]}"
            raise PreliteError("; ".join(left), hint=hint)

    def apply(self, module: Module, context: Context) -> None:
        """Rewrite what can be rewritten, and leave the rest."""
        listed, target = [*decompositions_where_lacked(), *rules_of(rules)], Target(self.runtime)
        if target.table.fixes_open_batch:
            fix_open_batch(module, context)
        count = apply_rules(module, context, listed, target)
        needed = [rule for rule in listed if rule.only_if]
        count += _in_rounds(module, context, needed, target) if count else 0
        if count:  # A rule may have removed the op that gave a result a tensor of its own.
            SeparateResults().rewrite(module, context)
            CopyShrinkingOutputs().rewrite(module, context)
        if not target.table.returns_inputs:
            _copy_outputs(module, target.table)
            count += _in_rounds(module, context, needed, target)
        context.remarks.count("ops legalized", count)


def _in_rounds(module: Module, context: Context, listed: list[Rule], target: Target) -> int:
    counts = (apply_rules(module, context, listed, target) for _ in range(_MOST_ROUNDS))
    return sum(takewhile(bool, counts))


def _copy_outputs(module: Module, table: RuntimeTable) -> None:
    """Copy the outputs that the runtime would otherwise lose.

    CompiledModel gives an output its own buffer, and so loses an input that is also an output. The
    GPU may lose outputs in more cases than are known, so it gets a copy of each output that an op
    reads. It also does not run a file in which one tensor is two outputs.
    """
    for function in entry_functions(module):
        results, shared = function.body.results, set(function.arguments)
        if table.lost_outputs:
            shared.update(filter(Uses(function).readers, filter(is_real, results)))
            shared.update(table.lost_outputs(function))
            shared.update(value for value in results if results.count(value) > 1)
        copy_results(function, [at for at, value in enumerate(results) if value in shared])
