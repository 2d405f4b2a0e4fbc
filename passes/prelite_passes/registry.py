"""The passes that pipelines can name."""

from prelite_passes.functions.inline import InlineFunctions
from prelite_passes.functions.outline import OutlineRegions
from prelite_passes.functions.trim import TrimLibrary
from prelite_passes.lowering.pin_shapes import PinShapes
from prelite_passes.lowering.simplify import Simplify
from prelite_passes.lowering.tensor_lists import LowerTensorLists
from prelite_passes.pipeline import Pass
from prelite_passes.recurrent.lower import LowerRecurrences
from prelite_passes.selection.fold_branches import FoldBranches
from prelite_passes.selection.select import SelectImplementation

BUILT_IN: tuple[type[Pass], ...] = (
    SelectImplementation,
    FoldBranches,
    InlineFunctions,
    TrimLibrary,
    OutlineRegions,
    Simplify,
    PinShapes,
    LowerRecurrences,
    LowerTensorLists,
)


def known_passes() -> dict[str, type[Pass]]:
    return {each.name: each for each in BUILT_IN}
