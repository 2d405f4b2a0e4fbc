"""What frozen detectors and other graphs of TensorFlow 1 hold."""

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import graphs as g
from fixtures import modules, oracle, v1_programs
from fixtures.modules import weights
from prelite.driver.context import new_context
from prelite_passes.analysis.flow import Readers
from prelite_passes.analysis.inference import analyze
from prelite_passes.analysis.input_domains import value_of_a_zoom
from prelite_passes.control_flow.functionalize import FunctionalizeControlFlow
from prelite_passes.pipeline import PassManager

v1 = tf.compat.v1


def check(folder, build, calls, edit=lambda proto: None):
    with v1_programs.building() as graph:
        outputs = {name: tf.identity(value, name) for name, value in build().items()}
    edit(proto := graph.as_graph_def())
    (path := folder / "graph.pb").write_bytes(proto.SerializeToString())
    result = prelite.convert(path, fetches=list(outputs), verify=False)
    with v1.Session(graph=graph) as session:

        def expected(**inputs):
            return session.run(outputs, {f"{name}:0": x for name, x in inputs.items()})

        oracle.assert_matches(result.content, expected, calls)
    return result


def padded_to_five(x):
    """As the Object Detection API does it. The side that is not taken has another rank."""
    n = tf.shape(x)[0]

    def padded():
        rest = tf.concat([[5 - n], tf.shape(x)[1:]], 0)
        sizes = v1.cond(tf.rank(x) > 1, lambda: rest, lambda: (5 - n)[None])
        return tf.concat([x, tf.fill(sizes, 0.0)], 0)

    return v1.cond(n > 5, lambda: tf.gather(x, tf.range(5)), padded)


def test_items_take_their_shape_from_the_op_that_joins_them(tmp_path):
    def build():
        x = v1.placeholder("float32", [2, 8, 3], "x")

        def one(rows):
            kept = tf.boolean_mask(rows, rows[:, 0] > 0)
            padded, unranked = padded_to_five(kept), tf.squeeze(padded_to_five(kept[:, 1]))
            padded.set_shape([5, 3])
            unranked.set_shape([5])
            return padded, unranked

        def append(i, items):
            rows = tf.squeeze(tf.concat([x[0, : i + 2], x[1]], 0))
            return i + 1, items.write(i, rows)

        empty = tf.TensorArray("float32", 2, infer_shape=False)
        items = v1.while_loop(lambda i, _: i < 2, append, (0, empty))[1]
        joined, _ = tf.raw_ops.TensorArrayConcatV3(
            handle=items.handle, flow_in=items.flow, dtype="float32", element_shape_except0=[3]
        )
        boxes, scores = v1.map_fn(one, x, ("float32", "float32"))
        found = tf.boolean_mask(x[0], x[0, :, 0] > 0)
        of_any_rank = v1.cond(tf.size(found) > 0, lambda: found, lambda: found[:, 0])
        return {"boxes": boxes, "scores": scores, "joined": joined, "found": of_any_rank}

    x = oracle.normal(2, 8, 3)
    check(tmp_path, build, [{"x": x + shift} for shift in np.float32([0, 9, -9])])


def test_a_pinned_graph_with_computed_sizes_and_no_version(tmp_path):
    def build():
        x, zoom = (
            v1.placeholder("float32", [1, None, None, 3], "x"),
            v1.placeholder("int32", [], "z"),
        )
        more = -tf.shape(x)[1] % 4
        padded = tf.pad(x, [[0, 0], [0, more], [0, 0], [0, 0]]) * 2
        resized = v1.image.resize_bilinear(x, tf.stack([zoom * 2, zoom * 3]))
        corners = tf.constant([[0.1, 0.2, 0.9, 0.7], [0, 0, 0.5, 1]])
        boxes = v1.cond(zoom > 4, lambda: corners, lambda: tf.squeeze(corners[:zoom])[None, 0])
        crops = tf.image.crop_and_resize(x, boxes, tf.zeros(tf.shape(boxes)[:1], "int32"), [3, 3])
        ids = tf.range(tf.shape(x)[1]) // 2
        return {
            "of_padded": tf.nn.conv2d(padded, weights(2, 2, 3, 2), 1, "SAME"),
            "of_resized": tf.nn.conv2d(resized, weights(2, 2, 3, 2), 1, "SAME"),
            "of_crops": tf.nn.conv2d(crops, weights(2, 2, 3, 2), 1, "SAME"),
            "means": tf.math.segment_mean(tf.squeeze(x), ids),
        }

    def edit(proto):
        proto.ClearField("versions")
        for node in proto.node:
            node.device = "/job:worker/task:3/device:GPU:1"

    calls = [{"x": oracle.normal(1, n, 2, 3), "z": np.array(n, "int32")} for n in (3, 5)]
    result = check(tmp_path, build, calls, edit)
    assert result.report.signatures["serving_default"].inputs["z"].shape == ()


def test_the_verifier_lets_an_image_pyramid_shrink():
    with v1_programs.building() as graph:
        x = v1.placeholder("float32", [1, 9, 9, 1], "x")
        least, factor, gain = (
            v1.placeholder("float32", [], n) for n in ("least", "factor", "gain")
        )

        def level(size, total):
            resized = v1.image.resize_bilinear(x, tf.cast([size, size], "int32"))
            return size * factor, total + tf.reduce_sum(resized * gain)

        tf.identity(v1.while_loop(lambda size, _: size > 2, level, (90 / least, 0.0))[1], "y")
    module = g.load(graph.as_graph_def(), fetches=["y"])
    PassManager([FunctionalizeControlFlow()]).run(module, context := new_context())
    analysis, readers = analyze(module, context), Readers(module)
    values = {
        v.node.name: value_of_a_zoom(module.graph, v, analysis, readers) for v in module.feeds
    }
    assert values == {"x": None, "least": 8, "factor": 0.6, "gain": None}


@pytest.mark.parametrize("called", ["CPU", "GPU"])
def test_twins_that_disagree_convert_if_the_cpus_is_called(tmp_path, called):
    def twin(device, function):
        return tf.function(function, experimental_attributes=g.twin("double", device))

    other = "GPU" if called == "CPU" else "CPU"
    used, unused = twin(called, lambda x: x * 2), twin(other, lambda x: (x + x, x))
    unused.get_concrete_function(tf.TensorSpec([3]))
    modules.save(tmp_path, [unused], serving_default=(lambda x: used(x), {"x": tf.TensorSpec([3])}))
    if called == "GPU":
        with pytest.raises(prelite.PreliteError, match="both implement 'double'"):
            prelite.convert(tmp_path)
        return
    result = prelite.convert(tmp_path)
    assert "both implement 'double'" in str(result.report.remarks)
    for each in result, prelite.convert(tmp_path, fetches=["output_0"], verify=False):
        oracle.assert_matches(
            each.content, lambda x: {"output_0": 2 * x}, [{"x": oracle.normal(3)}]
        )


def test_ports_of_bfloat16_become_float32(tmp_path):
    modules.save(tmp_path, serving_default=(tf.tanh, {"x": tf.TensorSpec([3], "bfloat16")}))
    result = prelite.convert(tmp_path)
    assert "'output_0', 'x' in float32" in str(result.report.remarks)
    calls = [{"x": oracle.normal(3)}]
    oracle.assert_matches(result.content, lambda x: {"output_0": np.tanh(x)}, calls, limit=1e-2)
