"""The results of a branch or of a loop's body that share a tensor, which LiteRT gets wrong."""

from collections.abc import Iterator
from dataclasses import dataclass

from prelite_passes.ir import Function, Module, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import RESOURCE, VARIANT
from prelite_passes.pipeline import Context
from prelite_passes.tflite.base import TflitePass
from prelite_passes.tflite.copies import copy_results, is_copy

_BODIES = {
    opcodes.IF: ("then", "else"),
    opcodes.WHILE: ("body",),
    opcodes.COMPOSITE: ("decomposition",),
}


@dataclass(frozen=True)
class SeparateResults(TflitePass):
    """Give each result of a TFLite branch or loop body a tensor of its own.

    IF points each result at the caller's buffer, so a tensor that is two results fills only one.
    Nor does it fill a result that follows from shapes alone, which is computed before the branch
    runs. WHILE writes the results over the operands in turn, so a result that is another operand
    may be read too late. This has to follow the converter, which merges equal computations and
    drops copies.
    """

    name = "separate-results"

    def rewrite(self, module: Module, context: Context) -> None:
        for node in list(opcodes.all_operators(module)):
            for key in _BODIES.get(node.op, ()):
                function = module.functions[node.attrs[key].name]
                shared = list(_shared_results(function, is_loop=node.op == opcodes.WHILE))
                copy_results(function, shared)


def _shared_results(function: Function, *, is_loop: bool) -> Iterator[int]:
    arguments = {value: at for at, value in enumerate(function.arguments)} if is_loop else {}
    taken = set() if is_loop else _known_before_running(function)
    for position, value in enumerate(function.body.results):
        is_shared = arguments[value] != position if value in arguments else value in taken
        taken.add(value)
        if is_shared and value.type.dtype not in (RESOURCE, VARIANT):
            yield position


def _known_before_running(function: Function) -> set[Value]:
    """The computed values that depend on shapes and constants alone."""
    known: set[Value] = set()
    for node in opcodes.operators(function):
        inputs = [] if is_copy(node) else [v for v in node.inputs if not tensors.is_absent(v)]
        has_known_inputs = all(value in known or tensors.is_constant(value) for value in inputs)
        if node.op in ("tfl.shape", "tfl.rank") or (inputs and has_known_inputs):
            known.update(node.outputs)
    return known
