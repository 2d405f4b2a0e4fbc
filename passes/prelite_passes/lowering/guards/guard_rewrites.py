"""The pass that applies the guards."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from prelite_passes.analysis.flow import inference_functions
from prelite_passes.analysis.inference import analyze
from prelite_passes.cleanup.simplify import can_simplify
from prelite_passes.ir import Module, Node, Rewriter
from prelite_passes.lowering.guards import formulas, moves, normalization, products
from prelite_passes.lowering.guards.graph_view import (
    ACTIVATIONS,
    ARITHMETIC,
    BOUNDS,
    QUOTIENTS,
    GraphView,
)
from prelite_passes.ops.operators import OPERATORS
from prelite_passes.pipeline import Context, Pass, option

_COMPARISONS = frozenset({"Greater", "GreaterEqual", "Less", "LessEqual"})

GUARDS: dict[Callable[[GraphView, Node], None], Collection[str]] = {
    products.activation_after_product: ACTIVATIONS,
    products.open_product_as_left_factor: OPERATORS["@"],
    products.reshaped_transpose_as_right_factor: OPERATORS["@"],
    products.einsum_that_joins_axes: {"Einsum"},
    products.reshape_as_transposed_left_factor: OPERATORS["@"],
    products.widened_input_of_layer: products.LAYERS,
    products.widened_result_of_layer: ARITHMETIC,
    products.constant_with_one_element: ARITHMETIC,
    normalization.l2_normalization: QUOTIENTS | {"Mul"},
    formulas.activation_that_broadcasts: ARITHMETIC - {"BiasAdd"} | BOUNDS,
    formulas.activation_inside_log_softmax: ACTIVATIONS,
    formulas.negative_one_hot: {"Cast"},
    moves.constant_before_transpose: QUOTIENTS | {"Sub"},
    moves.transposes_around_reshape: {"Transpose"},
    moves.reshape_of_transposed_matrix: {"Reshape"},
    moves.squeeze_counted_from_the_end: {"Squeeze"},
    moves.operands_with_open_sizes: ARITHMETIC | BOUNDS | _COMPARISONS | {"FloorDiv", "FloorMod"},
    moves.slice_up_to_an_offset: {"StridedSlice"},
    moves.slice_past_the_end: {"StridedSlice"},
    moves.elements_stacked_again: {"Pack"},
}
"""Each guard, and the ops of the nodes that it looks at."""


@dataclass(frozen=True)
class GuardRewrites(Pass):
    """Hide from the TFLite converter the patterns that it would rewrite wrongly.

    Most guards insert a barrier: a `MirrorPad` that pads nothing, which the converter neither
    drops nor looks through. `remove-barriers` takes those out of the converted file.
    """

    name = "guard-rewrites"

    integers: bool = option(False, "the file will be quantized to integers, as for lower-ops")

    def run(self, module: Module, context: Context) -> None:
        analysis = analyze(module, context)
        for function in filter(can_simplify, inference_functions(module)):
            with Rewriter(module, function) as rewriter:
                graph = GraphView(analysis, rewriter, integers=self.integers)
                for node in function.body.nodes:
                    for guard, ops in GUARDS.items():
                        if node.op in ops and node not in module.housekeeping:
                            guard(graph, node)
                context.remarks.count("operands guarded", graph.apply_edits())
