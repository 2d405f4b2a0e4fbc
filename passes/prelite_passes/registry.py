"""The passes that pipelines can name."""

from prelite_passes.functions.trim import TrimLibrary
from prelite_passes.pipeline import Pass
from prelite_passes.selection.fold_branches import FoldBranches
from prelite_passes.selection.select import SelectImplementation

BUILT_IN: tuple[type[Pass], ...] = (
    SelectImplementation,
    FoldBranches,
    TrimLibrary,
)


def known_passes() -> dict[str, type[Pass]]:
    return {each.name: each for each in BUILT_IN}
