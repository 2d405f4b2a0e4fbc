"""A short run of the fuzzer, and what longer runs have found."""

import re
from pathlib import Path

import pytest

from fixtures import fuzz, fuzz_targets
from fixtures.fuzz_targets import Target, check_model
from prelite.formats import io
from prelite_passes.errors import PreliteError

SAMPLES = Path(__file__).parents[2] / "shared/samples"
T = "tensor<i32>"
YIELD = f'{{ "tf.Yield"(%x) : ({T}) -> () }}'


def function(op, name="main", type=T):
    return f"func.func @{name}(%x: {T}) -> {type} {{\n%0 = {op}\nreturn %0 : {type}\n}}"


def unary(op, rest=""):
    return function(f'"{op}"(%x) {rest} : ({T}) -> {T}')


def load(text, format="mlir"):
    return io.loads(text.encode(), format, "m")


def test_a_short_run_finds_nothing():
    assert list(fuzz.fuzz(2000)) == []


def test_crashes_and_hangs_are_found(monkeypatch):
    def spin(_):
        while True:
            pass

    monkeypatch.setattr(fuzz, "_SECONDS_PER_INPUT", 0.05)
    monkeypatch.setitem(fuzz_targets.TARGETS, "crash", Target(1, lambda _: "a", int))
    monkeypatch.setitem(fuzz_targets.TARGETS, "hang", Target(1, lambda _: "a", spin))
    assert {find.target for find in fuzz.fuzz(8, targets=["crash", "hang"])} == {"crash", "hang"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (function(f'"tf.Identity"() : () -> {T}'), "needs 1 operand, and has 0"),
        (unary("tf.Case", "{branches = 1.5}"), "'branches' must be a list"),
        (unary("tf.LegacyCall"), "'f' must be a function"),
        (unary("tf.LegacyCall", '{f = "a"}'), "'f' must be a function"),
        (unary("tf.IfRegion"), "needs 2 regions, and has 0"),
        (unary("tf.WhileRegion"), "needs 2 regions, and has 0"),
        (unary("tf.WhileRegion", f"({YIELD}, {YIELD})"), "must take 1 arguments"),
        (unary("tf_device.launch", "({ tf_device.return })"), "must give 1 results"),
        (unary("tf.X", "{a = 256 : i8}"), "this number is not a valid i8"),
        (unary("tf.X", "{a = 4294967296 : i32}"), "this number is not a valid i32"),
        (unary("tf.X", f"{{a = {'9' * 30}}}"), "this number is not a valid i64"),
        ('"tf_saved_model.global_tensor"() : () -> ()', "'sym_name' must be a string"),
        ("func.func private @f() attributes {tf_saved_model.exported_names = 1}", "of strings"),
        ("func.func private @f() -> (i1 {tf_saved_model.index_path = 1})", "must be a list"),
    ],
)
def test_a_malformed_op_is_refused_where_it_stands(text, message):
    with pytest.raises(PreliteError, match=rf"^m:\d+:\d+: .*{message}"):
        load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (unary("tf.X", f"{{a = {2**64 - 1} : ui64}}"), "cannot hold the number"),
        (unary("tf.X", '{a = [#tf_type.placeholder<"T">]}'), "cannot hold the attribute"),
        (function(f'"tf.NoOp"() : () -> {T}', "private").replace("@", "private @"), "no output 0"),
    ],
)
def test_what_no_graphdef_can_hold_is_refused(text, message):
    module = load(text)
    with pytest.raises(PreliteError, match=message):
        io.dumps(module, "graphdef")


def test_a_declaration_is_no_entry_point():
    written = io.dumps(load(f"func.func @main() -> {T}"), "graphdef")
    assert io.loads(written, "graphdef", "m").functions["main"].is_declaration


@pytest.mark.parametrize(
    ("value", "element"),
    [
        ("1.5", "f16"),
        ("0x7FC00000", "f32"),
        ("(1.0,2.0)", "complex<f32>"),
        ('"a"', "!tf_type.string"),
    ],
)
def test_a_huge_splat_stays_small(value, element):
    type = f"tensor<9999999999x{element}>"
    text = function(f'"tf.Const"() {{value = dense<{value}> : {type}}} : () -> {type}', type=type)
    check_model(text, "mlir", deep=True)
    source = load(text)
    written = io.dumps(source, "graphdef")
    nodes = io.loads(written, "graphdef", "m").graph.body.nodes
    (array,) = [node.attrs["value"].array for node in nodes if node.op == "Const"]
    expected = source.functions["main"].body.nodes[0].attrs["value"].array
    assert len(written) < 1000 and repr(array[-1]) == repr(expected[-1])


def test_an_integer_without_a_sign_wraps():
    module = load(unary("tf.X", "{a = 4294967295 : i32, b = 255 : ui8, c = 0x80 : i8}"))
    assert dict(module.functions["main"].body.nodes[0].attrs) == {"a": -1, "b": 255, "c": -128}


def test_an_argument_is_a_list_of_one():
    text = """library { function {
      signature { name: "f" input_arg { name: "x" type: DT_INT32 }
                  output_arg { name: "y" type: DT_INT32 } }
      ret { key: "y" value: "x:0" } } }"""
    read = load(text, "pbtxt").functions["f"]
    assert read.body.results == read.arguments
    with pytest.raises(PreliteError, match="'x:1' names no output"):
        load(text.replace("x:0", "x:1"), "pbtxt")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="no shared samples")
def test_the_checks_let_tensorflows_own_samples_through(monkeypatch):
    def refusals():
        found = []
        for path in sorted(SAMPLES.glob("*/*")):
            for chunk in re.split(r"(?m)^// -----.*$", path.read_text()):
                try:
                    load(chunk, path.suffix[1:])
                except PreliteError as error:
                    found.append(f"{path.name}: {error}")
        return found

    checked = refusals()
    monkeypatch.setattr(io, "check_op_forms", lambda module: None)
    assert checked == refusals()
