"""This module defines the pass that makes a model stream."""

from dataclasses import dataclass

from prelite_passes.analysis.inference import analyze
from prelite_passes.cleanup.input_shapes import NO_SHAPES, InputShapes
from prelite_passes.cleanup.pin_shapes import PinShapes, named_inputs
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Rewriter, Uses, walk
from prelite_passes.ir.opcodes import HELD_LAYER
from prelite_passes.pipeline import Context, option
from prelite_passes.recurrent.forms import LayerWriter, with_views
from prelite_passes.recurrent.held_layers import hold, release
from prelite_passes.recurrent.lower import LowerRecurrences
from prelite_passes.recurrent.recurrence import Outputs, Recurrence
from prelite_passes.rewrite.builder import Builder
from prelite_passes.streaming.rewrite import Streamer


@dataclass(frozen=True)
class StreamRecurrences(LowerRecurrences):
    """Lower recurrent layers, and make each state and each window's past an input and an output.

    `prelite convert --streaming` runs it in place of lower-recurrences. It needs a SavedModel whose
    layers have been inlined into its graph. See [Streaming](streaming.md).
    """

    name = "stream-recurrences"

    input_shape: InputShapes = option(
        NO_SHAPES, "the sizes of inputs, in which the time axis gives the steps of a chunk"
    )
    steps: int | None = option(
        None,
        "the steps in a chunk, where input-shape leaves them open; states then have fixed sizes",
    )

    def run(self, module: Module, context: Context) -> None:
        chunk_shapes = self._pin_shapeless_inputs(module, context)
        self.find_layers(module, context, self.writer(module, context, _DeferringWriter))
        if any(node.op == HELD_LAYER for each in module.functions for node in walk(each)):
            raise PreliteError("cannot stream a layer inside a function, a branch or a loop")
        streamer = Streamer(module, context, states_may_grow=self.steps is None)
        streamer.rewrite()
        Simplify().run(module, context)
        PinShapes(input_shape=chunk_shapes).pin_inputs(module, context)
        streamer.fix_chunk_size(self.steps)
        PinShapes().run(module, context)
        analysis, uses = analyze(module, context), Uses(module.graph)
        writer = self.writer(module, context, LayerWriter)
        with Rewriter(module, module.graph) as rewriter:
            for node in (each for each in module.graph.body.nodes if each.op == HELD_LAYER):
                layer = release(node, analysis, uses)
                outputs = writer.write(Builder.before(node, rewriter, analysis), layer)
                for value, role in layer.readers.items():
                    rewriter.redirect(value, outputs[role].value)
        writer.check_names()
        Simplify().run(module, context)

    def _pin_shapeless_inputs(self, module: Module, context: Context) -> InputShapes:
        """Apply the shapes given for inputs of unknown rank, and return the other given shapes.

        For an input of unknown rank, the shape is that of the model's whole window, not of a chunk.
        """
        inputs = named_inputs(module).items()
        shapeless = {name for value, names in inputs if value.type.shape is None for name in names}
        given = dict(self.input_shape.entries)
        if whole := {name: given.pop(name) for name in sorted(shapeless & given.keys())}:
            PinShapes(input_shape=InputShapes.of(whole)).run(module, context)
        elif shapeless and not any(value.type.shape for value, _ in inputs):
            raise PreliteError(
                f"cannot find the time axis, as the rank of '{min(shapeless)}' is unknown",
                hint="give the shape that the model was trained on with --input-shape",
            )
        return InputShapes.of(given)


class _DeferringWriter(LayerWriter):
    """This writer leaves each layer as a single node, until the graph around it streams."""

    def write(self, b: Builder, layer: Recurrence, unfusable: str = "", where: str = "") -> Outputs:
        return with_views(b, layer, hold(b, layer))
