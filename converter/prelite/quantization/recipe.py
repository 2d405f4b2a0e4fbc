"""One way to quantize a float file. It gives a file for any choice of layers to keep in float."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from prelite.quantization.layers import layers_of
from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.clone import clone_module
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.tfl import named
from prelite_passes.quantization.activations import quantize_activations
from prelite_passes.quantization.kernels import WEIGHTED
from prelite_passes.quantization.one_scale import prefer_one_scale
from prelite_passes.quantization.ports import quantize_ports
from prelite_passes.quantization.quantizable import integer_ops
from prelite_passes.quantization.ranges import drop_ranges, trained_range
from prelite_passes.quantization.simulation import HYBRID
from prelite_passes.quantization.weights import quantize_weights, weighted_ops
from prelite_passes.targets import RuntimeTable
from prelite_passes.targets.interpreter import INTERPRETER
from prelite_passes.tflite.work import PRODUCTS_PER_COPY, work_of

_WORTH_CONVERTING_FOR = {
    *WEIGHTED,
    *named("batch_matmul gather unidirectional_sequence_lstm while"),
}


@dataclass(frozen=True)
class Recipe:
    module: Module
    """The float file, with its ranges if activations are to be quantized. It is never changed."""
    activation_type: str | None
    """The integer type of the activations, or None if they stay float."""
    io_type: str = "float32"
    integers_only: bool = False
    runtime: RuntimeTable = INTERPRETER
    quantizes_all_weights: bool = False
    """Whether a layer that computes in floats still stores its weights in 8 bits."""
    weight_type: str = "int8"
    """How weights are stored if the activations stay float."""
    kept_float: frozenset[str] = frozenset()
    """The layers that the user has named. Their weights stay float, whatever `build` is given."""
    hybrid_layers: frozenset[str] = frozenset()
    """The layers that, if spared, keep int8 weights in their products and round their own input."""

    @cached_property
    def layers(self) -> dict[str, list[Node]]:
        """The layers that have something to quantize, with those of their ops."""
        layers = {
            name: [node for node in nodes if node in self._quantizable]
            for name, nodes in layers_of(self.module).items()
        }
        return {name: nodes for name, nodes in layers.items() if nodes}

    @cached_property
    def _quantizable(self) -> set[Node]:
        if self.activation_type is None:
            return weighted_ops(self.module)
        nodes = integer_ops(self.module, self.activation_type, self.runtime)
        return nodes if self.integers_only else _connected_to_weights(self.module, nodes) or nodes

    @cached_property
    def _hybrid_ops(self) -> set[Node]:
        names = self.hybrid_layers - self.kept_float
        nodes = {node for name in names for node in self.layers[name] if node.op in HYBRID}
        return nodes and nodes & weighted_ops(self.module)

    def build(self, float_layers: Collection[str] = ()) -> Module:
        """Return a quantized copy of the file, in which the layers in `float_layers` are spared.

        With int4 weights, the spared layers get 8 bits instead of floats.
        """
        module, cloner = clone_module(self.module)

        def ops_outside(spared: Collection[str]) -> set[Node]:
            names = self.layers.keys() - spared - self.kept_float
            return {cloner.nodes[node] for name in names for node in self.layers[name]}

        chosen = ops_outside(float_layers)
        if self.activation_type is None:
            is_int4 = self.weight_type == "int4"
            stored = ops_outside(()) if is_int4 or self.quantizes_all_weights else chosen
            hybrid = chosen if self.quantizes_all_weights else stored
            quantize_weights(module, hybrid, stored, chosen if is_int4 else (), self.runtime)
            return module
        prefer_one_scale(chosen, self.activation_type, self.runtime)
        quantize_activations(module, self.activation_type, chosen)
        if hybrid := {cloner.nodes[node] for node in self._hybrid_ops} - chosen:
            quantize_weights(module, hybrid, hybrid, (), self.runtime)
        if self.io_type != "float32":
            quantize_ports(module, self.io_type)
        drop_ranges(module)
        return module

    def cost_of_sparing(self, layers: Collection[str]) -> int:
        """Estimate what these layers gain from quantization, in units of one multiplication.

        Each weight counts as a copy, so of two layers with equal work the smaller is cheaper.
        """
        nodes = {node for name in set(layers) - self.kept_float for node in self.layers[name]}
        widened = nodes - self._hybrid_ops
        moved = {v for node in widened for v in node.inputs if tensors.is_constant(v)}
        if self.activation_type:
            values = (value for node in nodes for value in (*node.inputs, *node.outputs))
            moved.update(value for value in values if not tensors.is_constant(value))
        elements = sum(math.prod(tensors.default_shape(value)) for value in moved)
        products = 0 if self.weight_type == "int4" else sum(map(work_of, widened))
        return max(1, products + PRODUCTS_PER_COPY * elements)


def _connected_to_weights(module: Module, quantizable: set[Node]) -> set[Node]:
    """Return the quantizable ops that are connected to a layer that is worth quantizing.

    A few ops between float ones would only lose accuracy and time, as in a magnitude's sum.
    """
    neighbours: dict[Value, list[Node]] = {}
    for node in quantizable:
        for value in filter(tensors.is_float, (*node.inputs, *node.outputs)):
            neighbours.setdefault(value, []).append(node)
    loops = (node for node in quantizable if node.op == opcodes.WHILE)
    inner = (function for loop in loops for function in opcodes.subgraphs_of(module, loop))
    found = quantizable.intersection(node for function in inner for node in function.body.nodes)
    found.update(node for node in quantizable if node.op in _WORTH_CONVERTING_FOR)
    # Training has rounded these tensors already, so integers lose nothing there.
    found.update(n for n in quantizable if any(map(trained_range, (*n.inputs, *n.outputs))))
    pending = list(found)
    while pending:
        node = pending.pop()
        near = {each for v in (*node.inputs, *node.outputs) for each in neighbours.pop(v, ())}
        pending += near - found
        found |= near
    return found
