"""The passes that pipelines can name. Each is imported only when it is asked for."""

import contextlib
import importlib
from typing import TYPE_CHECKING

from prelite_passes.errors import PreliteError

if TYPE_CHECKING:
    from prelite_passes.pipeline import Pass

BUILT_IN = {
    "select-implementation": "selection.select:SelectImplementation",
    "fold-branches": "selection.fold_branches:FoldBranches",
    "optimize-functions": "functions.optimize:OptimizeFunctions",
    "inline-functions": "functions.inline:InlineFunctions",
    "specialize-functions": "functions.specialize:SpecializeFunctions",
    "inline-symbolic-gradients": "functions.gradients:InlineSymbolicGradients",
    "mark-composites": "functions.composites:MarkComposites",
    "trim-library": "functions.trim:TrimLibrary",
    "fuse-maps": "fusion.datasets:FuseMaps",
    "fuse-filters": "fusion.datasets:FuseFilters",
    "fuse-map-filter": "fusion.datasets:FuseMapFilter",
    "outline-regions": "rewrite.outline:OutlineRegions",
    "functionalize-control-flow": "control_flow.functionalize:FunctionalizeControlFlow",
    "open-xla-modules": "stablehlo.open_modules:OpenXlaModules",
    "tensor-arrays-to-lists": "control_flow.tensor_arrays:TensorArraysToLists",
    "lower-exact-integers": "lowering.lower_ops:LowerExactIntegers",
    "lower-block-cells": "lowering.lower_ops:LowerBlockCells",
    "simplify": "cleanup.simplify:Simplify",
    "pin-shapes": "cleanup.pin_shapes:PinShapes",
    "lower-recurrences": "recurrent.lower:LowerRecurrences",
    "stream-recurrences": "streaming.stream:StreamRecurrences",
    "gather-before-widening": "constants.tables:GatherBeforeWidening",
    "lower-ops": "lowering.lower_ops:LowerOps",
    "lower-complex": "lowering.lower_ops:LowerComplex",
    "fold-zero-products": "lowering.lower_ops:FoldZeroProducts",
    "block-loops": "control_flow.blocks:BlockLoops",
    "lower-tensor-lists": "control_flow.tensor_lists:LowerTensorLists",
    "guard-rewrites": "lowering.guards.guard_rewrites:GuardRewrites",
    "prepare-for-tflite": "presets.for_tflite:PrepareForTflite",
    "remove-barriers": "tflite.barriers:RemoveBarriers",
    "outline-composites": "tflite.composites:OutlineComposites",
    "separate-results": "tflite.shared_results:SeparateResults",
    "copy-shrinking-outputs": "tflite.shrinking_outputs:CopyShrinkingOutputs",
    "repair-fused-lstms": "tflite.fused_lstms:RepairFusedLstms",
    "quantize-weights": "quantization.weights:QuantizeWeights",
    "lower-for-integers": "quantization.integers_only:LowerForIntegers",
    "plan-integers": "quantization.integers_only:PlanIntegers",
    "quantize-activations": "quantization.activations:QuantizeActivations",
    "quantize-ports": "quantization.ports:QuantizePorts",
    "optimize": "optimization.optimize:Optimize",
    "legalize": "tflite.legalize:Legalize",
    "hold-states": "tflite.state_variables:HoldStates",
    "strip": "tflite.strip:Strip",
}
"""Where each class is within this package."""

ENTRY_POINT_GROUP = "prelite.passes"


def find_pass(name: str) -> "type[Pass] | None":
    """Ours, or else one that another package lists under that name."""
    return _built_in(name) if name in BUILT_IN else _external(name)


def known_passes() -> "dict[str, type[Pass]]":
    return built_in_passes() | external_passes()


def built_in_passes() -> "dict[str, type[Pass]]":
    return {name: _built_in(name) for name in BUILT_IN}


def external_passes() -> "dict[str, type[Pass]]":
    """Another package's pass that does not load is left out: naming it gives the reason."""
    from importlib import metadata

    known = {}
    for name in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names - BUILT_IN.keys()):
        with contextlib.suppress(PreliteError):
            if found := _external(name):
                known[name] = found
    return known


def _built_in(name: str) -> "type[Pass]":
    module, _, title = BUILT_IN[name].partition(":")
    found: type[Pass] = getattr(importlib.import_module(f"prelite_passes.{module}"), title)
    return found


def _external(name: str) -> "type[Pass] | None":
    from importlib import metadata

    from prelite_passes.pipeline import Pass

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
        raise PreliteError(f"{entry.value} is not a subclass of Pass with the name '{name}'")
    return found
