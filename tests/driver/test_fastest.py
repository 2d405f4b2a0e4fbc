"""Whatever `fastest` chooses must be right. Which form is the fastest is for the benchmarks."""

import pytest
import tensorflow as tf

import prelite
from fixtures import loops, oracle
from fixtures.modules import save, weights
from prelite.driver.fastest import advice
from prelite_passes.pipeline import Layer
from prelite_passes.recurrent.forms import EXACT_FORMS, Forms

CALLS = [{"x": oracle.normal(1, 5, 3, seed=seed)} for seed in range(2)]


def reset_after_gru(x):
    def cell(x, h):
        (xz, xr, xh), (hz, hr, hh) = (
            tf.split(value, 3, 1)
            for value in (x @ weights(3, 12), h @ weights(4, 12) + weights(12))
        )
        z = tf.sigmoid(xz + hz)
        return [z * h + (1 - z) * tf.tanh(xh + tf.sigmoid(xr + hr) * hh)]

    return loops.run(x, cell, states=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def layers(*cases):
        def function(x):
            outputs = {}
            for case in cases:
                with tf.name_scope(case.__name__):
                    outputs[case.__name__] = case(x)
            return outputs

        return function, {"x": tf.TensorSpec([1, 5, 3])}

    every = layers(loops.plain, loops.textbook_gru, loops.elman, reset_after_gru)
    return save(tmp_path_factory.mktemp("forms") / "model", every=every, one=layers(loops.plain))


@pytest.mark.parametrize("form", EXACT_FORMS)
def test_every_form_gives_the_models_numbers(model, form):
    recurrent = "plain=fused" if form == "fused" else form
    result = prelite.convert(model, signatures=["every"], recurrent=recurrent, verify=False)
    assert {layer.cell for layer in result.report.layers} == {
        "lstm",
        "gru",
        "gru_reset_before",
        "simple",
    }
    assert form in {layer.form for layer in result.report.layers}
    oracle.assert_matches(result.content, oracle.source(model, "every"), CALLS, "every")


@pytest.mark.parametrize(
    ("runtime", "forms"),
    [("interpreter", {*EXACT_FORMS}), ("compiled", {*EXACT_FORMS} - {"fused"})],
)
def test_the_reported_flags_repeat_the_choice(model, runtime, forms):
    options = {"signatures": ["one"], "runtime": runtime}
    result = prelite.convert(model, recurrent="fastest", **options)
    timings = result.report.timings
    assert {timing.form for timing in timings} == forms
    (layer,) = result.report.layers
    times = {timing.form: timing.microseconds for timing in timings}
    assert times[layer.form] == min(times.values())
    again = ";".join(result.report.reproduce[1::2])
    assert (
        prelite.convert(model, recurrent=again, verify=False, **options).content == result.content
    )


def test_a_large_fused_layer_points_to_fastest():
    layers = [Layer("small", "lstm", "fused", 20), Layer("large", "lstm", "fused", 128)]
    assert [note.partition(":")[0] for note in advice(layers, Forms())] == ["large"]
    assert not advice(layers, Forms("fused"))
