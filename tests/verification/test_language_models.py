"""A quantized language model is judged by its next-token distributions."""

import json
from functools import cache

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

import prelite
from fixtures.attention import attend
from fixtures.language_models import TOKENS, WIDTH, WORDS, language_model, lopsided_table
from fixtures.small_files import run, samples_of
from prelite.quantization import error_meter
from prelite.verification.judge import Judge, Limits, Sample
from prelite.verification.long_runs import long_runs

ENDS = {
    "logits": None,
    "log-probabilities": lambda graph, y: graph.op("LOG_SOFTMAX", y),
    "probabilities": lambda graph, y: graph.op("SOFTMAX", y, options=schema.SoftmaxOptionsT(1.0)),
}


def softmax(logits, axis):
    exponentials = np.exp(logits - logits.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def relative_entropy(wanted, found):
    return wanted * np.log(wanted / found)


@cache
def quantized(mode, end=None):
    return prelite.convert(language_model(end=end), quantize=mode, verify=False).content


def divergence(verification, output="y"):
    found = {each.output: each.kl_divergence for each in verification.calls[0].outputs}
    return found[output]


@pytest.mark.parametrize("end", ENDS)
def test_the_mean_divergence_is_reported(end):
    source, content = language_model(end=ENDS[end]), quantized("int4", ENDS[end])
    found = prelite.verify(source, content, inputs=TOKENS)
    pair = [run(each, samples_of(x=TOKENS))["y"] for each in (source, content)]
    pair = pair if end == "probabilities" else [softmax(each, -1) for each in pair]
    assert found.status == "passed" and divergence(found, "rows") is None
    assert divergence(found) == pytest.approx(relative_entropy(*pair).sum(-1).mean(), 0.05)
    assert any(f"y: KL divergence {divergence(found):.2g}" in each for each in found.notes)


@pytest.mark.parametrize(
    "how",
    [{"end": lambda graph, y: graph.op("LOGISTIC", y)}, {"head": lopsided_table()[1:]}],
    ids=["independent labels", "another size"],
)
def test_other_outputs_are_judged_by_their_noise(how):
    source = language_model(**how)
    content = prelite.convert(source, quantize="float16", verify=False).content
    assert divergence(prelite.verify(source, content, inputs=TOKENS)) is None


SPOILED = {
    "other weights": {"jitter": 0.1},
    "a gain": {"end": lambda graph, y: graph.op("MUL", y, 1.05)},
    "a shifted position": {"end": lambda graph, y: graph.op("GATHER", y, [0, 0, 1, 2, 3, 4])},
}


@pytest.mark.parametrize("case", SPOILED)
def test_the_file_of_another_model_fails(case):
    with pytest.raises(prelite.PreliteError, match="output y is not the model's"):
        prelite.verify(language_model(**SPOILED[case]), quantized("dynamic"), inputs=TOKENS)


def test_a_large_common_offset_hides_no_other_weights():
    def end(graph, y):
        offsets = np.random.default_rng(0).normal(0, 300, (WORDS, 1))
        return graph.op("ADD", y, graph.op("GATHER", offsets, graph.subgraph.inputs[0]))

    with pytest.raises(prelite.PreliteError, match="output y is not the model's"):
        prelite.verify(
            language_model(end=end, jitter=0.1), quantized("dynamic", end), inputs=TOKENS
        )


def judged(expected, actual, mode="dynamic"):
    pairs = enumerate(zip(np.float32(expected), np.float32(actual), strict=True))
    samples = [Sample(number, 0, False, *pair) for number, pair in pairs]
    return Judge("y", samples, Limits(None, mode, vocabularies={50}))


def test_only_what_changes_the_distributions_is_noise():
    normal = np.random.default_rng(0).normal
    logits, noise = normal(size=(2, 20, 1, 4, 50))
    logits[..., 0] = -np.inf
    assert not judged(3 * logits, 3 * logits + normal(0, 30, (20, 1, 4, 1))).fails
    assert judged(3 * logits, 3 * logits + 0.6 * noise).fails
    assert not judged(3 * logits, 3 * logits + 0.6 * noise, "int4").fails
    assert judged(logits / 100, logits / 100 + noise / 100).fails
    assert judged(softmax(logits, -1), 0 * noise, "int8").fails
    lost = 3 * logits + noise / 100
    lost[7] = lost[8]
    assert judged(3 * logits, lost).lost_calls == [7]


def decoder(delay):
    """Each step sees the token before it too, or with a `delay` of 2 the one before that."""
    model, table = tf.Module(), np.float32(lopsided_table())

    def forward(x):
        rows = tf.gather(table, x) - table.mean(0)
        past = tf.pad(rows, [[0, 0], [2, 0], [0, 0]])
        kernel = np.zeros((3, WIDTH, 1), np.float32)
        kernel[[2, 2 - delay]] = 6
        hidden = tf.nn.depthwise_conv2d(past[:, None], kernel[None], [1] * 4, "VALID")[:, 0]
        return {"y": tf.matmul(tf.tanh(hidden), table, transpose_b=True)}

    model.run = tf.function(forward, input_signature=[tf.TensorSpec((1, None), "int32", "x")])
    return model


def test_a_stream_is_judged_in_the_same_way():
    result = prelite.convert(decoder(1), streaming=True, quantize="dynamic")
    report = json.loads(result.report.to_json())["verification"]
    assert report["status"] == "passed"
    assert 0 < report["calls"][0]["outputs"][0]["kl_divergence"] < 0.01
    with pytest.raises(prelite.PreliteError, match="output y is not the model's"):
        prelite.verify(decoder(2), result.content, streaming=True)


@pytest.mark.parametrize("has_samples", [False, True])
def test_the_search_gives_attention_a_long_run_only_on_real_tokens(monkeypatch, has_samples):
    model, table = tf.Module(), np.float32(lopsided_table()[:, :8])
    model.run = tf.function(
        lambda x: tf.matmul(attend(tf.gather(table, x)), table, transpose_b=True),
        input_signature=[tf.TensorSpec((1, None), "int32", "x")],
    )
    tried = []

    def recorded(*arguments):
        tried.extend(trials := long_runs(*arguments))
        return trials

    monkeypatch.setattr(error_meter, "long_runs", recorded)
    inputs = TOKENS if has_samples else None
    prelite.convert(model, streaming=True, quantize="dynamic", inputs=inputs)
    assert bool(tried) == has_samples
