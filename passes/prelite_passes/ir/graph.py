"""Values, nodes and blocks.

Ops carry their GraphDef names (`AddV2`, `StatelessWhile`); those of MLIR dialects other than `tf`
keep their prefix. `origin` is a reader's own record, which passes copy and never look into.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prelite_passes.ir.attributes import Attributes
from prelite_passes.ir.types import Type

ARGUMENT = "<argument>"
"""The op of the node that stands behind a block's argument, and holds its name and attributes."""


class Location(NamedTuple):
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Value:
    __slots__ = ("index", "node", "port", "type")

    def __init__(self, node: "Node", index: int, type: Type, port: str | None = None) -> None:
        self.node = node
        self.index = index
        self.type = type
        # Set where the index cannot be known yet: the op is unregistered, or the lengths of its
        # outputs are placeholders. It is the part of `node:output:0` after the node's name.
        self.port = port

    def __repr__(self) -> str:
        return f"<{self.node.op} {self.node.name}:{self.index} {self.type}>"


class Node:
    __slots__ = (
        "attrs",
        "controls",
        "device",
        "inputs",
        "location",
        "name",
        "op",
        "origin",
        "outputs",
        "regions",
    )

    def __init__(
        self,
        op: str,
        name: str = "",
        inputs: Iterable[Value] = (),
        types: Iterable[Type] = (),
        attrs: Attributes | None = None,
        device: str = "",
        origin: Any = None,
        location: Location | None = None,
    ) -> None:
        self.op = op
        self.name = name
        self.inputs = list(inputs)
        self.outputs = [Value(self, index, type) for index, type in enumerate(types)]
        self.attrs = Attributes() if attrs is None else attrs
        self.device = device
        self.origin = origin
        self.location = location
        self.controls: Sequence[Node] = ()
        self.regions: Sequence[list[Block]] = ()

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def wait_for(self, nodes: Iterable["Node"]) -> None:
        self.controls = tuple(dict.fromkeys((*self.controls, *nodes)))

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"


@dataclass(eq=False, slots=True)
class Block:
    """Nodes between arguments and results. Nodes may use the values of enclosing blocks.

    In an `ordered` block the nodes run as listed and have no control dependencies. In any other,
    only operands and control dependencies order them, and they may form cycles.
    """

    arguments: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    control_results: list[Node] = field(default_factory=list)
    ordered: bool = False
    origin: Any = None


def argument(name: str, type: Type) -> Value:
    return Node(ARGUMENT, name, types=[type]).output
