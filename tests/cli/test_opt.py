import io
from pathlib import Path

import pytest
from google.protobuf import text_format

from fixtures import graphs as g
from prelite.cli.opt import main
from prelite.formats import schema


def binary(*nodes, functions=()):
    return g.graph(nodes, functions).SerializeToString()


GOOD = g.chain_of_calls(2, device="").SerializeToString()
BAD_FILES = {
    "cut.pb": (GOOD[:-20], "cut off"),
    "cut.pbtxt": (b'node { name: "a"\n op: "No', "cut.pbtxt:2:"),
    "field.pbtxt": (b"nodes {}", "field.pbtxt:1:1"),
    "binary.pbtxt": (b"\xff\xfe", "not UTF-8"),
    "graph.txt": (b"a graph", "cannot tell the format"),
    "input.pb": (binary(g.node("a", "Neg", "gone")), "'gone' names no node"),
    "control.pb": (binary(g.node("a", "NoOp", "^gone")), "'gone' names no node"),
    "port.pb": (binary(g.placeholder(), g.node("a", "Neg", "x:1")), "names no output"),
    "nodes.pb": (binary(g.placeholder(), g.placeholder()), "two nodes are named 'x'"),
    "functions.pb": (binary(functions=[g.function("F")] * 2), "two functions are named 'F'"),
    "nameless.pb": (binary(functions=[g.function("")]), "has no name"),
    "result.pb": (binary(functions=[g.function("F", [], {"y": "gone:z:0"})]), "function 'F'"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.pb").write_bytes(GOOD)


@pytest.fixture
def fails(capsys):
    def check(arguments, status, message):
        Path("out.pb").write_bytes(b"old")
        held = set(Path().iterdir())
        assert main(["-o", "out.pb", *arguments]) == status
        out, err = capsys.readouterr()
        assert message in err
        assert not out
        assert len(err.splitlines()) <= 2
        assert (Path("out.pb").read_bytes(), set(Path().iterdir())) == (b"old", held)

    return check


def read_text(text):
    return text_format.Parse(text, schema.message("GraphDef")())


@pytest.mark.parametrize(
    "passes",
    [
        ["-p", "select-implementation{device=CPU},trim-library"],
        ["--select-implementation=device=CPU fallback=keep", "--trim-library"],
        ["--pass-pipeline", "select-implementation{device=CPU}", "--trim-library"],
    ],
)
def test_passes_run_in_the_order_given(passes):
    assert main([*passes, "in.pb", "-o", "out.pbtxt"]) == 0
    assert list(g.functions_of(read_text(Path("out.pbtxt").read_text()))) == ["ScaleCpu"]


def test_the_format_is_that_of_emit_then_the_output_then_the_input(capsysbinary):
    graph = schema.message("GraphDef").FromString(GOOD)
    assert main(["in.pb", "-o", "text.pb", "--emit", "pbtxt"]) == 0
    assert read_text(Path("text.pb").read_text()) == graph
    assert main(["text.pb", "--from", "pbtxt", "-o", "binary.pb"]) == 0
    assert main(["binary.pb"]) == 0
    assert type(graph).FromString(capsysbinary.readouterr().out) == graph


def test_remarks_stay_off_stdout(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(GOOD)))
    select = "--select-implementation=device=TPU fallback=keep"
    assert main(["--from", "graphdef", "--emit", "pbtxt", select]) == 0
    out, err = capsys.readouterr()
    assert read_text(out) == schema.message("GraphDef").FromString(GOOD)
    assert "node 'call1': remark: 'ScaleGpu' has no twin for TPU" in err


def test_a_fetched_node_needs_no_result():
    Path("in.pb").write_bytes(binary(g.node("done", "NoOp")))
    assert main(["in.pb", "--fetch", "done", "-o", "out.pb"]) == 0


def test_help_lists_passes_and_their_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    text = capsys.readouterr().out
    assert "--trim-library" in text
    assert "fallback:" in text


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file(fails, name):
    content, message = BAD_FILES[name]
    Path(name).write_bytes(content)
    fails([name], 1, message)


@pytest.mark.parametrize("content", [b"", b"\x08\x01\x12\x7f\x0a"])
def test_a_cut_off_saved_model(fails, content):
    Path("model").mkdir()
    Path("model/saved_model.pb").write_bytes(content)
    fails(["model"], 1, "cut off")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["gone.pb"], 1, "gone.pb: error: no such file"),
        (["."], 1, "not a SavedModel"),
        (["in.pb", "--fetch", "call3"], 1, "fetch 'call3' names no node"),
        (["in.pb", "--feed", "x:4"], 1, "names no output"),
        (["in.pb", "--select-implementation"], 1, "node 'call1'"),
        (["in.pb", "-o", "gone/out.pb"], 1, "cannot write"),
        (["in.pb", "--trim-libary"], 2, "did you mean 'trim-library'"),
        (["in.pb", "-p", "nonsense"], 2, "unknown pass 'nonsense'"),
        (["in.pb", "--trim-library=deep=1"], 2, "unknown option 'deep'"),
    ],
)
def test_a_bad_command(fails, arguments, status, message):
    fails(arguments, status, message)
