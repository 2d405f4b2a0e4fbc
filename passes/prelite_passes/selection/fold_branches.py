"""Branching on a constant."""

from dataclasses import dataclass

from prelite_passes.analysis.constants import constant_of, identity_chain
from prelite_passes.ir import Array, Attributes, Function, Module, Node, walk
from prelite_passes.ir.calls import branches, resolve
from prelite_passes.ir.ops import CASES, IFS
from prelite_passes.pipeline import Context, Pass

_BRANCH_ONLY = ("_lower_using_switch_merge", "_read_only_resource_inputs", "_xla_propagate")


@dataclass(frozen=True)
class FoldBranches(Pass):
    """Turn an If or Case on a constant into a call of the branch that it takes."""

    name = "fold-branches"

    def run(self, module: Module, context: Context) -> None:
        for function in module.all_functions():
            for node in walk(function):
                is_branch = node.op in IFS or node.op in CASES
                if is_branch and node.inputs and branches(node):
                    selector = constant_of(node.inputs[0], module)
                    if selector is not None and fold(module, function, node, selector):
                        context.remarks.count("branches folded")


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
