import json

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from fixtures import modules
from fixtures.modules import weights
from prelite.api.convert import convert


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    table, kernel = tf.Variable(weights(9, 2)), tf.Variable(weights(2, 3))

    def score(ids, scale):
        embedded = tf.gather(table, ids)
        return {"embedded": embedded, "score": tf.reduce_sum(embedded, 1) @ kernel * scale}

    specs = {"ids": tf.TensorSpec([None, None], tf.int32), "scale": tf.TensorSpec([None, 1])}
    return modules.save(
        tmp_path_factory.mktemp("model"),
        [table, kernel],
        score=(score, specs),
        project=(lambda x: {"y": x @ kernel}, {"x": tf.TensorSpec([None, 2])}),
    )


@pytest.fixture(scope="module")
def result(model):
    return convert(model)


def test_signatures_inputs_and_outputs_keep_their_names(result):
    interpreter = Interpreter(model_content=result.content)
    assert interpreter.get_signature_list() == {
        "score": {"inputs": ["ids", "scale"], "outputs": ["embedded", "score"]},
        "project": {"inputs": ["x"], "outputs": ["y"]},
    }
    x = weights(4, 2)
    y = interpreter.get_signature_runner("project")(x=x)["y"]
    np.testing.assert_allclose(y, x @ weights(2, 3), atol=1e-6)


def test_the_report_as_json(result):
    report = json.loads(result.report.to_json())
    assert report["format_version"] == 1
    assert report["size"] == len(result.content)
    assert report["signatures"]["project"] == {
        "inputs": {"x": {"dtype": "float32", "shape": [None, 2]}},
        "outputs": ["y"],
        "alias_of": None,
        "stream": None,
    }
    assert report["builtin_ops"]["GATHER"] == 1
    assert report["flex_ops"] == report["custom_ops"] == {}
    assert report["verification"]["status"] == "passed"
    assert len(report["verification"]["calls"]) == 17


def test_the_same_input_gives_the_same_bytes(model, result):
    stages = []
    assert convert(str(model), verify=False, progress=stages.append).content == result.content
    assert stages == ["preparing", "converting"]
    assert b"prelite-" not in result.content


def test_a_tensorflow_1_model(tmp_path):
    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder(tf.float32, [None, 2])
        y = tf.tanh(x @ v1.Variable(weights(2, 3), use_resource=False))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
    assert convert(tmp_path / "model").report.verification.status == "passed"
