"""What the reader makes of MLIR text, and what it says about bad text."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.mlir_text import CASES, EXECUTOR, FUNCTIONAL, SAVED_MODEL
from prelite.formats.mlir.text import (
    PrintOptions,
    is_elided,
    parse_type,
    print_chunks,
    print_mlir,
    read_mlir,
    resource_of,
    subtypes,
    type_text,
)
from prelite_passes.errors import PreliteError
from prelite_passes.ir import AttrRef, FunctionRef, Opaque, ShapeAttr, Tensor, Type, walk
from prelite_passes.ir.calls import named_functions
from prelite_passes.ir.types import FLOAT32, INT32, RESOURCE
from prelite_passes.ir.verifier import verify


def attribute(text, tail=""):
    module = read_mlir(f'"tf.X"() {{a = {text}}} : () -> ()\n{tail}', "m.mlir")
    return module.graph.body.nodes[0].attrs["a"]


def test_a_graph_reads_as_one_unordered_block():
    body = read_mlir(EXECUTOR, "m.mlir").functions["loop"].body
    nodes = {node.op: node for node in body.nodes}
    assert not body.ordered
    assert [len(nodes[op].outputs) for op in ("Enter", "Switch", "Merge", "NoOp")] == [1, 2, 2, 0]
    assert dict(nodes["Enter"].attrs) == {
        "T": INT32,
        "frame_name": "a/b",
        "is_constant": False,
        "parallel_iterations": 3,
    }
    assert nodes["Less"].controls == (nodes["Merge"],)
    assert (nodes["Less"].name, nodes["Less"].device) == ("while/Less", "/CPU:0")
    assert nodes["tf_executor.island"].regions[0][0].ordered
    assert (body.results, body.control_results) == (nodes["Exit"].outputs, [nodes["NoOp"]])


def test_functional_ops_take_their_graphdef_names():
    module = read_mlir(FUNCTIONAL, "m.mlir", first_line=11)
    main = module.functions["main"]
    nodes = {node.op: node for node in walk(main)}
    assert main.public and not module.functions["q f"].public
    assert main.attrs["api_implements"] == "x" and main.attrs["signature.is_stateful"] is True
    assert [value.node.name for value in main.arguments] == ["x", "p"]
    assert "is_stateless" not in nodes["StatelessIf"].attrs
    assert nodes["func.call"].attrs["f"] == FunctionRef("q f")
    assert str(nodes["func.call"].location) == "m.mlir:16:8"
    assert module.origin.dialects["func"].line == 14
    assert module.gradients == {"q f": "declared"}
    assert module.functions["declared"].is_declaration


def test_a_saved_model_has_variables_and_names():
    module = read_mlir(SAVED_MODEL, "m.mlir")
    serve = module.functions["serve"]
    assert module.variables["v"].array.tolist() == [1.5, 2.5]
    assert (serve.arguments[0].node.name, serve.results[0].name) == ("x", "y")
    assert serve.arguments[1].node.attrs["tf_saved_model.bound_input"] == FunctionRef("v")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-3 : i32", -3),
        ("0x3F800000 : f32", 1.0),
        ("0.1 : f32", float(np.float32(0.1))),
        ("1 : i1", True),
        ("unit", True),
        (r'"a\22\n\FF"', 'a"\n\udcff'),
        ("[f32, !tf_type.resource]", (FLOAT32, RESOURCE)),
        ("#tf_type.shape<?x0x2>", ShapeAttr((None, 0, 2))),
        ("#tf_type.shape<*>", ShapeAttr(None)),
        (
            '#tf_type.func<@f, {T = #tf_type.placeholder<"U">}>',
            FunctionRef("f", {"T": AttrRef("U")}),
        ),
        ('{a, "b c" = [@g]}', {"a": True, "b c": (FunctionRef("g"),)}),
        ('#foo.bar<@g, "@no">', Opaque('#foo.bar<@g, "@no">', ("g",))),
    ],
)
def test_attribute_values(text, value):
    assert attribute(text) == value and type(attribute(text)) is type(value)


@pytest.mark.parametrize(
    ("text", "elements"),
    [
        ("dense<2.> : tensor<1x2xf16>", [[2.0, 2.0]]),
        ("dense<[[1], [255]]> : tensor<2x1xi8>", [[1], [-1]]),
        ('dense<"0x0000803F00000040"> : tensor<2xf32>', [1.0, 2.0]),
        ('dense<"0x0000803F"> : tensor<2xf32>', [1.0, 1.0]),
        ('dense<"0x010001"> : tensor<3xi1>', [True, False, True]),
        ("dense<[0x7C00, -1.5]> : tensor<2xf16>", [np.inf, -1.5]),
        ("dense<(1.0,2.0)> : tensor<2xcomplex<f32>>", [1 + 2j, 1 + 2j]),
        (r'dense<["a,]\FF", ""]> : tensor<2x!tf_type.string>', [b"a,]\xff", b""]),
        ("dense<> : tensor<0xi64>", []),
        ("dense_resource<b> : tensor<2xi16>", [1, 2]),
    ],
)
def test_constants(text, elements):
    tensor = attribute(text, '{-# dialect_resources: {builtin: {b: "0x0200000001000200"}} #-}')
    assert tensor.array.tolist() == elements and not is_elided(tensor)


def test_a_constant_of_the_wrong_size_fails_when_it_is_needed():
    tensor = attribute("dense<[1, 2]> : tensor<3xi32>")
    with pytest.raises(PreliteError, match=r"m.mlir:1:1: this constant is not a tensor<3xi32>"):
        _ = tensor.array


def test_eliding_keeps_splats_and_small_constants():
    module = read_mlir('"tf.X"() {a = dense<[1, 2, 3]> : tensor<3xi32>} : () -> ()', "m.mlir")
    for key, array in {"b": np.arange(3), "c": np.ones(9), "d": np.arange(2)}.items():
        module.graph.body.nodes[0].attrs[key] = Tensor.of(array)
    attrs = (
        read_mlir(print_mlir(module, PrintOptions(elide_larger=2)), "").graph.body.nodes[0].attrs
    )
    assert [is_elided(attrs[key]) for key in "abcd"] == [True, True, False, False]
    assert attrs["a"].array is None


def test_a_large_constant_is_copied_once():
    size = 16_000_000
    text = f'"tf.X"() {{a = dense<"0x{"01" * (size // 2)}"> : tensor<{size // 2}xi8>}} : () -> ()'
    tracemalloc.start()
    try:
        printed = sum(map(len, print_chunks(read_mlir(text, "m.mlir"))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert printed > size and peak < 1.3 * size


def test_types_follow_their_fields():
    handle = resource_of(Type(FLOAT32, (2, None)))
    assert subtypes(handle) == [parse_type("tensor< 2 x ? x f32 >")]
    assert type_text(handle.with_shape(None)) == "tensor<*x!tf_type.resource<tensor<2x?xf32>>>"
    assert type_text(handle._replace(dtype=INT32)) == "tensor<i32>"
    assert parse_type("i32").dtype is None


def test_names_move_between_attributes_and_locations():
    module = read_mlir('"tf.A"() {name = "a/b"} : () -> ()\n"tf.B"() : () -> () loc("c")', "m")
    assert module.origin.names_as_attributes
    assert '"tf.B"() {name = "c"}' in print_mlir(module)
    located = print_mlir(module, PrintOptions(names_as_locations=True))
    assert '"tf.A"() : () -> () loc("a/b")' in located


def test_unknown_syntax_passes_through():
    text = """func.func @f(%x: i32) -> f32 {
      %a, %b = my.op fast [%x,
          %x] calls @g {k = "%x"} : i32
      return %b : f32
    }"""
    module = read_mlir(text, "m.mlir")
    function = module.functions["f"]
    (node,) = function.body.nodes
    assert node.inputs == function.arguments * 2 and named_functions(node.attrs) == ["g"]
    for generic in (False, True):
        printed = " ".join(print_mlir(module, PrintOptions(generic=generic)).split())
        assert '%0:2 = my.op fast [%arg0, %arg0] calls @g {k = "%x"} : i32' in printed


@pytest.mark.parametrize("text", CASES.values(), ids=CASES)
def test_line_ends_and_blanks_do_not_matter(text):
    odd = "\ufeff" + text.strip().replace("\n", "\r\n").replace("  ", "\t")
    assert print_mlir(read_mlir(odd.encode(), "m")) == print_mlir(read_mlir(text, "m"))


_USE = '"tf.X"(%a) : (i32) -> ()'
_DEEP = 50_000


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ('\n"tf.X"() {a = } : () -> ()', "2:15", "expected an attribute's value, found '}'"),
        ('"tf.X"() {a = "b} : () -> ()', "1:15", "never closed"),
        ('"tf.X"() : () -> tensor<2xf33>', "1:27", "expected a type, found 'f33'"),
        ("func.func @f() {\n", "1:17", "found the end of the input"),
        (_USE, "1:8", "undefined value '%a'"),
        (f'{_USE}\n%a = "tf.Y"() : () -> i32', "1:8", "used before its definition"),
        (f'%a = "tf.Y"() : () -> f32\n{_USE}', "2:8", "used as i32, but its type is f32"),
        ("func.func @f(%a: i1, %a: i1) {return}", "1:22", "redefinition of '%a'"),
        ("func.func private @f()\n func.func private @f()", "2:2", "redefinition of '@f'"),
        ("func.func @f() -> i1 {\n return }", "2:2", "returns (), but 'f' declares (i1)"),
        ("func.func @f() { cf.br ^no }", "1:24", "undefined block '^no'"),
        ('%a:2 = "tf.X"() : () -> i1', "1:1", "1 results, but 2 are named"),
        ('"tf.X"() : () -> () loc(#no)', "1:21", "undefined location '#no'"),
        ('"tf.X"() {a = #no} : () -> ()', "1:15", "undefined alias '#no'"),
        ('my.loop {\n "tf.X"() : () -> () }', "1:9", "generic form"),
        ('"a.b"() ({' * _DEEP, "1:650", "nested more than 64"),
        ('"a.b"() : () -> ' + "tuple<" * _DEEP, "1:401", "nested more than 64"),
        ('"a.b"() {a = ' + "[" * _DEEP, "1:78", "nested more than 64"),
        ('"a.b"() {a = #a.b' + "<" * _DEEP, "1:81", "nested more than 64"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_point_at_the_fault(text, place, message):
    with pytest.raises(PreliteError) as caught:
        read_mlir(text, "m.mlir")
    error = caught.value
    assert error.where == f"m.mlir:{place}" and message in str(error)
    line, caret = error.excerpt
    assert len(line) < 200 and caret.strip() == "^" and len(caret) <= len(line) + 1


def test_aliases_cannot_expand_without_bound():
    lines = [f'#a0 = "{"x" * 100_000}"', *(f"#a{i + 1} = [#a{i}, #a{i}]" for i in range(60))]
    with pytest.raises(PreliteError, match="expand to too much"):
        read_mlir("\n".join(lines), "m.mlir")


def test_bytecode_is_named():
    with pytest.raises(PreliteError, match="MLIR bytecode"):
        read_mlir(b"ML\xefR\x0d\x00", "m.mlirbc")


@st.composite
def mutated(draw):
    random = draw(st.randoms(use_true_random=True))
    text = random.choice(list(CASES.values()))
    for _ in range(random.choice([1, 1, 2])):
        at, source = random.randrange(len(text)), random.randrange(len(text))
        new = random.choice(["", text[source:][: random.randrange(12)], *'"%{}()<>,:#^\n0'])
        text = text[:at] + new + text[at + random.choice([0, 1, 1, 3, 10]) :]
    return text


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(mutated(), st.booleans(), st.booleans())
def test_mutated_text_survives_a_trip_or_gets_a_located_error(text, generic, debug_info):
    try:
        module = read_mlir(text, "m.mlir")
        verify(module)
    except PreliteError as error:
        assert error.where.startswith("m.mlir:")
        return
    options = PrintOptions(generic=generic, debug_info=debug_info)
    printed = print_mlir(module, options)
    assert print_mlir(read_mlir(printed, "m.mlir"), options) == printed
