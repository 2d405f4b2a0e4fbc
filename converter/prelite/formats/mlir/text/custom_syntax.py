"""The custom syntax of `func`, `cf`, `arith`, `tf_device` and `stablehlo.while`."""

import re
from collections.abc import Callable

from prelite.formats.mlir.text.attribute_parser import read_attribute
from prelite.formats.mlir.text.executor_syntax import EXECUTOR_SYNTAX, terminator
from prelite.formats.mlir.text.function_syntax import function, module
from prelite.formats.mlir.text.op_names import CALL, FUNCTION, MODULE, RETURN
from prelite.formats.mlir.text.origins import BlockOrigin, Marker
from prelite.formats.mlir.text.scanner import NAME, Scanner
from prelite.formats.mlir.text.scope import Use, read_use, read_uses
from prelite.formats.mlir.text.strings import name_of, name_text
from prelite.formats.mlir.text.syntax import VALUE_NAME, Op, Parameter, Syntax
from prelite.formats.mlir.text.types import (
    parse_type,
    read_signature,
    read_type,
    read_types,
    signature_text,
    tensor_text,
)
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Block, Type

Form = Callable[[Syntax, Op], None]

SAME_TYPE_OPS = frozenset(
    f"arith.{name}"
    for name in (
        *("addf", "subf", "mulf", "divf", "remf", "negf", "maximumf", "minimumf", "maxnumf"),
        *("minnumf", "addi", "subi", "muli", "divsi", "divui", "remsi", "remui", "ceildivsi"),
        *("ceildivui", "floordivsi", "andi", "ori", "xori", "shli", "shrsi", "shrui", "maxsi"),
        *("maxui", "minsi", "minui"),
    )
)
_CASTS = (
    *("extf", "extsi", "extui", "truncf", "trunci", "fptosi", "fptoui", "sitofp", "uitofp"),
    *("bitcast", "index_cast", "index_castui"),
)
_PREDICATES = {
    "arith.cmpi": ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"),
    "arith.cmpf": (
        *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
        *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
    ),
}
_FLAGS = {"fastmath": "fastmath", "overflow": "overflowFlags"}
_ROUNDING = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")
_BIT = parse_type("i1")


def _as_written(form: Form) -> Form:
    def read(syntax: Syntax, op: Op) -> None:
        start = syntax.scanner.end
        form(syntax, op)
        syntax.keep_text(op, start)

    return read


def _symbol(scanner: Scanner) -> str:
    return f"@{name_text(scanner.symbol())}"


def _colon(syntax: Syntax, op: Op) -> Scanner:
    """Read the flags and attributes that stand before the types, and then the colon."""
    scanner = syntax.scanner
    for word, key in _FLAGS.items():
        start = scanner.position
        if scanner.accept_word(word):
            scanner.enclosed("<", lambda: scanner.take(NAME, "a flag"))
            op.set(key, f"#arith.{word}{scanner.since(start).removeprefix(word).lstrip()}")
    syntax.attributes(op)
    scanner.expect(":")
    return scanner


def _arguments(syntax: Syntax, op: Op, callee: Use | None = None) -> None:
    uses = syntax.scanner.enclosed("(", lambda: read_use(syntax.scanner))
    inputs, op.types = read_signature(_colon(syntax, op))
    if callee:
        text = signature_text([t.spelling for t in inputs], [t.spelling for t in op.types])
        syntax.operands(op, [callee], [Type(spelling=text)])
    syntax.operands(op, uses, inputs)


def _call(syntax: Syntax, op: Op) -> None:
    op.set("callee", _symbol(syntax.scanner))
    _arguments(syntax, op)


def _call_indirect(syntax: Syntax, op: Op) -> None:
    _arguments(syntax, op, read_use(syntax.scanner))


def _function_constant(syntax: Syntax, op: Op) -> None:
    syntax.attributes(op)
    op.set("value", _symbol(syntax.scanner))
    op.types = [read_type(_colon(syntax, op))]


