"""Folding the branches whose condition or index is a constant."""

from collections.abc import Callable
from dataclasses import dataclass

from prelite_passes.analysis.constants import constant_of, identity_chain
from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.ir import (
    Array,
    Attributes,
    Block,
    Function,
    Module,
    Node,
    Rewriter,
    Value,
    walk,
)
from prelite_passes.ir.calls import branches, resolve
from prelite_passes.ir.opcodes import CASES, IFS
from prelite_passes.pipeline import Context, Pass
from prelite_passes.rewrite.splice import Splicer

_BRANCH_ONLY = ("_lower_using_switch_merge", "_read_only_resource_inputs", "_xla_propagate")


@dataclass(frozen=True)
class FoldBranches(Pass):
    """Turn an If or Case on a constant into a call of the branch that it takes.

    An index that is out of range takes the last branch. Of an `IfRegion` or `CaseRegion`, the
    region's own ops remain. A fed constant does not count.
    """

    name = "fold-branches"

    def run(self, module: Module, context: Context) -> None:
        for function in module.all_functions():
            _fold_calls(module, function, context, lambda value: constant_of(value, module))
            while folded := _fold_regions(module, function, context):
                context.remarks.count("branches folded", folded)


def fold_decided_branches(analysis: Analysis, context: Context) -> int:
    """Fold the branches whose selector the analysis knows, such as a test of a rank."""
    return sum(
        _fold_calls(analysis.module, function, context, lambda value: analysis[value].array)
        for function in analysis.functions
        if not is_guarded(function)
    )


def _fold_calls(
    module: Module, function: Function, context: Context, value_of: Callable[[Value], Array | None]
) -> int:
    calls = []
    for node in walk(function):
        if (node.op in IFS or node.op in CASES) and node.inputs and branches(node):
            selector = value_of(node.inputs[0])
            if selector is not None and fold(module, function, node, selector):
                calls.append(node)
    context.remarks.count("branches folded", len(calls))
    _rename_clashing_calls(module, function, calls)
    return len(calls)


def _rename_clashing_calls(module: Module, function: Function, calls: list[Node]) -> None:
    """Rename the calls whose names are also name scopes of other nodes.

    TensorFlow inlines `cond` as `cond/...`, and aborts if a node has such a name already.
    """
    names = (node.name for node in (walk(function) if calls else ()))
    scopes = {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}
    with Rewriter(module, function) as rewriter:
        for call in (each for each in calls if each.name in scopes):
            types = [value.type for value in call.outputs]
            moved = rewriter.before(call).node(call.op, call.inputs, types)
            moved.attrs = call.attrs.without("name")
            while moved.name in scopes:
                moved.name = rewriter.names.fresh(moved.name)
            rewriter.replace(call, moved.outputs)


def _fold_regions(module: Module, function: Function, context: Context) -> int:
    """Put each region that is taken in its op's place. Those inside wait for the next round."""
    folded = 0
    with Rewriter(module, function) as rewriter:
        splicer = Splicer(rewriter, Effects(module, context.ops))
        pending = list(function.blocks)
        for block in pending:
            for node in block.nodes:
                taken = _region_taken(module, node)
                if taken is None:
                    pending += [inner for region in node.regions for inner in region]
                else:
                    splicer.splice(node, taken, [], ordered=block.ordered, fenced=True)
                    folded += 1
    return folded


def _region_taken(module: Module, node: Node) -> Block | None:
    if node.op not in ("IfRegion", "CaseRegion") or not node.inputs or not node.regions:
        return None
    if (selector := constant_of(node.inputs[0], module)) is None:
        return None
    taken = branch_taken(selector, len(node.regions), is_if=node.op == "IfRegion")
    region = [] if taken is None or taken >= len(node.regions) else node.regions[taken]
    fits = len(region) == 1 and len(region[0].results) == len(node.outputs)
    return region[0] if fits and not region[0].arguments else None


def branch_taken(selector: Array, count: int, *, is_if: bool) -> int | None:
    if is_if:  # TensorFlow's truth: a scalar by its value, anything else by being non-empty.
        return 0 if (selector.item() if selector.ndim == 0 else selector.size) else 1
    if selector.size != 1 or selector.dtype.kind not in "iu":
        return None
    index = int(selector.item())
    return index if 0 <= index < count else count - 1


def fold(module: Module, function: Function, node: Node, selector: Array) -> bool:
    """Make the If or Case `node` the call that it amounts to, given its first operand's value."""
    taken = branch_taken(selector, len(branches(node)), is_if=node.op in IFS)
    if taken is None:
        return False
    target = branches(node)[taken]
    resolve(module, function, node, target)
    dropped, *node.inputs = node.inputs
    if any(value.node.controls for value in identity_chain(dropped, module)):
        node.wait_for([dropped.node])
    kept = [key for key in node.attrs if key.startswith("_") and not key.startswith(_BRANCH_ONLY)]
    # The writer could not derive these from an unregistered op's output, or from a reference.
    kept += [key for key in ("Tin", "Tout") if key in node.attrs]
    node.attrs = Attributes({"f": target, **{key: node.attrs[key] for key in kept}})
    node.op = "PartitionedCall" if node.op.startswith("Stateless") else "StatefulPartitionedCall"
    node.origin = None
    return True
