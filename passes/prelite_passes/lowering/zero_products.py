"""Products with zero, which the converter folds to an empty constant if their shape is open."""

from dataclasses import dataclass

from prelite_passes.analysis.constants import constant_of
from prelite_passes.analysis.flow import inference_functions, live_nodes
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.ir import Module, Rewriter
from prelite_passes.ir.types import is_static
from prelite_passes.pipeline import Context, Pass


@dataclass(frozen=True)
class FoldZeroProducts(Pass):
    """Write `x * 0` as zeros of the product's shape, where that shape is open.

    The TFLite converter folds such a product too, but to a tensor with no elements. As there, an
    infinity or NaN in `x` is lost.
    """

    name = "fold-zero-products"

    def run(self, module: Module, context: Context) -> None:
        for function in inference_functions(module):
            with Rewriter(module, function) as rewriter:
                for node in () if is_guarded(function) else live_nodes(module, function):
                    if node.op != "Mul" or is_static(node.output.type.shape):
                        continue
                    for x, other in (node.inputs, node.inputs[::-1]):
                        if (factor := constant_of(other, module)) is not None and not factor.any():
                            builder = rewriter.before(node)
                            zeros = builder.op("ZerosLike", x)
                            if factor.ndim:  # It may broadcast `x`.
                                zeros = builder.op("AddV2", zeros, other)
                            rewriter.replace(node, [zeros])
                            context.remarks.count("zero products folded")
                            break
