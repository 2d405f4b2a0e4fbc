"""Outputs whose size depends on values, as the number of a detector's boxes does."""

from dataclasses import dataclass

from prelite_passes.ir import Module, Value
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import entry_functions
from prelite_passes.ops.tfl import named
from prelite_passes.pipeline import Context
from prelite_passes.tflite.base import TflitePass
from prelite_passes.tflite.copies import copy_results, has_elementwise_copy

_FILTERS = named("if non_max_suppression_v4 non_max_suppression_v5 range unique where")
"""The ops for which the size of the result depends on values."""
_RESIZERS = _FILTERS | named(
    "broadcast_to fill pad reshape slice sparse_to_dense split_v strided_slice tile topk_v2 while"
)
"""The ops whose results may be resized while the graph runs."""


@dataclass(frozen=True)
class CopyShrinkingOutputs(TflitePass):
    """Copy each output of a TFLite file that may become empty from one call to the next.

    Such a tensor keeps its memory when it becomes empty, and LiteRT's Python API then refuses to
    read it. A copy of it is allocated in the ordinary way.
    """

    name = "copy-shrinking-outputs"

    def rewrite(self, module: Module, context: Context) -> None:
        has_filter = any(node.op in _FILTERS for node in opcodes.all_operators(module))
        for function in entry_functions(module):
            # With static inputs, an open size can only come from values.
            if has_filter or not any(map(_is_open, function.arguments)):
                results = enumerate(function.body.results)
                copy_results(function, [at for at, value in results if _may_shrink(value)])


def _is_open(value: Value) -> bool:
    return None in (value.type.shape or ())


def _may_shrink(value: Value) -> bool:
    is_open = value.type.shape is None or _is_open(value)
    return is_open and value.node.op in _RESIZERS and has_elementwise_copy(value)
