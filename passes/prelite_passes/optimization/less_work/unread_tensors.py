"""Tensors that are computed only for their shape, such as a slice of a cache for its length."""

from prelite_passes.ir import Module, Node
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import Edit, each_node, edit_functions
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.picks import sizes_for
from prelite_passes.pipeline import Context
from prelite_passes.targets import Target


def _is_shape(node: Node) -> bool:
    return node.op == "tfl.shape"


@rewrites_graph(because="an earlier tensor has the same sizes, so this one need not be computed")
def shapes_without_tensors(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    return edit_functions(module, context, target, budget, *each_node(_is_shape, _from_origins))


def _from_origins(edit: Edit, node: Node) -> None:
    editor, (value,) = edit.editor, node.inputs
    dims, uses = editor.dims(value), editor.uses
    if uses.is_returned(value) or not all(map(_is_shape, uses.readers(value))):
        return
    origins = (editor.origins[dim][0] for dim in dims if dim in editor.origins)
    if editor.is_movable(value.node) and editor.is_large(value) and value not in origins:
        b = edit.before(node)
        edit.replace(node.output, b.cast(b.expr(sizes_for(editor, b, dims)), b.result_type()))
