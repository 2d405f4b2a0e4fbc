from pathlib import Path

import pytest
from google.protobuf import text_format

import prelite
from fixtures import graphs as g
from fixtures.sessions import run
from prelite.formats import io, schema
from prelite_passes.ir import AttrRef, FunctionRef, ShapeAttr
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ir.types import FLOAT32, INT32

SHARED = Path(__file__).parents[3] / "shared"
UNKNOWN_FIELD = b"\xf8\x7f\x2a"  # Field 2047, holding 42.
ALL_PASSES = "select-implementation{device=CPU},fold-branches,trim-library"


def test_unknown_ops_and_every_kind_of_attribute_survive():
    attrs = {"s": "\udcff", "i": -3, "f": 0.5, "b": False, "empty": (), "shape": ShapeAttr(None)}
    source = g.node("a", "Mystery", body=FunctionRef("Elsewhere", {"T": INT32}), **attrs)
    source.attr["unset"].SetInParent()
    inner = g.function("F", [g.node("m", "Mystery", "x")], {"y": "m:anything:4"})
    before = g.graph([g.node("b", "Enigma", "a:7", "a", "a:0", "^a"), source], [inner])
    assert g.transform(before) == before


def test_unknown_fields_survive_a_pass():
    before = g.chain_of_calls(1)
    library, call = before.library, before.node[1]
    function = library.function[1]
    gradient = library.gradient.add(function_name="ScaleCpu", gradient_func="ScaleGpu")
    signature = function.signature
    messages = [before, before.versions, library, gradient, call, call.attr["Tin"], function]
    messages += [signature, signature.input_arg[0], signature.output_arg[0], function.node_def[0]]
    for message in messages:
        message.MergeFromString(UNKNOWN_FIELD)
    assert g.transform(before) == before
    after = g.transform(before, ALL_PASSES)
    assert g.callee(after, "call1") == "ScaleCpu"
    assert after.SerializeToString().count(UNKNOWN_FIELD) == len(messages)


def test_a_loop_with_a_back_edge_survives():
    frame = {"T": INT32, "frame_name": "loop"}
    nodes = [
        g.placeholder("x", INT32),
        g.node("enter", "Enter", "x", **frame),
        g.node("merge", "Merge", "enter", "next", T=INT32, N=2),
        g.const("limit", 100, "^merge", dtype="int32"),
        g.node("less", "Less", "merge", "limit", T=INT32),
        g.node("go", "LoopCond", "less"),
        g.node("switch", "Switch", "merge", "go", T=INT32),
        g.node("doubled", "AddV2", "switch:1", "switch:1", T=INT32),
        g.node("next", "NextIteration", "doubled", T=INT32),
        g.node("y", "Exit", "switch", T=INT32),
    ]
    before = g.graph(nodes)
    after = g.transform(before, ALL_PASSES)
    assert after == before
    assert run(after, "y:0", x=3) == 192


def test_polymorphic_functions_survive():
    t, n = AttrRef("T"), AttrRef("N")
    nodes = [
        g.node("parts", "Unpack", "x", T=t, num=n),
        g.node("sum", "AddN", "parts:output", T=t, N=n),
    ]
    total = g.function("Total", nodes, {"y": "sum:sum:0"}, arguments={"x": t}, results={"y": t})
    total.signature.attr.add(name="T", type="type")
    total.signature.attr.add(name="N", type="int")
    before = g.graph([g.placeholder(), g.node("y", "Total", "x", T=FLOAT32, N=3)], [total])
    assert g.transform(before, ALL_PASSES) == before


def test_a_whole_list_as_one_input_keeps_its_spelling():
    nodes = [
        g.node("parts", "Unpack", "x", T=FLOAT32, num=3),
        g.node("sum", "AddN", "parts:output", T=FLOAT32, N=3),
    ]
    before = g.graph([], [g.function("Total", nodes, {"y": "sum:sum"})])
    assert len(g.load(before).functions["Total"].body.nodes[1].inputs) == 3
    assert g.transform(before) == before


def test_a_chain_of_100_000_nodes_needs_no_recursion():
    before = g.graph([g.const("n0", 0, dtype="int32")], [g.times("Two", 2)])
    for number in range(1, 100_000):
        before.node.add(name=f"n{number}", op="Identity", input=[f"n{number - 1}"])
    before.node.extend([g.placeholder(), g.case("y", "n99999", ["Two"])])
    module = g.load(before)
    module.graph.body.nodes.reverse()
    module.graph.body.nodes = in_execution_order(module.graph.body)
    prelite.Pipeline.parse("fold-branches").run(module)
    after = type(before).FromString(io.dumps(module, "graphdef"))
    assert after.node[:-1] == before.node[:-1]
    assert g.callee(after, "y") == "Two"


def test_a_colocation_with_a_removed_node_goes():
    follower = g.node("c", "NoOp", _class=("loc:@a", "loc:@b", "loc:@elsewhere"))
    module = g.load(g.graph([g.node("a", "NoOp"), g.node("b", "NoOp"), follower]))
    del module.graph.body.nodes[0]
    after = schema.message("GraphDef").FromString(io.dumps(module, "graphdef"))
    assert g.attribute(g.find(after, "c"), "_class") == ("loc:@b", "loc:@elsewhere")


@pytest.mark.parametrize("name", ["graph.pb", "graph.pbtxt"])
def test_save_then_load(tmp_path, name):
    before = g.chain_of_calls(2)
    prelite.save(g.load(before), tmp_path / name)
    assert type(before).FromString(io.dumps(prelite.load(tmp_path / name), "graphdef")) == before


@pytest.mark.parametrize("path", sorted(SHARED.glob("samples/graphdef/*")), ids=lambda p: p.name)
def test_samples_survive(path):
    message = schema.message("GraphDef")
    after = message.FromString(io.dumps(prelite.load(path), "graphdef"))
    assert after == text_format.Parse(path.read_text(), message())


@pytest.mark.parametrize("path", sorted(SHARED.glob("models/*/")), ids=lambda p: p.name)
def test_real_models_survive(path, tmp_path):
    prelite.save(prelite.load(path), tmp_path / "copy")
    before, after = (
        schema.message("SavedModel").FromString((folder / "saved_model.pb").read_bytes())
        for folder in (path, tmp_path / "copy")
    )
    is_equal = after == before  # Not in the assertion, which would print megabytes.
    assert is_equal


def test_a_type_attribute_that_a_pass_removed_is_derived_again():
    before = g.chain_of_calls(1)
    module = g.load(before)
    del module.graph.body.nodes[1].attrs["Tin"]
    assert type(before).FromString(io.dumps(module, "graphdef")) == before


def test_names_that_are_not_ascii_survive_as_text():
    before = g.graph([g.node("entrée 入力", "Mystery", label="é")])
    text = io.dumps(g.load(before), "pbtxt")
    assert text_format.Parse(text, schema.message("GraphDef")()) == before
