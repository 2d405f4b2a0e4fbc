"""Products of a few queries with a long cache, arranged so that the cache is not transposed."""

from prelite_passes.ir import Module, Node
from prelite_passes.ops.tfl import is_quantized
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import Edit, copy_of, each_node, edit_functions, elements
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import numbers_in
from prelite_passes.optimization.less_work.factors import layout_of, rearranged
from prelite_passes.optimization.less_work.products import has_few_rows, is_product
from prelite_passes.pipeline import Context
from prelite_passes.targets import Target

_LEAST_RATIO = 4
"""A cache is at least this many times as long as the queries."""


def _is_in_floats(node: Node) -> bool:
    return is_product(node) and not is_quantized(node)


@rewrites_graph(
    because="a product's kernel works on rows of its result, and a single column leaves most of "
    "each vector register idle"
)
def columns_as_rows(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    if not target.table.has_xnnpack:
        return 0
    return edit_functions(module, context, target, budget, *each_node(_is_in_floats, _swap))


def _swap(edit: Edit, product: Node) -> None:
    editor, (cache, query) = edit.editor, product.inputs
    if editor.dims(product.output)[-1] != 1 or editor.dims(product.output)[-2] == 1:
        return
    if not editor.is_large(cache) or any(editor.analysis[v].constant for v in product.inputs):
        return
    b = edit.before(product)
    row = b.wrap(query)
    if not product.attrs.get("adj_y"):
        old = layout_of(query, editor.dims(query))
        row = rearranged(b, row, old, [*old[:-2], old[-1], old[-2]])
    y = copy_of(b, product, [row, cache], adj_x=False, adj_y=not product.attrs.get("adj_x"))
    old = layout_of(y.value, y.fact.dims or ())
    edit.replace(product.output, rearranged(b, y, old, [*old[:-2], old[-1], old[-2]]))


@rewrites_graph(
    because="a product takes its right operand either way round, and a TRANSPOSE that keeps the "
    "last axis copies whole rows, or nothing"
)
def absorbed_transposes(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    return edit_functions(module, context, target, budget, *each_node(_is_in_floats, _absorb))


def _absorb(edit: Edit, product: Node) -> None:
    editor = edit.editor
    transpose = editor.sole_source(product.inputs[1], ["tfl.transpose"])
    if transpose is None or not (order := numbers_in(transpose.inputs[1])):
        return
    cache, (rows, _) = transpose.inputs[0], editor.dims(product.output)[-2:]
    if order[-2] % len(order) != len(order) - 1 or editor.analysis[cache].constant:
        return
    length = editor.dims(cache)[order[-1]]
    is_long = not isinstance(length, int) or length >= _LEAST_RATIO * elements([rows])
    if editor.is_large(cache) and has_few_rows(editor, product) and is_long:
        b, old = edit.before(product, transpose), layout_of(cache, editor.dims(cache))
        y = rearranged(b, b.wrap(cache), old, [old[at] for at in (*order[:-2], *order[:-3:-1])])
        operands = [product.inputs[0], y]
        edit.replace(
            product.output, copy_of(b, product, operands, adj_y=not product.attrs.get("adj_y"))
        )
