"""Changing a While whose functions nothing else runs."""

from prelite_passes.ir import Function, Module, Node, Result, ShapeAttr, Value
from prelite_passes.ir.graph import argument
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import DERIVED_ATTRIBUTES
from prelite_passes.ir.traversal import walk


class Loop:
    def __init__(self, module: Module, node: Node) -> None:
        self.module, self.node = module, node
        self.body = module.functions[node.attrs["body"].name]
        self.condition = module.functions[node.attrs["cond"].name]

    def is_invariant(self, position: int) -> bool:
        return self.body.body.results[position] is self.body.arguments[position]

    def carry(self, value: Value) -> int:
        """Add an operand that the body hands on unchanged, and return its position."""
        node, position = self.node, len(self.node.inputs)
        node.inputs.append(value)
        node.outputs.append(Value(node, position, value.type))
        for function in self.body, self.condition:
            function.arguments.append(argument(_names(function).fresh("carried"), value.type))
        self.body.body.results.append(self.body.arguments[-1])
        name = Names(result.name for result in self.body.results).fresh("carried_on")
        self.body.results.append(Result(name, value.type))
        self._restate()
        return position

    def replace_operand(self, position: int, value: Value) -> None:
        """Replace an operand, and give the loop value at that position the new operand's type."""
        self.node.inputs[position] = value
        self.node.outputs[position].type = self.body.results[position].type = value.type
        for function in self.body, self.condition:
            own = function.arguments[position]
            own.type = value.type
            own.node.attrs = own.node.attrs.without(*_RESTATEMENTS)
        self._restate()

    def _restate(self) -> None:
        self.node.attrs = self.node.attrs.without(*DERIVED_ATTRIBUTES)
        # Without these the converter takes each value to keep the shape that it starts with.
        shapes = (ShapeAttr(value.type.shape) for value in self.node.outputs)
        self.node.attrs["output_shapes"] = tuple(shapes)
        for function in self.body, self.condition:
            function.attrs = function.attrs.without("_input_shapes")


_RESTATEMENTS = ("_handle_dtypes", "_handle_shapes", "_output_shapes")


def _names(function: Function) -> Names:
    return Names(node.name for node in (*(v.node for v in function.arguments), *walk(function)))
