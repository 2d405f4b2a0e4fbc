"""An excuse covers only what it explains, with real sources and files on both sides."""

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import modules, sessions
from fixtures.modules import weights
from fixtures.oracle import normal
from prelite.common.calls import Call, SavedGraph
from prelite.tensorflow.float64 import widen
from prelite.verification import deadlines
from prelite.verification.reference import Source


@pytest.fixture
def save(tmp_path_factory):
    def write(function, shape=(1, 16), variables=(), dtype="float32"):
        signature = function, {"x": tf.TensorSpec(shape, dtype)}
        return modules.save(tmp_path_factory.mktemp("model"), variables, serving_default=signature)

    return write


def file_of(model):
    return prelite.convert(model, verify=False).content


def test_the_sign_of_pi_is_free_only_behind_an_angle(save):
    def steering(sign):
        return lambda x: {
            "angle": tf.atan2(sign * 1e-9 * tf.abs(x), x),
            "plain": tf.where(x > 0, sign * np.float32(np.pi), 1.0),
        }

    with pytest.raises(prelite.PreliteError, match="output plain is off by 6") as caught:
        prelite.verify(save(steering(1)), file_of(save(steering(-1))))
    wrong = {
        o.output for call in caught.value.verification.calls for o in call.outputs if o.problem
    }
    assert wrong == {"plain"}


@pytest.mark.parametrize("mask", [np.float32(-99.9), weights(16), np.float32(0)], ids="abc")
def test_a_dropped_mask_is_not_rounding(save, mask):
    def masked(x):
        return tf.where(tf.reduce_any(x != mask, -1, True), tf.sin(x + 1), 0)

    samples = normal(6, 4, 16)
    samples[:2, 2:] = mask
    unmasked = file_of(save(lambda x: tf.sin(x + 1), (1, 4, 16)))
    with pytest.raises(prelite.PreliteError, match="is off by"):
        prelite.verify(save(masked, (1, 4, 16)), unmasked, inputs=samples)


def test_a_random_output_still_has_a_shape(save):
    noisy = save(lambda x: x + 0.01 * tf.random.normal([1, 16]))
    with pytest.raises(prelite.PreliteError, match=r"has shape \[1, 2\], not \[1, 16\]"):
        prelite.verify(noisy, file_of(save(lambda x: x[:, :2])))


def test_a_file_that_cannot_run_fails_also_where_its_source_cannot(save):
    model = save(lambda x: tf.gather(weights(4), tf.cast(tf.abs(x), "int32") + 4))
    with pytest.raises(prelite.PreliteError, match="neither the file nor its source runs"):
        prelite.convert(model)


def test_a_file_that_runs_where_only_its_source_rejects_is_partial(save):
    def asserting(x):
        with tf.control_dependencies([tf.Assert(tf.reduce_all(x == 12345.678), ["bad"])]):
            return x * 2

    assert prelite.verify(save(asserting), file_of(save(lambda x: x * 2))).status == "partial"


@pytest.mark.parametrize(("gain", "passes"), [(1, True), (1.2, False)])
def test_a_file_may_be_as_close_to_float64_as_its_source(save, gain, passes):
    """The source keeps steps of 1/64 of each value, which no change in the last bits reveals."""
    offset = tf.Variable(131072.0)
    coarse = save(lambda x: tf.tanh(x) + offset - offset, variables=offset)
    file, samples = file_of(save(lambda x: gain * tf.tanh(x))), normal(8, 16)
    if passes:
        [note, *_] = prelite.verify(coarse, file, inputs=samples).notes
        assert "as close to a float64 run" in note
    else:
        with pytest.raises(prelite.PreliteError, match="is off by"):
            prelite.verify(coarse, file, inputs=samples)


def test_float64_reaches_past_ops_that_have_no_kernel_for_it():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", (1, 4, 4, 1), "x")
        small = tf.identity(tf.image.resize(tf.sin(x), (2, 2)), "small")
        tf.subtract(tf.abs(small + 1e9), 1e9, "y")
    widen(widened := graph.as_graph_def())
    expected, rounded = sessions.run(graph.as_graph_def(), ["small:0", "y:0"], x=normal(1, 4, 4, 1))
    assert expected.all() and not rounded.any()
    np.testing.assert_allclose(
        sessions.run(widened, "y:0", x=normal(1, 4, 4, 1)), expected, 0, 1e-6
    )


def test_a_replay_changes_a_sum_of_n_terms_by_the_root_of_n(tmp_path):
    def function(x):
        return {"mean": tf.reduce_mean(x, 1), "count": tf.reduce_sum(tf.cast(x > 0, "float32"), 1)}

    folder = modules.save(tmp_path, main=(function, {"x": tf.TensorSpec((3, None))}))
    source, calls = Source(SavedGraph(folder, ("serve",))), [Call("main", {"x": normal(3, 400)})]
    [before], [after] = source.run(calls), source.variant(1, 1e-3).run(calls)
    np.testing.assert_allclose(abs(after["mean"] / before["mean"] - 1), 0.02, rtol=1e-3)
    np.testing.assert_array_equal(after["count"], before["count"])


@pytest.mark.parametrize(("gain", "passes"), [(1, True), (1.01, False)])
def test_scores_may_tie_where_a_picture_is_blank(save, gain, passes):
    def best(x, order, gain=1):
        scores = tf.nn.conv2d(x / 127.5 - 1, weights(2, 2, 3, 1), 2, "VALID")
        places = np.arange(64, dtype=np.float32)[::order]
        top = tf.math.top_k(tf.reshape(scores, [-1])[::order], 40)
        return {"places": gain * tf.gather(places, top.indices), "scores": top.values}

    pictures = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3)).astype(np.float32)
    pictures[0], pictures[1, 8:], pictures[2] = 0, 0, 200
    model = save(lambda x: best(x, 1), (1, 16, 16, 3))
    reversed_ties = file_of(save(lambda x: best(x, -1, gain), (1, 16, 16, 3)))
    if passes:
        assert prelite.verify(model, reversed_ties, inputs=pictures).status == "passed"
    else:
        with pytest.raises(prelite.PreliteError, match="output places is off by"):
            prelite.verify(model, reversed_ties, inputs=pictures)


def test_a_loop_of_the_file_that_never_ends_is_named(save, monkeypatch):
    def halving(factor):
        def function(x):
            above = lambda x: tf.reduce_max(tf.abs(x)) > 0.5  # noqa: E731
            return tf.while_loop(above, lambda x: [x * factor], [x], name="halving")[0]

        return save(function)

    monkeypatch.setattr(deadlines, "_LEAST_SECONDS", 1)
    monkeypatch.setattr(deadlines, "_SLOWDOWN", 1)
    with pytest.raises(prelite.PreliteError, match=r"in the file, the loop .* does not end within"):
        prelite.verify(halving(0.5), file_of(halving(-1.0)))


def test_the_deadline_grows_with_the_time_of_the_source():
    assert deadlines.deadline_after(0, 7) == 20
    assert deadlines.deadline_after(14, 7) == 20 + 300 * 2
    assert deadlines.first_deadline(bytes(10**6), may_not_end=True) == 22
    assert deadlines.first_deadline(bytes(10**6), may_not_end=False) == 660
