"""The ops that the TensorFlow.js converter has fused, as the plain ops that they stand for."""

from typing import Any

from prelite.formats import schema
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType
from prelite_passes.ir.names import Names

_PRODUCTS = {
    "_FusedConv2D": "Conv2D",
    "_FusedMatMul": "MatMul",
    "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
}
_ACTIVATIONS = ("Relu", "Relu6", "Elu", "Sigmoid", "Tanh")


def unfuse(nodes: Any, *, in_function: bool) -> None:
    """Rewrite these NodeDefs. Each fused node becomes an identity of its result."""
    names = Names(node.name for node in nodes)
    for node in [each for each in nodes if each.op in _PRODUCTS or each.op == "Prelu"]:
        steps = _Steps(nodes, names, node, in_function)
        value = steps.take()
        value = steps.prelu(value) if node.op == "Prelu" else steps.fused(value)
        steps.finish(value)


class _Steps:
    def __init__(self, nodes: Any, names: Names, node: Any, in_function: bool) -> None:
        self._nodes, self._names, self._node, self._in_function = nodes, names, node, in_function
        self._operands = [name for name in node.input if not name.startswith("^")]
        self._controls = [name for name in node.input if name.startswith("^")]
        self._is_channels_first = (
            "data_format" in node.attr and node.attr["data_format"].s == b"NCHW"
        )
        if not node.attr["T"].type:
            node.attr["T"].type = DType.named("float32").code

    def take(self) -> str:
        if not self._operands:
            raise self._error("has too few inputs")
        operand: str = self._operands.pop(0)
        return operand

    def fused(self, value: str) -> str:
        attrs = self._node.attr
        value = self._add(_PRODUCTS[self._node.op], value, self.take())
        for step in (each.decode(errors="replace") for each in attrs["fused_ops"].list.s):
            if step in ("BiasAdd", "Add"):
                # What the converter has fused as a bias may be any tensor that broadcasts.
                is_per_channel = step == "BiasAdd" and self._is_channels_first
                value = self._add(step if is_per_channel else "AddV2", value, self.take())
            elif step == "Prelu":
                value = self.prelu(value)
            elif step == "LeakyRelu":
                if "leakyrelu_alpha" in attrs:
                    attrs["alpha"].f = attrs["leakyrelu_alpha"].f
                value = self._add(step, value)
            elif step in _ACTIVATIONS:
                value = self._add(step, value)
            elif step != "NoOp":
                raise self._error(f"has the step '{step}', which TensorFlow.js does not run either")
        return value

    def prelu(self, value: str) -> str:
        """Add a PReLU in the form that Keras traces, which TensorFlow's converter fuses."""
        below = self._add("Relu", self._add("Neg", value))
        scaled = self._add("Mul", self._add("Neg", self.take()), below)
        return self._add("AddV2", self._add("Relu", value), scaled)

    def finish(self, value: str) -> None:
        if self._operands:
            raise self._error("has too many inputs")
        self._node.op, self._node.input[:] = "Identity", [value]
        for key in [key for key in self._node.attr if key != "T"]:
            del self._node.attr[key]

    def _add(self, op: str, *inputs: str) -> str:
        """Add a node with those attributes of the fused one that its op has."""
        definition, name = schema.op_defs()[op], self._names.fresh(f"{self._node.name}/{op}")
        node = self._nodes.add(name=name, op=op, input=[*inputs, *self._controls])
        for key in (each.name for each in definition.attr if each.name in self._node.attr):
            node.attr[key].CopyFrom(self._node.attr[key])
        return f"{name}:{definition.output_arg[0].name}:0" if self._in_function else name

    def _error(self, what: str) -> PreliteError:
        return PreliteError(f"the {self._node.op} '{self._node.name}' {what}")
