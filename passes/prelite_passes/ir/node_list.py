"""New nodes whose result types the caller states, for code that moves or joins what is there.

Nothing is checked or inferred here. To write a computation, use `rewrite.builder.Builder`.
The writers derive the attributes that only repeat a node's types (`T`, `N`, `Tin`).
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prelite_passes.ir.attributes import Array, Attributes, Tensor
from prelite_passes.ir.graph import Block, Location, Node, Value, argument
from prelite_passes.ir.module import Function, Module, Result
from prelite_passes.ir.names import Names
from prelite_passes.ir.types import Type


class NodeList:
    """Collects new nodes in `nodes`, named under `prefix`."""

    def __init__(
        self, names: Names, prefix: str = "", device: str = "", location: Location | None = None
    ) -> None:
        self.nodes: list[Node] = []
        self.names = names
        self.prefix = f"{prefix}/" if prefix else ""
        self.device = device
        self._location = location

    def node(
        self, op: str, inputs: Iterable[Value], types: Iterable[Type], /, **attrs: Any
    ) -> Node:
        values = list(inputs)
        name = self.names.fresh(self.prefix + op)
        node = Node(op, name, values, types, Attributes(attrs), self.device, None, self._location)
        self.nodes.append(node)
        return node

    def constant(self, tensor: Tensor | Array) -> Value:
        value = tensor if isinstance(tensor, Tensor) else Tensor.of(tensor)
        return self.node("Const", (), [Type(value.dtype, value.shape)], value=value).output

    def identity(self, value: Value) -> Value:
        return self.node("Identity", [value], [value.type]).output


def add_function(
    module: Module,
    name: str,
    types: Sequence[Type],
    make_results: Callable[[NodeList, list[Value]], Sequence[Value]],
    result_types: Sequence[Type] | None = None,
) -> Function:
    """Add a function, under a fresh name, whose body `make_results` makes from its arguments."""
    arguments = [argument(f"arg{position}", type) for position, type in enumerate(types)]
    made = NodeList(Names(value.node.name for value in arguments))
    values = list(make_results(made, list(arguments)))
    declared = result_types or [value.type for value in values]
    return module.functions.add(
        Function(
            module.functions.fresh_name(name),
            [Block(arguments, made.nodes, values)],
            [Result(f"result{position}", type) for position, type in enumerate(declared)],
        )
    )
