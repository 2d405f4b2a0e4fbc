"""`func.func` and `module`, in both forms."""

from typing import Any

from prelite.formats.mlir.text.attribute_parser import Entries, decode, read_entries
from prelite.formats.mlir.text.dictionary import Dictionary, without_prefix
from prelite.formats.mlir.text.executor_syntax import marker_of
from prelite.formats.mlir.text.op_names import GRAPH
from prelite.formats.mlir.text.origins import BlockOrigin, FunctionOrigin
from prelite.formats.mlir.text.scanner import Scanner
from prelite.formats.mlir.text.strings import quote
from prelite.formats.mlir.text.syntax import VALUE_NAME, Op, Parameter, Syntax
from prelite.formats.mlir.text.types import read_signature, read_type
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Attributes, Block, Function, Result, Type
from prelite_passes.ir.graph import argument

_VISIBILITIES = ("public", "private", "nested")


def module(syntax: Syntax, op: Op) -> None:
    if syntax.scanner.sees("@"):
        op.set("sym_name", quote(syntax.scanner.symbol()))
    if syntax.scanner.accept_word("attributes"):
        read_entries(syntax.scanner, op.entries)
    op.regions = [syntax.region(op) or [Block(ordered=True)]]


def function(syntax: Syntax, op: Op) -> None:
    scanner = syntax.scanner

    def attributes() -> Attributes:
        return _attributes(syntax, op, read_entries(scanner, {}) if scanner.sees("{") else {})

    def parameter() -> Parameter:
        start = scanner.position
        if name := scanner.match(VALUE_NAME):
            scanner.expect(":")
        type, attrs = read_type(scanner), attributes()
        value = syntax.argument(type)
        value.node.attrs = attrs
        return Parameter(name[0] if name else "", value, start)

    def result() -> Result:
        return Result("", read_type(scanner), attrs=attributes())

    if visibility := next(filter(scanner.accept_word, _VISIBILITIES), ""):
        op.set("sym_visibility", quote(visibility))
    name = scanner.symbol()
    parameters = scanner.enclosed("(", parameter)
    results = []
    if scanner.accept("->"):
        enclosed = scanner.sees("(")
        results = scanner.enclosed("(", result) if enclosed else [Result("", read_type(scanner))]
    if scanner.accept_word("attributes"):
        read_entries(scanner, op.entries)
    declared = [Block([each.value for each in parameters], ordered=True)]
    has_body = scanner.sees("{") and not scanner.sees("{-#")
    op.function = Function(name, declared, results, is_declaration=not has_body)
    if has_body:
        named = [each for each in parameters if each.name]
        if not (blocks := syntax.region(op, named)):
            raise scanner.error("a function's body may not be empty", op.start)
        _set_body(scanner, op, op.function, blocks)


def finish_function(syntax: Syntax, op: Op) -> Function:
    function = op.function or _from_generic(syntax, op)
    visibility = op.entries.pop("sym_visibility", None)
    origin = FunctionOrigin(visibility.text.strip('"') if visibility else "", op.loc)
    if origin.visibility not in ("", *_VISIBILITIES):
        raise syntax.scanner.error("a function is public, private or nested", op.start)
    function.public = origin.visibility in ("", "public")
    function.attrs = _attributes(syntax, op, op.entries)
    function.origin, function.location = origin, op.location
    _name_ports(function)
    if len(function.blocks) == 1:
        function.blocks = [_flattened(function.body)]
    return function


def _attributes(syntax: Syntax, op: Op, entries: Entries) -> Attributes:
    return Attributes(None, Dictionary(without_prefix(entries), syntax.blobs, op.location))


def _from_generic(syntax: Syntax, op: Op) -> Function:
    def part(key: str) -> str:
        return op.entries.pop(key).text if key in op.entries else ""

    def dictionaries(key: str, count: int) -> list[Attributes]:
        scanner = Scanner(part(key) or f"[{', '.join(['{}'] * count)}]")
        found = scanner.enclosed("[", lambda: read_entries(scanner, {}))
        if len(found) != count:
            raise PreliteError(f"'{key}' does not fit its type")
        return [_attributes(syntax, op, entries) for entries in found]

    try:
        name = decode(part("sym_name"), {}, "")
        if not isinstance(name, str) or "function_type" not in op.entries or len(op.regions) != 1:
            raise PreliteError("it needs 'sym_name', 'function_type' and one region")
        inputs, outputs = read_signature(Scanner(part("function_type")))
        argument_attrs = dictionaries("arg_attrs", len(inputs))
        result_attrs = dictionaries("res_attrs", len(outputs))
    except PreliteError as error:
        raise syntax.scanner.error(f"malformed function: {error.message}", op.start) from None
    results = [Result("", t, attrs=attrs) for t, attrs in zip(outputs, result_attrs, strict=True)]
    declared = Block([argument("", type) for type in inputs], ordered=True)
    function = Function(name, [declared], results, is_declaration=not op.regions[0])
    if op.regions[0]:
        _set_body(syntax.scanner, op, function, op.regions[0])
    for value, attrs in zip(function.arguments, argument_attrs, strict=True):
        value.node.attrs = attrs
    return function


def _set_body(scanner: Scanner, op: Op, function: Function, blocks: list[Block]) -> None:
    def text(types: list[Type]) -> str:
        return f"({', '.join(type.spelling for type in types)})"

    declared, taken = ([v.type for v in b.arguments] for b in (function.body, blocks[0]))
    if declared != taken:
        message = f"'{function.name}' takes {text(declared)}, but its body takes {text(taken)}"
        raise scanner.error(message, op.start)
    declared = [result.type for result in function.results]
    for block in blocks:
        if (terminator := block.origin.terminator) is None:
            # An op of a dialect that we do not know may be a terminator.
            if not block.nodes or block.nodes[-1].origin.name.startswith(("tf.", "tf_", "arith.")):
                raise scanner.error(f"a block of '{function.name}' ends with no return", op.start)
        elif (returned := [value.type for value in block.results]) != declared:
            raise scanner.error_at(
                f"this returns {text(returned)}, but '{function.name}' declares {text(declared)}",
                terminator.location,
            )
    function.blocks = blocks


def _name_ports(function: Function) -> None:
    entry = function.attrs.get("entry_function")
    ports: list[tuple[str, list[Any]]] = [
        ("inputs", [value.node for value in function.arguments]),
        ("outputs", function.results),
    ]
    for key, holders in ports:
        listed = entry.get(key) if isinstance(entry, dict) else None
        names = listed.split(",") if isinstance(listed, str) else []
        for position, holder in enumerate(holders):
            path = holder.attrs.get("tf_saved_model.index_path")
            steps = [s for s in path if isinstance(s, str)] if isinstance(path, tuple) else []
            holder.name = (steps[-1:] or names[position : position + 1] or [""])[0].strip()


def _flattened(body: Block) -> Block:
    """Return the graph's block if the body is only a `tf_executor.graph`, or else the body."""
    if len(body.nodes) != 1 or (graph := body.nodes[0]).op != GRAPH:
        return body
    if body.results != graph.outputs or graph.inputs or graph.device or graph.name:
        return body
    inner = graph.regions[0][0]
    origin = BlockOrigin(body.origin.terminator, marker_of(graph, inner))
    return Block(body.arguments, inner.nodes, inner.results, inner.control_results, False, origin)
