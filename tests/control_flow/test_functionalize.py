"""TensorFlow 1 loops, branches and arrays give the same results as functions and lists."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf_keras.src.layers.rnn import legacy_cells

import prelite
from fixtures import graphs, loops, oracle, sessions, v1_programs
from fixtures.modules import weights
from fixtures.v1_programs import frozen, v1
from prelite.formats import io
from prelite_passes.ir import walk
from prelite_passes.ir.opcodes import FRAME_OPS

PASSES = "functionalize-control-flow,tensor-arrays-to-lists"
FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def rewritten(graph, form="graphdef", pipeline=PASSES):
    module = graphs.load(graph, fetches=["y"])
    module = io.loads(io.dumps(module, form), form, "program") if form == "mlir" else module
    prelite.Pipeline.parse(pipeline).run(module)
    ops = {node.op for function in module.all_functions() for node in walk(function)}
    module = io.loads(io.dumps(module, form), form, "result")
    return type(graphs.graph()).FromString(io.dumps(module, "graphdef")), ops


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_keeps_its_results(seed):
    graph = v1_programs.program(seed)
    has_count = any(node.name == "n" for node in graph.node)
    calls = [
        {"x": oracle.normal(3, 2, seed=n)} | ({"n": n} if has_count else {}) for n in (0, 1, 3)
    ]
    expected = [sessions.run(graph, "y:0", **call) for call in calls]
    for form in "graphdef", "mlir":
        result, ops = rewritten(graph, form)
        assert not ops & FRAME_OPS and not any("TensorArray" in op for op in ops)
        np.testing.assert_allclose(
            [sessions.run(result, "y:0", **c) for c in calls], expected, 0, 1e-6
        )


def assert_converts(graph, tmp_path, calls, **options):
    (path := tmp_path / "model.pb").write_bytes(graph.SerializeToString())
    result = prelite.convert(path, fetches=["y"], **options)
    oracle.assert_matches(result.content, lambda **x: {"y": sessions.run(graph, "y:0", **x)}, calls)
    return result


def sequence():
    return v1.placeholder("float32", [None, None, 3], "x")


@pytest.mark.parametrize("cell", ["BasicLSTMCell", "LSTMCell"])
def test_dynamic_rnn_fuses(tmp_path, cell):
    graph = frozen(
        lambda: v1.nn.dynamic_rnn(getattr(legacy_cells, cell)(4), sequence(), dtype="float32")[0]
    )
    calls = [{"x": oracle.normal(2, 5, 3)}, {"x": oracle.normal(1, 2, 3)}]
    assert [each.cell for each in assert_converts(graph, tmp_path, calls).report.layers] == ["lstm"]
    result = assert_converts(graph, tmp_path, calls[:1] * 2, input_shapes={"x": (2, 5, 3)})
    assert oracle.ops(result.content)[FUSED] == 1


def test_lengths_are_a_mask(tmp_path):
    def build():
        cells = legacy_cells.GRUCell(3), legacy_cells.LSTMCell(3)
        lengths = v1.placeholder("int32", [None], "n")
        steps, (_, last) = v1.nn.bidirectional_dynamic_rnn(
            *cells, sequence(), lengths, dtype="float32"
        )
        return tf.concat([steps[0], steps[1] + last.c[:, None]], 2)

    calls = [
        {"x": oracle.normal(3, 4, 3), "n": np.int32(n)} for n in ([2, 4, 0], [1, 2, 1], [0, 0, 0])
    ]
    layers = assert_converts(frozen(build), tmp_path, calls).report.layers
    assert sorted(each.cell for each in layers) == ["gru_reset_before", "lstm"]


@pytest.mark.parametrize("steps", [4, 2])
def test_block_lstm(tmp_path, steps):
    def build():
        zero, peep, x = tf.zeros([1, 5]), tf.zeros([5]), v1.placeholder("float32", [4, 1, 3], "x")
        ports = {"cs_prev": zero, "h_prev": zero, "wci": peep, "wcf": peep, "wco": peep}
        return tf.raw_ops.BlockLSTM(
            seq_len_max=steps, x=x, w=weights(8, 20), b=weights(20), cell_clip=-1, **ports
        )[6]

    result = assert_converts(frozen(build), tmp_path, [{"x": oracle.normal(4, 1, 3)}] * 2)
    assert oracle.ops(result.content)[FUSED] == (steps == 4)


def test_what_tensorflow_2_freezes(tmp_path):
    def model(x):
        return tf.cond(x[0, 0, 0] > 0, lambda: loops.plain(x), lambda: -loops.plain(x * 2))

    function = tf.function(lambda x: tf.identity(model(x), "y"), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec([1, 5, 3]))
    graph = convert_variables_to_constants_v2(concrete).graph.as_graph_def()
    assert "Enter" in {node.op for node in graph.node}
    assert_converts(graph, tmp_path, [{"x": sign * oracle.normal(1, 5, 3)} for sign in (1, -1)])


def test_a_training_switch_folds_and_an_input_may_be_any_tensor(tmp_path):
    with v1_programs.building(), v1.Session() as session:
        batch = v1.data.make_one_shot_iterator(
            tf.data.Dataset.from_tensors(weights(2, 3))
        ).get_next()
        count = v1.Variable(0.0, use_resource=False)
        training = v1.placeholder_with_default(False, ())
        y = tf.cond(training, lambda: batch * v1.assign_add(count, 1.0), lambda: tf.tanh(batch))
        session.run(count.initializer)
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": batch}, {"y": y})
    result = prelite.convert(tmp_path / "model")
    assert oracle.ops(result.content) == {"TANH": 1}
    assert result.report.verification.status == "passed"
    prelite.prepare(tmp_path / "model", tmp_path / "prepared")
    assert "y" in tf.saved_model.load(tmp_path / "prepared").signatures["serving_default"](
        x=tf.ones([2, 3])
    )


def counting():
    x = v1.placeholder("float32", (), "x")
    return tf.while_loop(lambda value: value < 9, lambda value: [value + 2], [x])[0]


def named(graph, name):
    return next(node for node in graph.node if node.name == name)


@pytest.mark.parametrize(
    ("node", "change", "message"),
    [
        (
            "while/LoopCond",
            lambda n: setattr(n, "op", "LogicalNot"),
            "'while/Enter' .* no LoopCond",
        ),
        (
            "while/add",
            lambda n: n.input.__setitem__(1, "x"),
            "'while/add' has inputs from different",
        ),
        ("while/Exit", lambda n: n.input.__setitem__(0, "while/add"), "'while/Exit' does not come"),
        ("while/Exit", lambda n: n.input.__setitem__(0, "x"), "'while/Exit' is not in a loop"),
    ],
)
def test_a_malformed_frame_names_its_node(node, change, message):
    change(named(graph := frozen(counting), node))
    with pytest.raises(prelite.PreliteError, match=message):
        rewritten(graph)


def test_a_loop_that_writes_a_reference_variable_stays():
    with v1_programs.building() as graph:
        total = v1.Variable(0, use_resource=False)
        tf.identity(
            tf.while_loop(lambda n: n < 3, lambda n: [v1.assign_add(total, 1) + n], [0])[0], "y"
        )
    assert "Enter" in rewritten(graph.as_graph_def())[1]
