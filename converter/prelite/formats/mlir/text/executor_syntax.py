"""The `tf_executor` dialect: its custom syntax, and its islands as plain nodes."""

from collections.abc import Callable

from prelite.formats.mlir.text.op_names import FETCH, GRAPH, ISLAND, SINK, SOURCE, YIELD
from prelite.formats.mlir.text.origins import BlockOrigin, Marker
from prelite.formats.mlir.text.scope import Use, read_use, read_uses
from prelite.formats.mlir.text.syntax import Op, Syntax
from prelite.formats.mlir.text.types import (
    CONTROL,
    TOKEN,
    parse_type,
    read_signature,
    read_type,
    read_types,
)
from prelite_passes.ir import Block, Node, Type

PREDICATE = parse_type("tensor<i1>")
INDEX = parse_type("tensor<i32>")
DEFAULT_PARALLEL_ITERATIONS = 10
_MAX_BRANCHES = 1 << 16

SHORT_FORMS: dict[str, Callable[[Type], tuple[list[Type], list[Type]]]] = {
    "tf_executor.Switch": lambda type: ([type, PREDICATE], [type, type]),
    "tf_executor.Merge": lambda type: ([type, type], [type, INDEX]),
    "tf_executor.Enter": lambda type: ([type], [type]),
    "tf_executor.Exit": lambda type: ([type], [type]),
    "tf_executor.LoopCond": lambda type: ([type], [type]),
    SOURCE: lambda type: ([], [type, TOKEN]),
    SINK: lambda type: ([TOKEN, type], []),
}
"""The types of operands and results that one type stands for, control tokens aside."""


def terminator(syntax: Syntax, op: Op) -> None:
    syntax.attributes(op)
    if uses := read_uses(syntax.scanner):
        syntax.scanner.expect(":")
        syntax.operands(op, uses, read_types(syntax.scanner))
    syntax.attributes(op)


def _typed(syntax: Syntax, op: Op, uses: list[Use]) -> None:
    syntax.scanner.expect(":")
    if syntax.scanner.sees("("):
        inputs, op.types = read_signature(syntax.scanner)
    else:
        inputs, outputs = SHORT_FORMS[op.name](read_type(syntax.scanner))
        op.types = outputs if op.name == SINK else [*outputs, CONTROL]
    syntax.operands(op, uses, inputs + [CONTROL] * (len(uses) - len(inputs)))
    syntax.attributes(op)


def _plain(syntax: Syntax, op: Op) -> None:
    _typed(syntax, op, read_uses(syntax.scanner))


def _sink(syntax: Syntax, op: Op) -> None:
    token = syntax.scanner.enclosed("[", lambda: read_use(syntax.scanner))
    _typed(syntax, op, token + read_uses(syntax.scanner))


def _enter(syntax: Syntax, op: Op) -> None:
    scanner = syntax.scanner
    uses = read_uses(scanner)
    scanner.expect_word("frame")
    op.set("frame_name", scanner.string())
    stated = scanner.accept_word("parallel_iterations")
    count = scanner.count() if stated else DEFAULT_PARALLEL_ITERATIONS
    op.set("parallel_iterations", f"{count} : i64")
    op.set("is_constant", "true" if scanner.accept_word("constant") else "false")
    _typed(syntax, op, uses)


def _controls(syntax: Syntax) -> list[Use]:
    scanner = syntax.scanner
    return scanner.enclosed("(", lambda: read_use(scanner)) if scanner.sees("(") else []


def _switch_n(syntax: Syntax, op: Op) -> None:
    scanner = syntax.scanner
    uses = read_uses(scanner)
    scanner.expect_word("of")
    if (count := scanner.count()) > _MAX_BRANCHES:
        raise scanner.error(f"a switch may have at most {_MAX_BRANCHES} branches", op.start)
    op.set("num_outs", f"{count} : i64")
    controls = _controls(syntax)
    scanner.expect(":")
    type = read_type(scanner)
    syntax.operands(op, uses + controls, [type, INDEX] + [CONTROL] * len(controls))
    op.types = [type] * count + [CONTROL]
    syntax.attributes(op)


def _control_trigger(syntax: Syntax, op: Op) -> None:
    uses = read_uses(syntax.scanner)
    syntax.operands(op, uses, [CONTROL] * len(uses))
    op.types = [CONTROL]
    syntax.attributes(op)


def _graph(syntax: Syntax, op: Op) -> None:
    op.regions = [syntax.region(op) or [Block(origin=BlockOrigin())]]
    op.types = [value.type for value in op.regions[0][0].results]
    syntax.attributes(op)


def _island(syntax: Syntax, op: Op) -> None:
    uses = _controls(syntax)
    syntax.operands(op, uses, [CONTROL] * len(uses))
    if syntax.scanner.accept_word("wraps"):
        node = syntax.wrapped()
        op.loc = node.origin.loc
        origin = BlockOrigin(Marker(_WRAPS))
        op.regions = [[Block([], [node], list(node.outputs), ordered=True, origin=origin)]]
    else:
        op.regions = [syntax.region(op) or [Block(ordered=True, origin=BlockOrigin())]]
    op.types = [*(value.type for value in op.regions[0][0].results), CONTROL]
    syntax.attributes(op)


_WRAPS = "wraps"

EXECUTOR_SYNTAX: dict[str, Callable[[Syntax, Op], None]] = {
    **dict.fromkeys(SHORT_FORMS, _plain),
    GRAPH: _graph,
    ISLAND: _island,
    FETCH: terminator,
    YIELD: terminator,
    SINK: _sink,
    "tf_executor.Enter": _enter,
    "tf_executor._SwitchN": _switch_n,
    "tf_executor.ControlTrigger": _control_trigger,
}


def check_region(syntax: Syntax, op: Op) -> None:
    """Check that a graph or an island has one block, whose results are the op's own."""
    if not op.has_one_plain_block:
        raise syntax.scanner.error(f"'{op.name}' needs one block with no arguments", op.start)
    types = [value.type for value in op.regions[0][0].results]
    if op.types != (types if op.name == GRAPH else [*types, CONTROL]):
        raise syntax.scanner.error(f"the results of '{op.name}' are not its block's", op.start)


def marker_of(node: Node, block: Block) -> Marker:
    return Marker(node.op, node.attrs, node.origin.loc, node.location, block.origin.terminator)


def sole_op(island: Node) -> Node | None:
    """The one op of an island that does nothing but pass its results on."""
    block = island.regions[0][0]
    if len(block.nodes) != 1 or block.results != (node := block.nodes[0]).outputs:
        return None
    end = block.origin.terminator or Marker(YIELD)
    if island.attrs or island.name or island.device or island.inputs or end.attrs:
        return None
    if node.origin.name.startswith("tf_executor."):
        return None
    # MLIR prints `wraps` only where the three ops have one location.
    loc = node.origin.loc
    if end.name != _WRAPS and not (loc and loc == island.origin.loc == end.loc):
        node.origin = node.origin._replace(island=marker_of(island, block))
    node.controls = island.controls
    return node
