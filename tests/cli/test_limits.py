"""Past each limit the answer is quick: the commands here run under a cap on memory and time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from fixtures import graphs as g
from fixtures import modules
from prelite.cli.main import main
from prelite.formats import schema
from prelite_passes.ir import ShapeAttr

MEMORY = 1 << 30
SECONDS = 30


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    schema.op_defs()  # With the cache filled, no capped process has to start TensorFlow.


def capped(*arguments):
    script = (
        f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY}, {MEMORY}));"
        "from prelite.cli.opt import main; raise SystemExit(main())"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *arguments, "-o", "out.pb"],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )


def assert_refused(done, cause, status=1):
    assert done.returncode == status
    assert cause in done.stderr and "fault in prelite" not in done.stderr
    assert len(done.stderr) < 1000 and not Path("out.pb").exists()


@pytest.mark.parametrize("name", ["graph.pb", "model/saved_model.pb"])
def test_a_file_over_2_gb(name):
    Path(name).parent.mkdir(exist_ok=True)
    with Path(name).open("wb") as sparse:
        sparse.truncate(2**31)
    assert_refused(capped(name), "at most 2 GB")


DEEP = 50_000
DOUBLING = "".join(f"#a{n + 1} = [#a{n}, #a{n}]\n" for n in range(50))
TEXTS = {
    "regions.mlir": ('"tf.A"() ({\n' * DEEP + "}) : () -> ()\n" * DEEP, "nested more than 64"),
    "arrays.mlir": (f"#a = {'[' * DEEP}{']' * DEEP}", "nested more than 64"),
    "types.mlir": (f"!a = {'tuple<' * DEEP}{'>' * DEEP}", "nested more than 64"),
    "aliases.mlir": (f"#a0 = 1\n{DOUBLING}module attributes {{tf.a = #a50}} {{}}", "alias"),
    "digits.mlir": (f"#a = {'9' * DEEP}", "digits"),
    "messages.pbtxt": (
        "node { " + 'attr { key: "f" value { func { ' * DEEP + "} } } " * DEEP + "}",
        "too deep",
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_past_a_limit(name):
    text, cause = TEXTS[name]
    Path(name).write_text(text)
    assert_refused(capped(name), cause)


def test_binary_messages_nested_too_deep():
    graph = g.graph([g.placeholder()])
    inner = graph.node[0]
    for _ in range(200):
        inner = inner.attr["f"].func
    Path("deep.pb").write_bytes(graph.SerializeToString())
    assert_refused(capped("deep.pb"), "not a binary GraphDef")


def test_a_pipeline_nested_too_deep():
    Path("in.pb").write_bytes(g.chain_of_calls(1).SerializeToString())
    pipeline = "builtin.module(" * 40 + ")" * 40
    assert_refused(capped("in.pb", "-p", pipeline), "nested more than 32", status=2)


def test_inlining_stops_short_of_exponential_growth():
    functions = [g.times("F0", 2)]
    for level in range(40):
        calls = [g.call("a", f"F{level}", "x"), g.call("b", f"F{level}", "a:output:0")]
        functions.append(g.function(f"F{level + 1}", calls, {"y": "b:output:0"}))
    graph = g.graph([g.placeholder(), g.call("y", "F40", "x")], functions)
    Path("in.pb").write_bytes(graph.SerializeToString())
    done = capped("in.pb", "--fetch", "y", "--inline-functions=level=aggressive")
    assert done.returncode == 0
    assert "would grow by more than 250,000 nodes" in done.stderr


def test_too_many_steps_to_unroll():
    def rnn(x):
        kernel, recurrent = modules.weights(2, 3), modules.weights(3, 3)
        return tf.scan(lambda h, x: tf.tanh(x @ kernel + h @ recurrent), x, tf.zeros([1, 3]))

    modules.save(Path("model"), serving_default=(rnn, {"x": tf.TensorSpec([10**6, 1, 2])}))
    done = capped("model", "--prepare-for-tflite=recurrent=unrolled")
    assert_refused(done, "1,000,000 steps, and the limit is 1,000")


def test_inputs_too_large_to_verify(capsys):
    # Uncapped, to share the worker: at 4 TB, any attempt to make this input would fail anyway.
    x = g.node("x", "Placeholder", dtype=g.FLOAT32, shape=ShapeAttr((None, 10**6, 10**6)))
    Path("in.pb").write_bytes(
        g.graph([x, g.node("y", "Neg", "x", T=g.FLOAT32)]).SerializeToString()
    )
    assert main(["convert", "in.pb", "-o", "out.tflite"]) == 1
    assert "would hold more than 33,554,432 values" in capsys.readouterr().err
    assert not Path("out.tflite").exists()
