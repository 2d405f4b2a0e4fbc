"""Giving a TFLite file's open batch the size that the file stores for it."""

from prelite_passes.analysis.inference import analyze
from prelite_passes.ir import Module, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import entry_functions
from prelite_passes.ir.types import is_static
from prelite_passes.pipeline import Context


def fix_open_batch(module: Module, context: Context) -> None:
    """Fix the open batch of each input at its stored size.

    Every tensor of an entry point gets the sizes that follow, so that rules can use them.
    """
    functions = entry_functions(module)
    inputs = [value for each in functions for value in each.arguments if _has_open_batch(value)]
    if not inputs:
        return
    for value in inputs:
        value.type = value.type.with_shape(tensors.default_shape(value))
    analysis = analyze(module, context)
    for function in functions:
        for value in (each for node in opcodes.operators(function) for each in node.outputs):
            if (sizes := analysis[value].sizes) is not None:
                value.type = value.type.with_shape(sizes)
        tensors.set_results(function, function.body.results)


def _has_open_batch(value: Value) -> bool:
    shape = value.type.shape
    return bool(shape and shape[0] is None and is_static(shape[1:]))
