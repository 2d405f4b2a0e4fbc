"""This module finds the outputs of a file that may be a language model's next-token scores."""

from collections.abc import Mapping

from prelite.verification.dataflow import Port
from prelite_passes.ir import Function, Module, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.ops.tfl import ACTIVATIONS, activation_of, named
from prelite_passes.quantization.matrix_ops import (
    LOOKUPS,
    PRODUCTS,
    data_of,
    picks_rows,
    weights_of,
)

Vocabularies = Mapping[Port, frozenset[int]]
"""For an output, the numbers of rows of the tables in which an input was looked up on the way.

The output scores tokens if its last axis has one of these sizes, which may show only in a run.
"""

_CLIPPING = {*ACTIVATIONS.values(), *named("logistic relu_0_to_1")}
"""Behind these, a dense layer's results are neither logits nor one distribution."""


def vocabularies_of(module: Module) -> Vocabularies:
    entries = entry_points(module)
    scores = {each: _scores_in(each) for each in {entry.function for entry in entries.values()}}
    return {
        (signature, name): sizes
        for signature, entry in entries.items()
        for name, value in entry.outputs.items()
        if (sizes := scores[entry.function].get(value))
    }


def _scores_in(function: Function) -> dict[Value, frozenset[int]]:
    """For each value that a product gives, unclipped, the sizes of the tables before it."""
    sizes = dict.fromkeys(function.arguments, frozenset[int]())  # Those that depend on an input.
    scores = set[Value]()
    for node in function.body.nodes:
        operands = [sizes[value] for value in node.inputs if value in sizes]
        if not operands or node.op == "tfl.shape":
            continue
        own = frozenset[int]().union(*operands)
        if node.op in LOOKUPS and data_of(node) in sizes and picks_rows(node):
            own |= {tensors.default_shape(weights_of(node))[0]}
        sizes |= dict.fromkeys(node.outputs, own)
        is_plain = activation_of(node) == "NONE"
        is_weighted = node.op in PRODUCTS or not scores.isdisjoint(node.inputs)
        if is_weighted and is_plain and node.op not in _CLIPPING:
            scores.update(node.outputs)
    return {value: sizes[value] for value in scores}
