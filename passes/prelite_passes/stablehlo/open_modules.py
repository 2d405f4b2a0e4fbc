"""Replacing each `XlaCallModule` by the TensorFlow ops that compute its StableHLO."""

from dataclasses import dataclass
from importlib import import_module

from prelite_passes.analysis.flow import inference_functions, live_nodes
from prelite_passes.cleanup.input_shapes import NO_SHAPES, InputShapes
from prelite_passes.cleanup.pin_shapes import PinShapes
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Value
from prelite_passes.ir.types import refine_shape, shape_text, shapes_compatible
from prelite_passes.pipeline import Context, Pass, option
from prelite_passes.rewrite.rule import modules_in, rules_in
from prelite_passes.rewrite.rules import Builder, DeclinedError, Expr, apply_rules, lowers, require
from prelite_passes.stablehlo import activations
from prelite_passes.stablehlo.idle_writes import drop_idle_writes
from prelite_passes.stablehlo.program import main_block
from prelite_passes.stablehlo.translator import TRANSLATIONS, Translator, dtype_of

_OP = "XlaCallModule"
OPENED = "XLA modules opened"
"""The name under which the remarks count the translated modules."""


@dataclass(frozen=True)
class OpenXlaModules(Pass):
    """Translate the StableHLO in each `XlaCallModule`, as JAX exports it, into TensorFlow's ops.

    A module with an op that has no translation stays, with a remark. Writes to variables that
    change no result are removed, such as those of Keras's seeds. Inputs whose sizes are given here
    leave no arithmetic on shapes.
    """

    name = "open-xla-modules"

    batch_size: int | None = option(None, "the size of each input's open first axis")
    input_shape: InputShapes = option(NO_SHAPES, "the sizes of inputs, as pin-shapes takes them")

    def run(self, module: Module, context: Context) -> None:
        nodes = (node for each in inference_functions(module) for node in live_nodes(module, each))
        if not any(node.op == _OP for node in nodes):
            return
        modules_in(import_module(__package__))  # Each file registers its translations.
        PinShapes(self.batch_size, self.input_shape).pin_inputs(module, context)

        @lowers(_OP, because="no other pass can see into it", examples=())
        def open_module(b: Builder, *operands: Expr) -> list[Expr]:
            content = b.node.attrs.get("module", "").encode(errors="surrogateescape")
            program = context.tensorflow.stablehlo(content)
            try:
                return _translated(b, program, list(operands))
            except PreliteError as error:
                raise DeclinedError(f"its StableHLO cannot be read: {error.message}") from None

        if count := apply_rules(module, context, [open_module]):
            context.remarks.count(OPENED, count)
            Simplify().run(module, context)
            drop_idle_writes(module, context)
            apply_rules(module, context, rules_in(activations))


def _translated(b: Builder, program: Module, operands: list[Expr]) -> list[Expr]:
    block, t = main_block(program, TRANSLATIONS), Translator(b)
    if len(platforms := b.node.attrs.get("platforms", ())) > 1:
        require("CPU" in platforms, "it was not exported for the CPU")
        first = dtype_of(block.arguments[0]) if block.arguments else None
        operands.insert(0, b.expr(platforms.index("CPU"), first))
    given, wanted = (
        [value.type.dtype for value in values]
        for values in (
            (*(x.value for x in operands), *b.node.outputs),
            (*block.arguments, *block.results),
        )
    )
    is_alike = given == wanted and len(operands) == len(block.arguments)
    require(is_alike, "its operands and results are not those of its StableHLO")
    t.run(block, [_fitted(b, *pair) for pair in zip(operands, block.arguments, strict=True)])
    return [t.dense(value) for value in block.results]


def _fitted(b: Builder, x: Expr, argument: Value) -> Expr:
    """The operand, with the sizes that the module states for it."""
    dtype_of(argument)
    own, stated = x.known_shape, argument.type.shape
    sizes = f"{shape_text(stated)}, and is given {shape_text(own)}"
    require(shapes_compatible(own, stated), f"its StableHLO takes {sizes}")
    shape = refine_shape(own, stated)
    if shape is None or shape == own:
        return x
    return b.op("Reshape", x, [x.size(axis) if n is None else n for axis, n in enumerate(shape)])
