"""Keeping integers from becoming floats only to be quantized again."""

from prelite_passes.ir import Module, Uses, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.quantization.encoding import Encoding


def remove_round_trips(module: Module) -> None:
    """Make a QUANTIZE after a DEQUANTIZE read the integers, or remove it if it changes nothing.

    A trained rounding leaves such pairs once the ops beside it compute in integers.
    """
    for function in module.functions:
        body, same, bypassed = function.body, dict[Value, Value](), set[Value]()
        ports = {*function.arguments, *body.results}
        for node in body.nodes:
            node.inputs = [same.get(value, value) for value in node.inputs]
            if node.op != opcodes.QUANTIZE or node.inputs[0].node.op != opcodes.DEQUANTIZE:
                continue
            source = node.inputs[0].node.inputs[0]
            old, new = Encoding.of_value(source), Encoding.of_value(node.output)
            if old and new and old.dtype == new.dtype and not tensors.is_constant(source):
                bypassed.add(node.inputs[0])
                node.inputs = [source]
                # Each result needs a tensor of its own.
                if old == new and not (node.output in ports and source in ports):
                    same[node.output] = source
                    ports |= {source} if node.output in ports else set()
        tensors.set_results(function, [same.get(value, value) for value in body.results])
        uses = Uses(function)
        unread = {value.node for value in (*same, *bypassed) if not uses.is_used(value)}
        body.nodes = [node for node in body.nodes if node not in unread]
