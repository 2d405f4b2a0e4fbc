import random

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import graphs, loops, oracle, sessions
from fixtures.modules import save
from prelite.common.calls import Call
from prelite.formats import io
from prelite.runtimes import litert
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Tensor

FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"
CASES = [*loops.FUSABLE, *loops.UNFUSABLE]
OPEN = {"x": tf.TensorSpec([None, None, 3])}


def calls(*shapes):
    return [{"x": oracle.normal(*shape, 3, seed=seed)} for seed, shape in enumerate(shapes)]


def scoped(case):
    def function(x):
        with tf.name_scope(case.__name__):
            return case(x)

    return function


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    signatures = {case.__name__: (scoped(case), OPEN) for case in CASES}
    return save(tmp_path_factory.mktemp("loops") / "model", **signatures)


@pytest.fixture(scope="module")
def source(model):
    signatures = tf.saved_model.load(str(model)).signatures
    return lambda name: lambda x: signatures[name](x=tf.constant(x))


@pytest.fixture(scope="module")
def static(model):
    return prelite.convert(model, input_shapes={"x": (2, 6, 3)}, verify=False)


@pytest.fixture(scope="module")
def dynamic(model):
    return prelite.convert(model, verify=False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_each_loop_is_right_and_only_an_lstm_is_fused(case, source, static, dynamic):
    name = case.__name__
    oracle.assert_matches(static.content, source(name), calls((2, 6), (2, 6)), name)
    oracle.assert_matches(dynamic.content, source(name), calls((1, 4), (3, 70)), name)
    (layer,) = [each for each in static.report.layers if each.name == name]
    assert layer.form == ("fused" if case in loops.FUSABLE else "loop")
    assert loops.UNFUSABLE.get(case, "") in layer.reason


def test_fused_layers_leave_no_loop(static):
    ops = oracle.ops(static.content)
    assert (ops[FUSED], ops["WHILE"]) == (len(loops.FUSABLE), len(loops.UNFUSABLE))


@pytest.mark.parametrize(
    ("form", "steps", "loop_count"),
    [("unrolled", 5, 0), ("loop", 5, 2), ("loop", 131, 4), ("loop", 2400, 6), ("loop", 2144, 6)],
)
def test_forms(model, source, form, steps, loop_count):
    names = ["plain", "textbook_gru"]
    options = {"signatures": names, "input_shapes": {"x": (2, steps, 3)}, "verify": False}
    content = prelite.convert(model, recurrent=form, **options).content
    assert (oracle.ops(content)["WHILE"], oracle.ops(content)[FUSED]) == (loop_count, 0)
    for name in names:
        oracle.assert_matches(content, source(name), calls((2, steps), (2, steps)), name)


def test_a_runtime_without_loops_gets_fixed_steps_unrolled(model, source):
    options = {"signatures": ["textbook_gru"], "input_shapes": {"x": (2, 5, 3)}, "verify": False}
    converted = prelite.convert(model, runtime="gpu", **options)
    assert converted.report.deployment.runtimes["gpu"] is None
    oracle.assert_matches(converted.content, source("textbook_gru"), calls((2, 5)), "textbook_gru")


@pytest.mark.parametrize(
    ("name", "form", "shape", "message"),
    [
        ("plain", "fused", (None, 6, 3), "'plain' cannot be fused: its batch .*--batch-size"),
        ("elman", "fused", (1, 6, 3), "'elman' cannot be fused: .*simple RNN.*--recurrent auto"),
        ("peephole", "unrolled", (1, 6, 3), "'peephole' cannot be unrolled: .*peepholes"),
        ("plain", "unrolled", (1, None, 3), "steps is open.*--input-shape"),
        ("plain", "unrolled", (1, 10**6, 3), "1,000,000 steps, and the limit is 1,000"),
        ("plain", "plane=loop", (1, 6, 3), "no recurrent layer is named 'plane'.*'plain'"),
        ("plain", "quick", (1, 6, 3), "unknown recurrent form 'quick'"),
    ],
)
def test_a_form_that_a_layer_cannot_take(model, name, form, shape, message):
    with pytest.raises(PreliteError, match=message):
        prelite.convert(model, signatures=[name], recurrent=form, input_shapes={"x": shape})


OTHER_OPS = [("Sigmoid", "Tanh", "Relu", "Neg"), ("AddV2", "Sub", "Mul"), ("Less", "LessEqual")]


def mutate(module, chance):
    """Change one op, edge or constant of the loop."""
    function = chance.choice([f for f in module.functions for _ in f.body.nodes])
    body, node = function.body, chance.choice(function.body.nodes)
    if node.op == "Const":
        array = node.attrs["value"].array.copy()
        array.flat[chance.randrange(array.size)] += chance.choice([1, -1])
        node.attrs["value"] = Tensor.of(array)
    elif chance.random() < 0.3 and (family := [ops for ops in OTHER_OPS if node.op in ops]):
        node.op = chance.choice(family[0])
    else:
        earlier = body.nodes[: body.nodes.index(node)]
        operands = chance.choice([node.inputs] * 4 + [body.results])
        values = [*body.arguments, *(value for each in earlier for value in each.outputs)]
        at = chance.randrange(len(operands))
        operands[at] = chance.choice(
            [v for v in [*values, operands[at]] if v.type == operands[at].type]
        )


def test_a_mutated_loop_is_either_left_alone_or_still_right():
    with tf.Graph().as_default() as graph:
        tf.identity(loops.plain(tf.compat.v1.placeholder(tf.float32, [2, 5, 3], "x")), "y")
    original = graphs.transform(graph.as_graph_def(), "simplify", fetches=["y"])
    x, forms = oracle.normal(2, 5, 3), []
    for seed in range(100):
        module = graphs.load(original, fetches=["y"])
        prelite.Pipeline.parse("pin-shapes").run(module)
        mutate(module, random.Random(seed))
        before = type(original).FromString(io.dumps(module, "graphdef"))
        layers = prelite.Pipeline.parse("lower-recurrences").run(module).layers
        forms += [layer.form if layer.cell != "custom" else "left" for layer in layers] or ["left"]
        if any(layer.cell != "custom" for layer in layers):
            after = type(original).FromString(io.dumps(module, "graphdef"))
            expected = sessions.run(before, "y:0", x=x)
            np.testing.assert_allclose(
                sessions.run(after, "y:0", x=x), expected, 0, 1e-5, err_msg=seed
            )
    assert forms.count("left") > 35 and forms.count("fused") > 5


@pytest.mark.parametrize(("finder", "forms"), [("loop", ["fused"]), ("cudnn", []), ("tagged", [])])
def test_one_finder_alone(finder, forms):
    with tf.Graph().as_default() as graph:
        tf.identity(loops.plain(tf.compat.v1.placeholder(tf.float32, [2, 5, 3], "x")), "y")
    module = graphs.load(graph.as_graph_def(), fetches=["y"])
    remarks = prelite.Pipeline.parse(f"lower-recurrences{{finder={finder}}}").run(module)
    assert [layer.form for layer in remarks.layers] == forms


@pytest.mark.parametrize(
    ("runtime", "quantize", "steps"),
    [("micro", None, 600), ("micro", "int8", 67), ("compiled", None, 67)],
)
def test_loops_in_blocks_run_on_devices(model, source, runtime, quantize, steps):
    result = prelite.convert(
        model,
        signatures=["textbook_gru"],
        input_shapes={"x": (1, steps, 3)},
        runtime=runtime,
        quantize=quantize,
        calibration=oracle.normal(8, steps, 3) / 2,
        verify=False,
    )
    assert oracle.ops(result.content)["WHILE"] > 1
    signals = [oracle.normal(1, steps, 3, seed=seed) / 2 for seed in range(3)]
    outcomes = litert.jobs.run(
        runtime, result.content, [Call("textbook_gru", {"x": x}) for x in signals]
    )
    for x, outcome in zip(signals, outcomes, strict=True):
        expected = source("textbook_gru")(x)
        assert outcome.keys() == expected.keys()
        for name, value in expected.items():
            assert np.ptp(value) > 1
            atol = 0.1 if quantize else 1e-5
            assert (outcome[name].shape, outcome[name].dtype) == (value.shape, value.dtype)
            np.testing.assert_allclose(outcome[name], value.numpy(), 0, atol)
