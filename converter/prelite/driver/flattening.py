"""Putting a model's whole program for the CPU into one graph, to cut it or to look into it."""

from prelite.driver.context import new_context
from prelite_passes.ir import Module
from prelite_passes.pipeline import Context, PassManager
from prelite_passes.presets.for_tflite import PrepareForTflite
from prelite_passes.selection.unequal_twins import separate_unequal_twins


def flatten(module: Module) -> Context:
    """Returns the context in which the passes ran."""
    separate_unequal_twins(module, (context := new_context()).remarks)
    PassManager(PrepareForTflite.flattening()).run(module, context)
    return context
