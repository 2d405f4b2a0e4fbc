"""Parsing ops, blocks and regions."""

import re
from collections.abc import Sequence

from prelite.formats.mlir.text import op_names as names
from prelite.formats.mlir.text.attribute_parser import read_entries
from prelite.formats.mlir.text.custom_syntax import CUSTOM_SYNTAX, SHORT_NAMES
from prelite.formats.mlir.text.executor_syntax import check_region, sole_op
from prelite.formats.mlir.text.function_syntax import finish_function
from prelite.formats.mlir.text.nodes import describe
from prelite.formats.mlir.text.one_liners import OneLiners
from prelite.formats.mlir.text.origins import BlockOrigin, Marker, MlirOrigin, OpOrigin
from prelite.formats.mlir.text.scanner import WORD, Scanner
from prelite.formats.mlir.text.scope import Region, Scope, read_use
from prelite.formats.mlir.text.strings import SUFFIX, symbols_in, unquote
from prelite.formats.mlir.text.syntax import LABEL, VALUE_NAME, Op, Parameter, Syntax
from prelite.formats.mlir.text.types import CONTROL, read_signature, read_type
from prelite.formats.mlir.text.unknown_syntax import unknown
from prelite_passes.ir import Attributes, Block, Node, Opaque, Value

_RESULT = re.compile(rf"(%{SUFFIX})(?:\s*:\s*([1-9][0-9]{{0,4}}))?")
_OWN_TERMINATOR = {
    names.FUNCTION: names.RETURN,
    names.GRAPH: names.FETCH,
    names.ISLAND: names.YIELD,
}
_OWNER = {terminator: owner for owner, terminator in _OWN_TERMINATOR.items()}


