"""Swapping the operands of a matrix product, in place of transposing its result."""

from prelite_passes.ir import Module, Node
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import (
    Edit,
    Editor,
    copy_of,
    each_node,
    edit_functions,
    elements,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import numbers_in
from prelite_passes.pipeline import Context
from prelite_passes.targets import Target

ADJOINTS = "adj_x", "adj_y"
_FEW_ROWS = 32


def is_product(node: Node) -> bool:
    return node.op == "tfl.batch_matmul"


def has_few_rows(editor: Editor, product: Node) -> bool:
    """Whether the result has so few rows that reading the right operand is a main cost.

    It then takes about as long as the multiplications.
    """
    return elements(editor.dims(product.output)[-2:-1]) <= _FEW_ROWS


def _transposes_a_product(node: Node) -> bool:
    return node.op == "tfl.transpose" and is_product(node.inputs[0].node)


@rewrites_graph(
    because="Keras 2 transposes attention's scores, and the operands' own transposes can do that"
)
def swapped_products(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    return edit_functions(module, context, target, budget, *each_node(_transposes_a_product, _swap))


def _swapped(order: list[int]) -> list[int]:
    return [*order[:-2], order[-1], order[-2]]


def _swap(edit: Edit, node: Node) -> None:
    editor = edit.editor
    product = editor.sole_source(node.inputs[0], ["tfl.batch_matmul"])
    axes = list(range(len(editor.dims(node.output))))
    if product is None or numbers_in(node.inputs[1]) != _swapped(axes):
        return
    operands = []
    for value, option in zip(product.inputs, ADJOINTS, strict=True):
        if product.attrs.get(option):
            operands.append(value)
            continue
        source = editor.sole_source(value, ["tfl.transpose"])
        if source is None or (order := numbers_in(source.inputs[1])) is None:
            return
        b = edit.before(node, source)
        operands.append(copy_of(b, source, [source.inputs[0], b.expr(_swapped(order))]).value)
    # In integers, a product's two operands are not interchangeable.
    if not any(each.type.quantization for each in operands):
        b = edit.before(node, product)
        edit.replace(node.output, copy_of(b, product, operands[::-1], adj_x=False, adj_y=False))
