"""The passes that stand before the TFLite converter."""

from prelite_passes.functions.inline import InlineFunctions
from prelite_passes.functions.trim import TrimLibrary
from prelite_passes.lowering.pin_shapes import PinShapes
from prelite_passes.lowering.simplify import Simplify
from prelite_passes.lowering.tensor_lists import LowerTensorLists
from prelite_passes.pipeline import Pass
from prelite_passes.recurrent.lower import LowerRecurrences
from prelite_passes.selection.fold_branches import FoldBranches
from prelite_passes.selection.select import SelectImplementation


def passes_for_tflite(pin: PinShapes) -> list[Pass]:
    choose = [SelectImplementation(device="CPU"), FoldBranches()]
    flatten = [InlineFunctions(level="aggressive", xla="inline"), TrimLibrary()]
    clean = [Simplify(), TrimLibrary()]
    return [
        *(TrimLibrary(), *choose, *flatten),
        *(*choose, *flatten),  # Inlining brings constants to the branches that depend on them.
        *(*clean, pin),
        *(LowerRecurrences(), TrimLibrary(), *clean),
        *(LowerTensorLists(), PinShapes(), *clean),
    ]
