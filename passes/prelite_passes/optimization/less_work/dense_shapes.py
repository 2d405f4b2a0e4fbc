"""The reshapes that the converter puts around products whose batch or length is open."""

from prelite_passes.ir import Module, Node
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import Edit, copy_of, each_node, edit_functions
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.picks import reshaped
from prelite_passes.pipeline import Context
from prelite_passes.targets import Target


def _follows_a_product(node: Node) -> bool:
    if node.op != "tfl.reshape" or (x := node.inputs[0]).type != node.output.type:
        return False
    is_product = x.node.op in ("tfl.batch_matmul", "tfl.fully_connected")
    return is_product and x.type.shape is not None and x.type.shape.count(None) < 2


@rewrites_graph(because="a reshape that changes nothing hides a product from the other rewrites")
def needless_reshapes(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    def drop(edit: Edit, node: Node) -> None:
        edit.replace(node.output, edit.before(node).wrap(node.inputs[0]))

    return edit_functions(module, context, target, budget, *each_node(_follows_a_product, drop))


def _is_between_reshapes(node: Node) -> bool:
    dense = node.inputs[0].node if node.op == "tfl.reshape" else node
    is_dense = dense is not node and dense.op == "tfl.fully_connected"
    return is_dense and dense.inputs[0].node.op == "tfl.reshape"


@rewrites_graph(
    because="a dense layer takes any rank, and computing open shapes takes ops outside XNNPACK"
)
def dense_without_reshapes(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    if not target.table.has_xnnpack:
        return 0
    sweep = each_node(_is_between_reshapes, _keep_rank)
    return edit_functions(module, context, target, budget, *sweep)


def _keep_rank(edit: Edit, reshape: Node) -> None:
    editor = edit.editor
    if (dense := editor.sole_source(reshape.inputs[0], ["tfl.fully_connected"])) is None:
        return
    x, weights = dense.inputs[0].node.inputs[0], dense.inputs[1]
    dims, (units, depth) = editor.dims(reshape.output), editor.dims(weights)
    ends = (x, dense.inputs[0]), (dense.output, reshape.output)
    if any(one.type.quantization != other.type.quantization for one, other in ends):
        return
    if len(dims) > 1 and dims[-1] == units:
        b = edit.before(reshape, dense)
        rows = reshaped(editor, b, b.wrap(x), [*dims[:-1], depth])
        operands = [rows, *dense.inputs[1:]]
        edit.replace(reshape.output, copy_of(b, dense, operands, keep_num_dims=True))
