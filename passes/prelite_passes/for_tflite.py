"""The passes that stand before the TFLite converter."""

from collections.abc import Sequence
from dataclasses import dataclass

from prelite_passes.functions.gradients import InlineSymbolicGradients
from prelite_passes.functions.inline import InlineFunctions
from prelite_passes.functions.trim import TrimLibrary
from prelite_passes.ir import Module
from prelite_passes.lowering.pin_shapes import PinShapes
from prelite_passes.lowering.simplify import Simplify
from prelite_passes.lowering.tensor_lists import LowerTensorLists
from prelite_passes.pipeline import Context, Pass, PassManager, option
from prelite_passes.recurrent.lower import LowerRecurrences
from prelite_passes.selection.fold_branches import FoldBranches
from prelite_passes.selection.select import SelectImplementation


@dataclass(frozen=True)
class PrepareForTflite(Pass):
    """Run the graph passes of `prelite convert`.

    It selects for the CPU, inlines all but composites, pins shapes, and lowers what TFLite lacks.
    `--mlir-print-ir-after-change` shows each step.
    """

    name = "prepare-for-tflite"

    batch_size: int | None = option(None, "as for pin-shapes")
    input_shape: str = option("", "as for pin-shapes")
    recurrent: str = option("auto", "the form, as for lower-recurrences")

    def __post_init__(self) -> None:
        self.expanded()

    def expanded(self) -> Sequence[Pass]:
        choose = [SelectImplementation(device="CPU"), FoldBranches()]
        flatten = [InlineFunctions(level="aggressive", xla="inline"), TrimLibrary()]
        clean = [Simplify(), TrimLibrary()]
        return [
            *(TrimLibrary(), *choose, *flatten, InlineSymbolicGradients()),
            *(*choose, *flatten),  # Inlining brings constants to the branches that depend on them.
            *(*clean, PinShapes(self.batch_size, self.input_shape)),
            *(LowerRecurrences(self.recurrent), TrimLibrary()),
            *(LowerTensorLists(), PinShapes(), *clean),
        ]

    def run(self, module: Module, context: Context) -> None:
        PassManager([self]).run(module, context)
