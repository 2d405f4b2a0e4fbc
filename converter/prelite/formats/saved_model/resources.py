"""Giving a SavedModel a new table or variable, in place of one that its saver goes on restoring."""

from collections.abc import Sequence

from prelite.formats.saved_model.reader import INIT_COLLECTIONS, INIT_SIGNATURE, initializers
from prelite_passes.analysis.handles import Handle
from prelite_passes.ir import Module, Node, Rewriter, Value


def replace_handle(old: Handle, new: Value) -> None:
    """Make inference and the initializers use `new`, which is a value of the same function."""
    for use in *old.uses, *old.carriers:
        if (source := use.value.node) is old.node:
            use.node.inputs[use.position] = new
        elif source is not new.node:  # An argument states what the old resource holds.
            source.attrs = source.attrs.without("_handle_dtypes", "_handle_shapes")


def add_initializers(module: Module, steps: Sequence[Node]) -> None:
    """Give the model one initializer, which waits for its old ones and for `steps`."""
    if not (steps := [*initializers(module), *steps]):
        return
    group = Node("NoOp", Rewriter(module, module.graph).names.fresh("initializers"))
    group.wait_for(steps)
    module.graph.body.nodes.append(group)
    module.anchors.add(group)
    meta_graph = module.origin.meta_graph
    for key in INIT_COLLECTIONS:
        meta_graph.collection_def.pop(key, None)
    meta_graph.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name = group.name
