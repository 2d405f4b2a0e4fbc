"""The numbering of one function's values."""

from collections.abc import Sequence

from prelite.formats.mlir.text.custom_forms import Operand
from prelite.formats.mlir.text.op_names import SINK
from prelite.formats.mlir.text.types import CONTROL, type_text
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Block, Node, Value
from prelite_passes.ir.types import UNKNOWN


class ValueNames:
    def __init__(self) -> None:
        self.known: dict[Value, Operand] = {}
        self._tokens: dict[Node, Operand] = {}
        self._reserved: dict[Node, int] = {}
        self._count = self._arguments = self._controls = 0

    def argument(self, value: Value) -> Operand:
        if value not in self.known:
            self.known[value] = (f"%arg{self._arguments}", type_text(value.type))
            self._arguments += 1
            if value.type == CONTROL:
                self._tokens[value.node] = self.known[value]
        return self.known[value]

    def reserve(self, block: Block) -> None:
        """Name a block's values before it is printed."""
        for value in block.arguments:
            self.argument(value)
        for node in block.nodes if block.ordered else ():
            number = self._count
            types = ["" if v.type is UNKNOWN else type_text(v.type) for v in node.outputs]
            self.define(node, types, False)
            self._reserved[node] = number

    def fresh(self, count: int, number: int | None = None) -> tuple[str, list[str]]:
        """Return the text that stands before an op with `count` results, and the results' names."""
        if not count:
            return "", []
        if number is None:
            number = self._count
            self._count += 1
        if count == 1:
            return f"%{number} = ", [f"%{number}"]
        return f"%{number}:{count} = ", [f"%{number}#{index}" for index in range(count)]

    def define(self, node: Node, types: list[str], has_token: bool) -> str:
        head, names = self.fresh(len(types), self._reserved.get(node))
        for index, value in enumerate(node.outputs):
            self.known[value] = (names[index], types[index])
        if not has_token:
            return head
        token = f"%control_{self._controls}"
        self._controls += 1
        self._tokens[node] = (token, CONTROL.spelling)
        return f"{head[:-3]}, {token} = " if head else f"{token} = "

    def operands(self, values: Sequence[Value], reader: Node | None = None) -> list[Operand]:
        try:
            return [self.known[value] for value in values]
        except KeyError as error:
            raise _out_of_reach(error.args[0].node, reader) from None

    def tokens(self, nodes: Sequence[Node], reader: Node | None = None) -> list[Operand]:
        try:
            return [self._tokens[node] for node in nodes if node.op != SINK]
        except KeyError as error:
            raise _out_of_reach(error.args[0], reader) from None


def _out_of_reach(needed: Node, reader: Node | None) -> PreliteError:
    return PreliteError(
        f"cannot print a use of {needed.op} '{needed.name}' ahead of it, as in a cycle",
        str((reader and reader.location) or ""),
    )