def constant_type(text: str) -> Type | None:
    """The type that ends an attribute's text."""
    if text in ("true", "false"):
        return _BIT
    _, colon, type = text[-1000:].rpartition(":")
    try:
        return parse_type(type) if colon else parse_type("f64" if "." in text else "i64")
    except PreliteError:
        return None


def _constant(syntax: Syntax, op: Op) -> None:
    syntax.attributes(op)
    start = syntax.scanner.position
    op.set("value", text := read_attribute(syntax.scanner))
    if (type := constant_type(text)) is None or not (":" in text or text[0] in "tf-0123456789"):
        raise syntax.scanner.error("expected a constant and its type", start)
    op.types = [type]


def _same_type(syntax: Syntax, op: Op) -> None:
    uses = read_uses(syntax.scanner)
    op.types = [read_type(_colon(syntax, op))]
    syntax.operands(op, uses, op.types * len(uses))


def _compare(syntax: Syntax, op: Op) -> None:
    word = syntax.scanner.take(NAME, "a predicate")
    if (predicate := name_of(word[0])) not in _PREDICATES[op.name]:
        raise syntax.scanner.error(f"unknown predicate '{predicate}'", word.start())
    op.set("predicate", f"{_PREDICATES[op.name].index(predicate)} : i64")
    syntax.scanner.expect(",")
    _same_type(syntax, op)
    spelling = op.types[0].spelling
    if spelling.startswith("tensor<"):
        op.types = [parse_type(tensor_text(op.types[0].shape, "i1"))]
    elif spelling.startswith("vector<"):
        op.types = [Type(spelling=f"{spelling[: spelling.rfind('x') + 1] or 'vector<'}i1>")]
    else:
        op.types = [_BIT]


def _select(syntax: Syntax, op: Op) -> None:
    uses = read_uses(syntax.scanner)
    *condition, type = read_types(_colon(syntax, op))
    syntax.operands(op, uses, [*(condition or [_BIT]), type, type])
    op.types = [type]


def _cast(syntax: Syntax, op: Op) -> None:
    uses = read_uses(syntax.scanner)
    if mode := next(filter(syntax.scanner.accept_word, _ROUNDING), None):
        op.set("roundingmode", f"{_ROUNDING.index(mode)} : i32")
    if uses:
        syntax.operands(op, uses, read_types(_colon(syntax, op)))
    syntax.scanner.expect_word("to")
    op.types = read_types(syntax.scanner)
    syntax.attributes(op)


def _destination(syntax: Syntax, op: Op) -> int:
    syntax.successor(op)
    if not syntax.scanner.accept("("):
        return 0
    uses = read_uses(syntax.scanner)
    syntax.scanner.expect(":")
    syntax.operands(op, uses, read_types(syntax.scanner))
    syntax.scanner.expect(")")
    return len(uses)


def _branch(syntax: Syntax, op: Op) -> None:
    _destination(syntax, op)
    syntax.attributes(op)


def _conditional_branch(syntax: Syntax, op: Op) -> None:
    syntax.operands(op, [read_use(syntax.scanner)], [_BIT])
    syntax.scanner.expect(",")
    taken = _destination(syntax, op)
    syntax.scanner.expect(",")
    op.set("operandSegmentSizes", f"array<i32: 1, {taken}, {_destination(syntax, op)}>")
    syntax.attributes(op)


def _assert(syntax: Syntax, op: Op) -> None:
    syntax.operands(op, [read_use(syntax.scanner)], [_BIT])
    syntax.scanner.expect(",")
    op.set("msg", syntax.scanner.string())
    syntax.attributes(op)


def _remote_run(syntax: Syntax, op: Op) -> None:
    op.set("host", syntax.scanner.string())
    _call(syntax, op)


def _send(syntax: Syntax, op: Op) -> None:
    use = read_use(syntax.scanner)
    op.set("key", syntax.scanner.string())
    op.set("dst_host", syntax.scanner.string())
    syntax.operands(op, [use], [read_type(_colon(syntax, op))])


