"""Nodes and blocks as lines of text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from prelite.formats.mlir.text import op_names as names
from prelite.formats.mlir.text.attribute_printer import AttributePrinter, braces
from prelite.formats.mlir.text.custom_forms import (
    Operand,
    branch_form,
    custom_form,
    names_text,
    typed_text,
)
from prelite.formats.mlir.text.dictionary import Dictionary
from prelite.formats.mlir.text.locations import Loc
from prelite.formats.mlir.text.node_attributes import NodeAttributes
from prelite.formats.mlir.text.options import PrintOptions
from prelite.formats.mlir.text.origins import BlockOrigin, Marker, OpOrigin, Template
from prelite.formats.mlir.text.strings import quote
from prelite.formats.mlir.text.types import CONTROL, signature_text, type_text
from prelite.formats.mlir.text.value_names import ValueNames
from prelite_passes.ir import Block, Location, Node, Tensor, Type
from prelite_passes.ir.calls import callee_name
from prelite_passes.ir.module import Library
from prelite_passes.ir.traversal import in_execution_order

_CONTROL = CONTROL.spelling
_NO_ORIGIN = OpOrigin("", "")
_BRANCHES = {"cf.br": 1, "cf.cond_br": 2}
_IMPLICIT = {names.FUNCTION: names.RETURN, names.ISLAND: names.YIELD, names.GRAPH: names.FETCH}


class OpPrinter(ABC):
    def __init__(self, options: PrintOptions, names_as_attributes: bool) -> None:
        self.options = options
        self.lines: list[str] = []
        self.values = ValueNames()
        self.attributes = AttributePrinter(options.elide_larger)
        self.callees = Library()
        self._node_attributes = NodeAttributes(
            self.attributes, names_as_attributes, options.names_as_locations
        )
        self._has_locations = (
            options.debug_info or options.names_as_locations or options.places_as_locations
        )
        self._names_are_attributes = names_as_attributes
        self._blocks: Sequence[Block] = ()

    @abstractmethod
    def symbol(self, node: Node, indent: str) -> None:
        """Print a module, or a function inside a nested module."""

    def loc(self, loc: Loc | None, location: Location | None = None) -> str:
        if not self.options.debug_info:
            return ""
        if loc:
            return f" loc({loc.expanded()})"
        if location:
            return f" loc({quote(location.file)}:{location.line}:{location.column})"
        return " loc(unknown)"

    def _node_loc(self, node: Node, loc: Loc | None) -> str:
        if self.options.places_as_locations:
            return f" loc({quote(str(node.location))})" if node.location else ""
        if node.name and self.options.names_as_locations:
            return f" loc({quote(node.name)})"
        is_renamed = node.name != (loc.table.name_in(loc.text) if loc else "")
        if node.name and is_renamed and not self._names_are_attributes:
            return f" loc({quote(node.name)})"
        return self.loc(loc, node.location)

    def parameters(self, block: Block) -> list[tuple[Operand, str]]:
        """Each argument with its location."""
        parameters = []
        for value in block.arguments:
            origin = value.node.origin if isinstance(value.node.origin, OpOrigin) else _NO_ORIGIN
            loc = self.loc(origin.loc, value.node.location)
            parameters.append((self.values.argument(value), loc))
        return parameters

    def region(
        self,
        blocks: Sequence[Block],
        owner: str,
        indent: str,
        returns: list[str] | None = None,
        is_declared: bool = False,
    ) -> list[Operand]:
        """Print the blocks between a region's braces, and give the last one's results."""
        outer, self._blocks = self._blocks, blocks
        if len(blocks) > 1:  # A block may use what a later one defines.
            for block in blocks:
                self.values.reserve(block)
        results: list[Operand] = []
        for index, block in enumerate(blocks):
            is_empty = not block.nodes and not _terminator(block, owner)
            if index or ((block.arguments or is_empty) and not is_declared):
                listed = ", ".join(f"{n}: {t}{loc}" for (n, t), loc in self.parameters(block))
                self.lines.append(f"{indent}^bb{index}{listed and f'({listed})'}:")
            results = self._block(block, owner, indent + "  ", returns)
        self._blocks = outer
        return results

    def _block(
        self, block: Block, owner: str, indent: str, returns: list[str] | None
    ) -> list[Operand]:
        if block.ordered or owner in (names.GRAPH, names.MODULE):
            results = self._contents(block, indent, owner == names.GRAPH, returns)
        else:
            results = self._as_graph(block, indent, returns)
        if terminator := _terminator(block, owner):
            tokens = self.values.tokens(block.control_results) if owner == names.GRAPH else []
            self._terminate(terminator, results + tokens, indent)
        return results

    def _contents(
        self, block: Block, indent: str, in_graph: bool, returns: list[str] | None
    ) -> list[Operand]:
        for node in in_execution_order(block) if in_graph else block.nodes:
            self.node(node, indent, in_graph)
        return self._cast(self.values.operands(block.results), returns, indent, in_graph)

    def _as_graph(self, block: Block, indent: str, returns: list[str] | None) -> list[Operand]:
        graph = isinstance(block.origin, BlockOrigin) and block.origin.graph
        graph = graph or Marker(names.GRAPH)
        head, results = self.values.fresh(len(block.results))
        self._open(graph, head, [], indent)
        fetched = self._contents(block, indent + "  ", True, returns)
        tokens = self.values.tokens(block.control_results)
        self._terminate(graph.terminator or Marker(names.FETCH), fetched + tokens, indent + "  ")
        types = [type for _, type in fetched]
        self._close(self.attributes.dictionary(graph.attrs), [], types, self._loc(graph), indent)
        return list(zip(results, types, strict=True))

    def _loc(self, marker: Marker) -> str:
        return self.loc(marker.loc, marker.location)

    def _open(self, marker: Marker, head: str, inputs: list[Operand], indent: str) -> None:
        listed = names_text(inputs)
        if self.options.generic:
            self.lines.append(f'{indent}{head}"{marker.name}"({listed}) ({{')
        else:
            self.lines.append(f"{indent}{head}{marker.name}{listed and f'({listed})'} {{")

    def _close(
        self, attrs: str, inputs: list[Operand], types: list[str], loc: str, indent: str
    ) -> None:
        if self.options.generic:
            signature = signature_text([type for _, type in inputs], types)
            self.lines.append(f"{indent}}}){attrs} : {signature}{loc}")
        else:
            self.lines.append(f"{indent}}}{attrs}{loc}")

    def _terminate(
        self, marker: Marker, operands: list[Operand], indent: str, loc: str = ""
    ) -> None:
        name, attrs = marker.name, self.attributes.dictionary(marker.attrs)
        listed = f" {typed_text(operands)}" if operands else ""
        if self.options.generic or name == "tf.Yield" or (attrs and name == "tf_device.return"):
            signature = signature_text([type for _, type in operands], [])
            text = f'"{name}"({names_text(operands)}){attrs} : {signature}'
        else:
            text = f"return{attrs}{listed}" if name == names.RETURN else f"{name}{listed}{attrs}"
        self.lines.append(f"{indent}{text}{loc or self._loc(marker)}")

    def _cast(
        self, operands: list[Operand], types: Sequence[str] | None, indent: str, in_graph: bool
    ) -> list[Operand]:
        """Insert a cast for each operand whose type is not the wanted one.

        Passes refine shapes freely, but some of MLIR's ops want their types exactly.
        """
        if types is None or len(types) != len(operands):
            return operands
        cast = []
        for operand, type in zip(operands, types, strict=True):
            if operand[1] != type and operand[1].startswith("tensor") and type.startswith("tensor"):
                source = Node("", types=[Type(spelling=operand[1])]).output
                self.values.known[source] = operand
                node = Node("Cast", "", [source], [Type(spelling=type)])
                self.node(node, indent, in_graph, [type])
                operand = self.values.known[node.output]
            cast.append(operand)
        return cast

    def node(self, node: Node, indent: str, in_graph: bool, types: list[str] | None = None) -> None:
        origin = node.origin if isinstance(node.origin, OpOrigin) else _NO_ORIGIN
        if origin.op == node.op:
            name = origin.name
        else:
            name, origin = names.mlir_name(node.op, in_graph), OpOrigin("", "", origin.loc)
        inputs = self.values.operands(node.inputs, node)
        tokens = self.values.tokens(node.controls, node) if in_graph and node.controls else []
        loc = self._node_loc(node, origin.loc) if self._has_locations else ""
        if name.startswith("tf.") and not origin.template:
            if types is None:
                types = [type_text(value.type) for value in node.outputs]
        elif name in (names.MODULE, names.FUNCTION):
            self.symbol(node, indent)
            return
        else:
            wanted, types = self._exact_types(node, name, origin)
            inputs = self._cast(inputs, wanted, indent, in_graph)
            if not in_graph or (name.startswith("tf_executor.") and name != names.GRAPH):
                has_token = in_graph and name != names.SINK
                head = self.values.define(node, types, has_token)
                types = [*types, _CONTROL] if has_token else types
                self._op(node, name, origin, indent, head, inputs + tokens, types, loc)
                return
        if not in_graph:
            head = self.values.define(node, types, False)
            self._generic(node, name, origin, indent, head, inputs, types, loc)
        elif self.options.generic or origin.island or _needs_own_line(name, origin):
            self._in_island(node, name, origin, indent, inputs, tokens, types, loc)
        else:
            head = self.values.define(node, types, True)
            awaited = f"({names_text(tokens)})" if tokens else ""
            head = f"{head}{names.ISLAND}{awaited} wraps "
            self._generic(node, name, origin, indent, head, inputs, types, loc)

    def _exact_types(
        self, node: Node, name: str, origin: OpOrigin
    ) -> tuple[Sequence[str] | None, list[str]]:
        """What the op demands of its operands, and the types of its results."""
        if template := _template(node, origin):
            stated = zip(template.outputs, node.outputs, strict=True)
            return template.inputs, [text or value.type.spelling for text, value in stated]
        types = [type_text(value.type) for value in node.outputs]
        if name == names.CALL and (callee := self.callees.get(callee_name(node) or "")):
            if len(callee.results) == len(types):
                types = [type_text(result.type) for result in callee.results]
            return [type_text(value.type) for value in callee.arguments], types
        if name == "arith.constant" and len(types) == 1:
            value = node.attrs.get("value")
            if isinstance(value, Tensor) and value.shape != node.output.type.shape:
                return None, [type_text(Type(value.dtype, value.shape))]
        if origin.successors and _BRANCHES.get(name) == len(origin.successors):
            passed = [v for index in origin.successors for v in self._blocks[index].arguments]
            return ["i1"] * (_BRANCHES[name] - 1) + [type_text(v.type) for v in passed], types
        return None, types

    def _in_island(
        self,
        node: Node,
        name: str,
        origin: OpOrigin,
        indent: str,
        inputs: list[Operand],
        tokens: list[Operand],
        types: list[str],
        loc: str,
    ) -> None:
        island = origin.island or Marker(names.ISLAND)
        # One location on all three ops is how the long form says `wraps`.
        shared = "" if origin.island or not self.options.generic else loc or " loc(unknown)"
        self._open(island, self.values.define(node, types, True), tokens, indent)
        head, inner = self.values.fresh(len(types))
        self._op(node, name, origin, indent + "  ", head, inputs, types, shared or loc)
        results = list(zip(inner, types, strict=True))
        self._terminate(island.terminator or Marker(names.YIELD), results, indent + "  ", shared)
        self._close("", tokens, [*types, _CONTROL], shared or self._loc(island), indent)

    def _op(
        self,
        node: Node,
        name: str,
        origin: OpOrigin,
        indent: str,
        head: str,
        inputs: list[Operand],
        types: list[str],
        loc: str,
    ) -> None:
        if name in (names.GRAPH, names.ISLAND):
            self._open(Marker(name), head, inputs, indent)
            self.region(node.regions[0], name, indent, types[: len(node.outputs)])
            attrs = braces(list(self._node_attributes.entries(node, name).values()))
            self._close(attrs, inputs, types, loc, indent)
        elif text := self._custom(node, name, origin, inputs, types):
            self.lines.append(f"{indent}{head}{text}{loc}")
        else:
            self._generic(node, name, origin, indent, head, inputs, types, loc)

    def _custom(
        self, node: Node, name: str, origin: OpOrigin, inputs: list[Operand], types: list[str]
    ) -> str | None:
        template = _template(node, origin)
        if template and not (template.is_understood and self.options.generic):
            uses = [*(inputs[index][0] for index in template.order), ""]
            pieces = [self.attributes.carry(piece, template.blobs) for piece in template.pieces]
            return name + "".join(a + b for a, b in zip(pieces, uses, strict=True))
        if self.options.generic or node.regions or name.startswith("tf."):
            return None
        entries = self._node_attributes.entries(node, name)
        if origin.successors is None:
            return custom_form(name, inputs, types, entries)
        targets = [(index, len(self._blocks[index].arguments)) for index in origin.successors]
        entries.pop("operandSegmentSizes", None)
        passed = len(inputs) - len(targets) + 1
        if _BRANCHES.get(name) != len(targets) or passed != sum(count for _, count in targets):
            return None
        return f"{name} {branch_form(inputs, targets)}{braces(list(entries.values()))}"

    def _generic(
        self,
        node: Node,
        name: str,
        origin: OpOrigin,
        indent: str,
        head: str,
        inputs: list[Operand],
        types: list[str],
        loc: str,
    ) -> None:
        properties, attrs = self._node_attributes.generic(node, name)
        quoted = f'"{name}"' if name.replace(".", "_").isidentifier() else quote(name)
        line = f"{indent}{head}{quoted}({', '.join([operand[0] for operand in inputs])})"
        if origin.successors:
            line += f"[{', '.join(f'^bb{index}' for index in origin.successors)}]"
        line += properties
        if node.regions:
            for position, blocks in enumerate(node.regions):
                self.lines.append(f"{indent}}}, {{" if position else f"{line} ({{")
                self.region(blocks, name, indent)
            line = f"{indent}}})"
        signature = signature_text([operand[1] for operand in inputs], types)
        self.lines.append(f"{line}{attrs} : {signature}{loc}")


def _template(node: Node, origin: OpOrigin) -> Template | None:
    """The text that the op was read from, while that still describes it."""
    if (template := origin.template) is None or not template.is_understood:
        return template
    source = node.attrs.source
    if node.attrs.edited_keys() or not isinstance(source, Dictionary):
        return None
    fits = (len(node.inputs), len(node.outputs)) == (len(template.inputs), len(template.outputs))
    return template if fits and not source.fields and not node.device else None


def _needs_own_line(name: str, origin: OpOrigin) -> bool:
    """Whether the op cannot follow `wraps`, which takes only the generic form."""
    return name == names.GRAPH or bool(origin.template and not origin.template.is_understood)


def _terminator(block: Block, owner: str) -> Marker | None:
    if owner == names.MODULE:
        return None
    origin = block.origin if isinstance(block.origin, BlockOrigin) else None
    read = origin.terminator if origin else None
    if origin and not read and not block.results and owner not in (names.GRAPH, names.ISLAND):
        return None  # It ends in a branch, or needs no terminator.
    name = _IMPLICIT.get(owner)
    if read and (read.name == name if name else read.name in ("tf.Yield", "tf_device.return")):
        return read
    return Marker(name or ("tf_device.return" if owner.startswith("tf_device.") else "tf.Yield"))
