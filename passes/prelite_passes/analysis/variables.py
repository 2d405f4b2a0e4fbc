"""Which variables keep their saved values throughout inference."""

from collections import defaultdict

from prelite_passes.analysis.flow import Readers, inference_functions, invocations, live_nodes
from prelite_passes.ir import Function, FunctionRef, Module, Node, Value
from prelite_passes.ir.definitions import OpRegistry
from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ir.types import RESOURCE
from prelite_passes.ops.effects import VARIABLE_READS
from prelite_passes.ops.facts import Fact, as_dims

BOUND_VARIABLE = "tf_saved_model.bound_input"
"""The attribute of an argument that stands for one of the module's variables."""

_READS = IDENTITIES | VARIABLE_READS


def variable_facts(module: Module, ops: OpRegistry) -> dict[Value, Fact]:
    """A fact for each value that is a saved variable, or its handle."""
    readers = Readers(module)
    facts = {}
    for name, handles in variable_handles(module).items():
        tensor = module.variables[name]
        written = any(_is_written(module, ops, readers, *handle) for handle in handles)
        content = Fact(as_dims(tensor.shape), None if written else tensor)
        for _, value in handles:
            facts[value] = Fact((), target=content) if value.type.dtype == RESOURCE else content
    return facts


def variable_handles(module: Module) -> dict[str, list[tuple[Function, Value]]]:
    """Map each saved variable's name to the values that stand for it in inference."""
    handles = defaultdict(list)
    saved = [node for node in module.graph.body.nodes if node.name in module.variables]
    by_identity = {_identity(node): node.name for node in saved if node.outputs}
    for function in inference_functions(module) if module.variables else ():
        for value in function.arguments:
            bound = value.node.attrs.get(BOUND_VARIABLE)
            if isinstance(bound, FunctionRef) and bound.name in module.variables:
                handles[bound.name].append((function, value))
        for node in live_nodes(module, function):
            if node.op.startswith("Var") and (name := by_identity.get(_identity(node))):
                handles[name].append((function, node.output))
    return handles


def _identity(node: Node) -> tuple[str, str, str]:
    """Return a key that is equal for all nodes that name the same variable."""
    return node.op, node.attrs.get("container", ""), node.attrs.get("shared_name") or node.name


def _is_written(
    module: Module, ops: OpRegistry, readers: Readers, function: Function, handle: Value
) -> bool:
    is_resource = handle.type.dtype == RESOURCE
    for use in readers.of(function, handle, IDENTITIES if is_resource else frozenset()):
        if use is None:
            return True
        node = use[0]
        if is_resource and node.op not in _READS and not invocations(module, node):
            return True
        definition = ops.get(node.op)
        if not is_resource and (not definition or any(p.type.is_ref for p in definition.inputs)):
            return True
    return False