def _receive(syntax: Syntax, op: Op) -> None:
    op.set("key", syntax.scanner.string())
    op.set("src_host", syntax.scanner.string())
    op.types = [read_type(_colon(syntax, op))]


def _replicate(syntax: Syntax, op: Op) -> None:
    scanner = syntax.scanner

    def group() -> tuple[bool, list[Use], Parameter]:
        is_packed = not scanner.sees("[")
        uses = (
            [read_use(scanner)] if is_packed else scanner.enclosed("[", lambda: read_use(scanner))
        )
        scanner.expect_word("as")
        name = scanner.take(VALUE_NAME, "a value's name")
        scanner.expect(":")
        value = syntax.argument(read_type(scanner))
        return is_packed, uses, Parameter(name[0], value, name.start())

    groups = sorted(scanner.enclosed("(", group) if scanner.sees("(") else [], key=lambda g: g[0])
    for _, uses, parameter in groups:
        syntax.operands(op, uses, [parameter.value.type] * len(uses))
    syntax.attributes(op)
    copies = op.entries["n"].text.partition(":")[0].strip() if "n" in op.entries else ""
    if not (copies.isdecimal() and len(copies) < 6):
        raise scanner.error("expected the number of replicas, as the attribute 'n'", op.start)
    packed = sum(is_packed for is_packed, _, _ in groups)
    op.set("operandSegmentSizes", f"array<i32: {len(op.operands) - packed}, {packed}>")
    blocks = syntax.region(op, [parameter for _, _, parameter in groups]) or [Block(ordered=True)]
    if not (blocks[-1].origin and blocks[-1].origin.terminator):
        blocks[-1].origin = BlockOrigin(Marker("tf_device.return"))
    op.regions = [blocks]
    op.types = [value.type for value in blocks[-1].results for _ in range(int(copies))]


def _hlo_while(syntax: Syntax, op: Op) -> None:
    """Parse a `stablehlo.while`. Both regions take the loop's values under the same names."""
    scanner = syntax.scanner

    def start() -> tuple[re.Match[str], Use]:
        name = scanner.take(VALUE_NAME, "a value's name")
        scanner.expect("=")
        return name, read_use(scanner)

    starts = scanner.enclosed("(", start)
    op.types = read_types(scanner) if scanner.accept(":") else []
    syntax.operands(op, [use for _, use in starts], op.types)
    if scanner.accept_word("attributes"):
        syntax.attributes(op)
    for word in "cond", "do":
        scanner.expect_word(word)
        parameters = [
            Parameter(name[0], syntax.argument(type), name.start())
            for (name, _), type in zip(starts, op.types, strict=True)
        ]
        op.regions.append(syntax.region(op, parameters))


CUSTOM_SYNTAX: dict[str, Form] = {
    **EXECUTOR_SYNTAX,
    **dict.fromkeys(SAME_TYPE_OPS, _as_written(_same_type)),
    **dict.fromkeys(_PREDICATES, _as_written(_compare)),
    **{f"arith.{name}": _as_written(_cast) for name in _CASTS},
    MODULE: module,
    FUNCTION: function,
    RETURN: terminator,
    CALL: _call,
    "builtin.unrealized_conversion_cast": _as_written(_cast),
    "tensor.cast": _as_written(_cast),
    "func.call_indirect": _as_written(_call_indirect),
    "func.constant": _as_written(_function_constant),
    "arith.constant": _constant,
    "arith.select": _as_written(_select),
    "cf.br": _branch,
    "cf.cond_br": _conditional_branch,
    "cf.assert": _as_written(_assert),
    **dict.fromkeys(("stablehlo.while", "mhlo.while"), _hlo_while),
    "tf_device.return": terminator,
    "tf_device.replicate": _replicate,
    "tf_device.remote_run": _as_written(_remote_run),
    "tf_device.send": _as_written(_send),
    "tf_device.receive": _as_written(_receive),
}
SHORT_NAMES = {
    name.partition(".")[2]: name for name in CUSTOM_SYNTAX if name.startswith(("builtin.", "func."))
}
"""The full names of the `builtin` and `func` ops, which may be written without their prefix."""
