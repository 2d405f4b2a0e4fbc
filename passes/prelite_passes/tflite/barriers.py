"""Removing the barriers that kept the converter from its wrong rewrites."""

from dataclasses import dataclass

from prelite_passes.ir import Function, Module, Node, Rewriter, Uses, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops import tfl
from prelite_passes.ops.tfl import activation_of
from prelite_passes.pipeline import Context
from prelite_passes.tflite.base import TflitePass

_FUSED_NAMES = {op: name for name, op in tfl.ACTIVATIONS.items()}
_TAKING_ACTIVATIONS = tfl.named("add fully_connected mul sub")
_MOVES = tfl.named("expand_dims reshape squeeze transpose")


@dataclass(frozen=True)
class RemoveBarriers(TflitePass):
    """Remove each `MIRROR_PAD` that pads nothing, as `guard-rewrites` inserts them.

    An activation behind one is fused into the op before it, if that op can take it.
    """

    name = "remove-barriers"

    def rewrite(self, module: Module, context: Context) -> None:
        for function in module.functions:
            if barriers := list(filter(_is_barrier, function.body.nodes)):
                uses = Uses(function)
                readers = [each for node in barriers for each in uses.readers(node.output)]
                _bypass(module, function, barriers)
                _bypass(module, function, _fuse_activations(function, readers))
                context.remarks.count("barriers removed", len(barriers))


def _is_barrier(node: Node) -> bool:
    if node.op != "tfl.mirror_pad":
        return False
    x, amounts = node.inputs[0], tensors.stored_array(node.inputs[1])
    keeps_scale = x.type.quantization == node.output.type.quantization
    return keeps_scale and amounts is not None and not amounts.any()


def _bypass(module: Module, function: Function, nodes: list[Node]) -> None:
    with Rewriter(module, function) as rewriter:
        for node in nodes:
            rewriter.substitute(node, node.inputs[:1], ())
    tensors.set_results(function, function.body.results)
    tensors.drop_unused_tensors(function)


def _fuse_activations(function: Function, nodes: list[Node]) -> list[Node]:
    """Fuse each activation into the op before it where possible, and return those fused."""
    uses, fused = Uses(function), []
    for node in nodes:
        is_activation = node.op in _FUSED_NAMES and tensors.is_float(node.output)
        if is_activation and (host := _host_for_activation(node.inputs[0], uses)):
            host.attrs["fused_activation_function"] = _FUSED_NAMES[node.op]
            fused.append(node)
    return fused


def _host_for_activation(value: Value, uses: Uses) -> Node | None:
    while len(uses.readers(value)) == 1 and not uses.is_returned(value):
        if (node := value.node).op not in _MOVES:
            is_free = activation_of(node) == "NONE"
            return node if node.op in _TAKING_ACTIVATIONS and is_free else None
        value = node.inputs[0]
    return None
