"""The passes that pipelines can name."""

import contextlib
from importlib import metadata

from prelite_passes.errors import PreliteError
from prelite_passes.for_tflite import PrepareForTflite
from prelite_passes.functions.gradients import InlineSymbolicGradients
from prelite_passes.functions.inline import InlineFunctions
from prelite_passes.functions.optimize import OptimizeFunctions
from prelite_passes.functions.outline import OutlineRegions
from prelite_passes.functions.specialize import SpecializeFunctions
from prelite_passes.functions.trim import TrimLibrary
from prelite_passes.fusion.datasets import FuseFilters, FuseMapFilter, FuseMaps
from prelite_passes.lowering.complex import LowerComplex
from prelite_passes.lowering.pin_shapes import PinShapes
from prelite_passes.lowering.simplify import Simplify
from prelite_passes.lowering.tensor_lists import LowerTensorLists
from prelite_passes.pipeline import Pass
from prelite_passes.recurrent.lower import LowerRecurrences
from prelite_passes.recurrent.streaming.stream import StreamRecurrences
from prelite_passes.selection.fold_branches import FoldBranches
from prelite_passes.selection.select import SelectImplementation

BUILT_IN: tuple[type[Pass], ...] = (
    SelectImplementation,
    FoldBranches,
    OptimizeFunctions,
    InlineFunctions,
    SpecializeFunctions,
    InlineSymbolicGradients,
    TrimLibrary,
    FuseMaps,
    FuseFilters,
    FuseMapFilter,
    OutlineRegions,
    Simplify,
    PinShapes,
    LowerRecurrences,
    StreamRecurrences,
    LowerComplex,
    LowerTensorLists,
    PrepareForTflite,
)


ENTRY_POINT_GROUP = "prelite.passes"


def find_pass(name: str) -> type[Pass] | None:
    """Ours, or else one that another package lists under that name."""
    if built_in := next((each for each in BUILT_IN if each.name == name), None):
        return built_in
    entry = next(iter(metadata.entry_points(group=ENTRY_POINT_GROUP, name=name)), None)
    if entry is None:
        return None
    try:
        found = entry.load()
    except Exception as error:
        raise PreliteError(f"cannot load the pass '{name}' from {entry.value}: {error}") from None
    if (
        not (isinstance(found, type) and issubclass(found, Pass))
        or getattr(found, "name", "") != name
    ):
        raise PreliteError(f"{entry.value} is no subclass of Pass with the name '{name}'")
    return found


def known_passes() -> dict[str, type[Pass]]:
    """Another package's pass that does not load is left out: naming it gives the reason."""
    known = {each.name: each for each in BUILT_IN}
    for name in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names):
        with contextlib.suppress(PreliteError):
            if found := find_pass(name):
                known[name] = found
    return known