class Parser(Syntax):
    def __init__(self, scanner: Scanner) -> None:
        super().__init__(scanner)
        self.origin = MlirOrigin()
        self.located: list[Node] = []
        """The nodes whose name may be in a location that is defined further down."""
        self._one_liners = OneLiners(self, self.origin, self.located)

    def region(self, op: Op, parameters: Sequence[Parameter] = ()) -> list[Block]:
        scanner, outer = self.scanner, self.scope
        if op.name in (names.FUNCTION, names.MODULE):
            self.scope = Scope(scanner)
        region = Region(op.name)
        self.scope.regions.append(region)
        with scanner.nested():
            scanner.expect("{")
            if parameters or not scanner.sees(("^", "}")):
                self._block(region, parameters)
            while label := scanner.match(LABEL):
                if label[0] in region.labels:
                    raise scanner.error(f"redefinition of '{label[0]}'", label.start())
                region.labels[label[0]] = len(region.blocks)
                declared = scanner.enclosed("(", self._parameter) if scanner.sees("(") else []
                scanner.expect(":")
                self._block(region, declared)
            scanner.expect("}")
        self.scope.close_region()
        self.scope = outer
        return region.blocks

    def _parameter(self) -> Parameter:
        name = self.scanner.take(VALUE_NAME, "an argument such as %arg0")
        self.scanner.expect(":")
        return Parameter(name[0], self.argument(read_type(self.scanner)), name.start())

    def _block(self, region: Region, parameters: Sequence[Parameter]) -> None:
        block = Block(ordered=region.owner != names.GRAPH, origin=BlockOrigin())
        region.blocks.append(block)
        for name, value, start in parameters:
            self.scope.define(name, values := [value], start)
            block.arguments += values
        while block.origin.terminator is None:
            self._one_liners.read(block)
            if self.scanner.sees(("}", "^")) or self.scanner.at_end:
                return
            self.operation(block)
        if not self.scanner.sees(("}", "^")):
            raise self.scanner.expected(f"'}}' after '{block.origin.terminator.name}'")

    def operation(self, block: Block) -> None:
        scanner = self.scanner
        results = []
        if scanner.sees("%"):
            results = scanner.separated(lambda: scanner.take(_RESULT, "a result such as %0"))
            scanner.expect("=")
        counts = [int(result[2] or 1) for result in results]
        op = self._op(sum(counts))
        if results and op.result_count != len(op.types):
            message = f"'{op.name}' has {len(op.types)} results, but {op.result_count} are named"
            raise scanner.error(message, results[0].start())
        in_graph = not block.ordered
        if op.name in names.TERMINATORS:
            self._terminate(block, op)
            return
        if in_graph != (op.name.startswith("tf_executor.") and op.name != names.GRAPH):
            place = "stand in an island" if in_graph else f"stand directly in a {names.GRAPH}"
            raise scanner.error(f"'{op.name}' must {place}", op.start)
        node = self._node(op, in_graph)
        if op.name == names.ISLAND:
            node = sole_op(node) or node
        block.nodes.append(node)
        # A control token is a value only here, so that its uses can find the node.
        values = [*node.outputs, Value(node, len(node.outputs), CONTROL)]
        start = 0
        for result, count in zip(results, counts, strict=True):
            self.scope.define(result[1], values[start : start + count], result.start())
            start += count

    def wrapped(self) -> Node:
        if not self.scanner.sees('"'):
            raise self.scanner.expected("an op in generic form")
        op = self._op(0)
        if op.name in names.TERMINATORS or op.name.startswith("tf_executor."):
            raise self.scanner.error(f"an island cannot wrap '{op.name}'", op.start)
        return self._node(op, in_graph=False)

    def _op(self, result_count: int) -> Op:
        scanner = self.scanner
        start = scanner.position
        if is_generic := scanner.sees('"'):
            name = unquote(scanner.string())
            if "." not in name:
                raise scanner.error('an op\'s name needs a dialect, as in "tf.AddV2"', start)
        else:
            name = scanner.take(WORD, "an op")[0]
            name = SHORT_NAMES.get(name, name)
        op = Op(name, start, scanner.location(start), result_count)
        self.origin.dialects.setdefault(name.partition(".")[0], op.location)
        if is_generic:
            self._generic(op)
        else:
            CUSTOM_SYNTAX.get(name, unknown)(self, op)
        op.loc = self.loc() or op.loc
        return op

    def _generic(self, op: Op) -> None:
        scanner = self.scanner
        uses = scanner.enclosed("(", lambda: read_use(scanner))
        if scanner.sees("["):
            scanner.enclosed("[", lambda: self.successor(op))
        if scanner.accept("<"):
            read_entries(scanner, op.entries, is_property=True)
            scanner.expect(">")
        if scanner.sees("("):
            op.regions = scanner.enclosed("(", lambda: self.region(op))
        self.attributes(op)
        scanner.expect(":")
        inputs, op.types = read_signature(scanner)
        self.operands(op, uses, inputs)

    def _split_controls(self, op: Op, in_graph: bool) -> tuple[list[Value], list[Node]]:
        inputs, controls = [], []
        for use, value in zip(op.uses, op.operands, strict=True):
            if value.type == CONTROL and in_graph:
                if not value.node.op:
                    raise self.scanner.error(f"undefined value '{use.name}'", use.start)
                controls.append(value.node)
            elif value.index < len(value.node.outputs):
                inputs.append(value)
            else:
                raise self.scanner.error(f"'{op.name}' cannot take a control token", use.start)
        return inputs, controls

    def _terminate(self, block: Block, op: Op) -> None:
        owner = self.scope.regions[-1].owner
        fits = (
            _OWN_TERMINATOR.get(owner, op.name) == op.name and _OWNER.get(op.name, owner) == owner
        )
        if not fits or owner == names.MODULE:
            raise self.scanner.error(f"'{op.name}' cannot end a block of '{owner}'", op.start)
        if op.types or op.regions or op.successors is not None:
            raise self.scanner.error(f"'{op.name}' takes only operands", op.start)
        block.results, block.control_results = self._split_controls(op, not block.ordered)
        attrs = Attributes(None, describe(op.name, op.entries, self.blobs, op.location).source)
        block.origin = BlockOrigin(Marker(op.name, attrs, op.loc, op.location))

    def _node(self, op: Op, in_graph: bool) -> Node:
        if op.name in (names.FUNCTION, names.MODULE) and (op.operands or op.types):
            raise self.scanner.error(f"'{op.name}' has no operands or results", op.start)
        if op.name == names.FUNCTION:
            function = finish_function(self, op)
            origin = OpOrigin(op.name, op.name, function=function)
            node = Node(op.name, origin=origin, location=op.location)
            node.regions = [function.blocks]
            return node
        if op.name in (names.GRAPH, names.ISLAND):
            check_region(self, op)
        elif op.name == names.MODULE and not op.has_one_plain_block:
            raise self.scanner.error("a module needs one block with no arguments", op.start)
        inputs, controls = self._split_controls(op, in_graph)
        types = op.types
        if in_graph and op.name != names.SINK:
            if types[-1:] != [CONTROL]:
                raise self.scanner.error(f"'{op.name}' must give a control token last", op.start)
            types = types[:-1]
        origin, source, name, device = describe(op.name, op.entries, self.blobs, op.location)
        origin = origin._replace(loc=op.loc, successors=op.successors, template=op.template)
        attrs = Attributes(None, source)
        if op.template and not op.template.is_understood:
            # Passes must neither take it for an op that they know nor drop what it names.
            origin = origin._replace(op=op.name)
            text = "%".join(op.template.pieces)
            attrs["syntax"] = Opaque(text, symbols_in(text))
        node = Node(origin.op, name, inputs, types, attrs, device, origin, op.location)
        node.controls, node.regions = tuple(controls), op.regions or ()
        if name:
            self.origin.names_as_attributes = True
        elif op.loc and op.name not in (names.GRAPH, names.ISLAND, names.MODULE):
            self.located.append(node)
        return node
