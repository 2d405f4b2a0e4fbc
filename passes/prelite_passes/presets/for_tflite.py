"""The passes that stand before the TFLite converter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from prelite_passes.cleanup.input_shapes import NO_SHAPES, InputShapes
from prelite_passes.cleanup.pin_shapes import PinShapes
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.constants.tables import GatherBeforeWidening
from prelite_passes.control_flow.blocks import BlockLoops
from prelite_passes.control_flow.functionalize import FunctionalizeControlFlow
from prelite_passes.control_flow.tensor_arrays import TensorArraysToLists
from prelite_passes.control_flow.tensor_lists import LowerTensorLists
from prelite_passes.functions.gradients import InlineSymbolicGradients
from prelite_passes.functions.inline import InlineFunctions
from prelite_passes.functions.trim import TrimLibrary
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.opcodes import FUSED_LSTM, WHILE
from prelite_passes.lowering.guards.guard_rewrites import GuardRewrites
from prelite_passes.lowering.lower_ops import LowerBlockCells, LowerExactIntegers, LowerOps
from prelite_passes.pipeline import Context, Pass, PassManager, option
from prelite_passes.recurrent.forms import AUTO, Forms
from prelite_passes.recurrent.lower import LowerRecurrences
from prelite_passes.selection.fold_branches import FoldBranches
from prelite_passes.selection.select import SelectImplementation
from prelite_passes.stablehlo.open_modules import OpenXlaModules
from prelite_passes.streaming.stream import StreamRecurrences
from prelite_passes.targets import RUNTIMES, Runtime
from prelite_passes.targets.conditions import has_diagonal_weights

_INLINE = InlineFunctions(level="aggressive", xla="inline")
_CLEAN = Simplify(), TrimLibrary()


@dataclass(frozen=True)
class PrepareForTflite(Pass):
    """Run the graph passes of `prelite convert`.

    It selects for the CPU, inlines all but composites, pins shapes, and lowers what TFLite lacks.
    `--mlir-print-ir-after-change` shows each step.
    """

    name = "prepare-for-tflite"

    batch_size: int | None = option(None, "the batch size, as pin-shapes takes it")
    input_shape: InputShapes = option(NO_SHAPES, "the inputs' shapes, as pin-shapes takes them")
    recurrent: Forms = option(AUTO, "the form of recurrent layers, as lower-recurrences takes it")
    no_fusion: str = option("", "a reason why no recurrent layer can be fused")
    streaming: Literal["off", "blocks", "steps"] = option(
        "off", "run stream-recurrences, with the time axis open (blocks) or 1 (steps)"
    )

    runtime: Runtime = option("interpreter", "the runtime whose ops may be used")
    integers: bool = option(False, "choose the forms that suit quantized activations")
    compact: bool = option(
        False, "give each iteration of a loop one step; Micro and integers imply it"
    )
    open_xla: bool = option(True, "run open-xla-modules")

    def __post_init__(self) -> None:
        self.expanded()

    def expanded(self) -> Sequence[Pass]:
        return [*self.restructuring(), *self.lowering(), *self.guarding()]

    @staticmethod
    def flattening() -> list[Pass]:
        """Return the passes that put the CPU's program in one graph, with each op unchanged."""
        choose = [SelectImplementation(device="CPU"), FoldBranches()]
        flatten = [_INLINE, TrimLibrary()]
        return [
            *(
                TrimLibrary(),
                FunctionalizeControlFlow(),
                *choose,
                *flatten,
                InlineSymbolicGradients(),
            ),
            *(*choose, *flatten),  # Inlining brings constants to the branches that depend on them.
        ]

    def restructuring(self) -> list[Pass]:
        # The verifier replays the flattened graph as the source, so that must not be translated.
        shapes = self.input_shape if self.streaming == "off" else NO_SHAPES
        early: list[Pass] = [OpenXlaModules(self.batch_size, shapes)] if self.open_xla else []
        early += [TensorArraysToLists(), LowerBlockCells(), LowerExactIntegers(self.runtime)]
        return [*self.flattening(), *early, *_CLEAN, *self._recurrent_passes(), TrimLibrary()]

    def lowering(self) -> list[Pass]:
        lower = LowerOps(self.runtime, self.integers)
        tables = GatherBeforeWidening(self.runtime, self.integers)
        return [BlockLoops(), LowerTensorLists(), PinShapes(), tables, lower, _INLINE, *_CLEAN]

    def guarding(self) -> list[Pass]:
        """Return the passes that come last, since they judge the graph that the converter sees."""
        return [GuardRewrites(self.integers)]

    def _recurrent_passes(self) -> list[Pass]:
        runtime = RUNTIMES[self.runtime]
        diagonals = runtime.takes(FUSED_LSTM, given=has_diagonal_weights) and not self.integers
        compact = self.compact or self.integers or runtime.has_arena
        loops = runtime.takes(WHILE)
        lower = LowerRecurrences(self.recurrent, self.no_fusion, "all", diagonals, compact, loops)
        if self.streaming == "off":
            return [PinShapes(self.batch_size, self.input_shape), lower]
        steps = 1 if self.streaming == "steps" else None
        stream = StreamRecurrences(
            self.recurrent,
            self.no_fusion,
            compact=compact,
            loops=loops,
            input_shape=self.input_shape,
            steps=steps,
        )
        return [PinShapes(self.batch_size), stream]

    def run(self, module: Module, context: Context) -> None:
        PassManager([self]).run(module, context)
