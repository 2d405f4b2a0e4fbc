"""Ops that the target has for int64, behind a CAST to int64 that it lacks."""

from prelite_passes.ir import Node
from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.ops.tfl import COPYING, named
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed
from prelite_passes.targets import Target
from prelite_passes.tflite.lacking import legalizes
from prelite_passes.tflite.rules.element_types import in_int32

_ARITHMETIC = named("add floor_mod mul sub")
_COMPARISONS = named("equal greater greater_equal less less_equal not_equal")
_SCORES = fixed(3, 4)
_WIDENED = example(
    example(_SCORES, 1, op="tfl.arg_max", output_type=INT32), op="tfl.cast", out_data_type=INT64
)


def _reads_a_lacked_cast(target: Target, node: Node) -> bool:
    sources = (value.node for value in node.inputs if value.type.dtype == INT64)
    return any(each.op == "tfl.cast" and not target.table.takes_node(each) for each in sources)


@legalizes(
    *sorted(COPYING | _ARITHMETIC | _COMPARISONS),
    because="Micro cannot make the int64 that it would read, such as the result of `argmax`",
    only_if=_reads_a_lacked_cast,
    examples=[
        example(_WIDENED, _WIDENED, op="tfl.equal"),
        example(example(_WIDENED, [3, 1], op="tfl.reshape"), op="tfl.cast", out_data_type=FLOAT32),
    ],
    runtime="micro",
    quantized=False,
)
def before_the_cast(b: TfliteBuilder, *operands: Expr) -> list[Expr] | None:
    results: list[Expr] | None = in_int32.function(b, *operands)
    return results
