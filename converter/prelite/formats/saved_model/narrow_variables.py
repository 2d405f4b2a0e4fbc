"""Storing a variable in a wider type, where TFLite has no variables of its own type."""

from collections import Counter

from prelite.formats.saved_model.reader import initializers
from prelite.formats.saved_model.resources import add_initializers, replace_handle
from prelite_passes.analysis.flow import Readers, live_nodes
from prelite_passes.analysis.handles import Handle
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.ir import DType, Function, Module, Node, Rewriter
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.builder import Builder

_WIDER = {
    **dict.fromkeys(map(DType.named, ("float16", "bfloat16")), FLOAT32),
    **dict.fromkeys(map(DType.named, ("int16", "uint16")), INT32),
    DType.named("uint32"): INT64,
}
"""Maps each narrow type to a wider one that holds all of its values."""
_ASSIGN = "AssignVariableOp"
_READS = "ReadVariableOp", "ResourceGather"


def widen_variables(module: Module, context: Context) -> None:
    """Replace each written variable of a type that TFLite lacks by one of a wider type.

    Run this after lowering, which leaves only reads and whole assignments.

    The new variable gets its first value from an initializer, and the saver keeps the old one.
    """
    handles = [
        node
        for node in live_nodes(module, module.graph)
        if node.op == "VarHandleOp" and node.name in module.variables
        if node.attrs["dtype"] in _WIDER
    ]
    if not handles:
        return
    analysis, readers = analyze(module, context), Readers(module)
    rewriters = {function: Rewriter(module, function) for function in analysis.functions}
    nodes = (node for each in analysis.functions for node in live_nodes(module, each))
    sharers = Counter(node.attrs.get("shared_name") for node in nodes)
    setters = []
    for node in handles:
        handle = Handle.of(module, readers, module.graph, node)
        ops, shared = {use.node.op for use in handle.uses}, node.attrs.get("shared_name")
        is_alone = not handle.escapes and (not shared or sharers[shared] == 1)
        if is_alone and _ASSIGN in ops and ops <= {_ASSIGN, *_READS}:
            setters.append(_widen(handle, rewriters, analysis))
    for rewriter in rewriters.values():
        rewriter.apply()
    add_initializers(module, setters)


def _widen(handle: Handle, rewriters: dict[Function, Rewriter], analysis: Analysis) -> Node:
    """Put a new variable in place of this one. Returns the node that initializes it."""
    module, old = analysis.module, handle.node
    narrow, names = old.attrs["dtype"], rewriters[module.graph].names
    wide, name = _WIDER[narrow], names.fresh(f"{old.name}_wide")
    with Builder.at_end(module.graph, analysis, names) as b:
        new = b.op("VarHandleOp", dtype=wide, shape=old.attrs["shape"], shared_name=name)
        new.value.node.name = name  # The converter looks for a node with the shared name.
        b.results(_ASSIGN, new, b.cast(b.from_tensor(module.variables[old.name]), wide))
    setter, starting = module.graph.body.nodes[-1], ancestors(initializers(module))
    replace_handle(handle, new.value)
    for use in handle.uses:
        node, rewriter = use.node, rewriters[use.function]
        node.wait_for([setter] if node in starting else [])
        b = Builder.before(node, rewriter, analysis)
        operands = list(map(b.wrap, node.inputs))
        if node.op == _ASSIGN:
            b.results(_ASSIGN, operands[0], b.cast(operands[1], wide))
            rewriter.replace(node, [])
        else:
            rewriter.replace(node, [b.cast(b.same_op(*operands, dtype=wide)[0], narrow).value])
    return setter
