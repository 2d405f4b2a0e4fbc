"""These tests feed causal attention in chunks, and compare it with TensorFlow on the whole."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import prelite
from fixtures import attention, oracle
from fixtures.attention import LONGEST, attend, distance, masked, selected, steps, triangle
from fixtures.modules import save, weights
from fixtures.streams import assert_streams, convert, feed, network

OPEN = {"x": tf.TensorSpec([2, None, 8])}
OF_OPEN_LENGTH = attention.MASKS | attention.SHARED_HEADS | attention.POSITIONS
KINDS = OF_OPEN_LENGTH | attention.OF_FIXED_LENGTH
WITH_CAPACITY = {"constant_cut", "table_cut", "table_looked_up", "relative_table"}
WITH_CAPACITY |= {"constant_triangle", "bias_for_each_pair", *attention.SHIFTS}
SIGNAL = oracle.normal(2, LONGEST, 8) / 4


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """Return each kind's conversion. Kinds of the same length are signatures of one model."""
    found, fixed = {}, {"x": tf.TensorSpec([2, LONGEST, 8])}
    for names, inputs in (OF_OPEN_LENGTH, OPEN), (attention.OF_FIXED_LENGTH, fixed):
        signatures = {name: (KINDS[name], inputs) for name in names}
        folder = save(tmp_path_factory.mktemp("attention") / "model", **signatures)
        found |= dict.fromkeys(names, prelite.convert(folder, streaming=True, verify=False))
    return found


def last_states(content, signature, length):
    runner = Interpreter(model_content=content).get_signature_runner(signature)
    details = runner.get_input_details()
    states = {name: np.zeros(d["shape"], d["dtype"]) for name, d in details.items() if name != "x"}
    for _ in range(length):
        results = runner(x=SIGNAL[:, :1], **states)
        states = {name: results[name] for name in states}
    return states


@pytest.mark.parametrize("name", KINDS)
def test_a_prompt_and_then_single_steps_give_the_whole_sequence(kinds, name):
    for chunks in [5, 1, 1, 2, 1], [1], [LONGEST]:
        got = np.concatenate(feed(kinds[name].content, SIGNAL, chunks, name), 1)
        np.testing.assert_allclose(got, KINDS[name](tf.constant(SIGNAL)), atol=1e-4)
    capacity = kinds[name].report.signatures[name].stream.capacity
    assert capacity == (LONGEST if name in WITH_CAPACITY else None)


@pytest.mark.parametrize(
    ("name", "heads", "rows"),
    [
        ("ranges", 4, 11),
        ("window", 4, 3),
        ("window_for_each_head", 4, 3),
        ("constant_window", 4, 2),
        *((name, 2, 11) for name in ("repeated", "broadcast", "gathered", "grouped_einsum")),
        ("one_for_all", 1, 11),
    ],
)
def test_the_cache_holds_each_head_once_and_only_the_steps_that_are_seen(kinds, name, heads, rows):
    states = last_states(kinds[name].content, name, 10).values()
    assert sorted(each.shape for each in states) == [(1,), *[(2, heads, rows, 2)] * 2]


@pytest.mark.parametrize("name", sorted(WITH_CAPACITY))
def test_a_call_past_the_capacity_fails(kinds, name):
    last_states(kinds[name].content, name, LONGEST)
    with pytest.raises(RuntimeError, match="out of bounds"):
        last_states(kinds[name].content, name, LONGEST + 1)


def test_relative_positions_in_a_window_go_on_past_the_length_of_the_model(kinds):
    signal, name = oracle.normal(2, 3 * LONGEST, 8) / 4, "shifted_in_a_window"
    got = np.concatenate(feed(kinds[name].content, signal, [2 * LONGEST + 1, 1], name), 1)
    for start in 0, 9, 2 * LONGEST:
        want = KINDS[name](tf.constant(signal[:, start : start + LONGEST]))
        np.testing.assert_allclose(got[:, start + 2 : start + LONGEST], want[:, 2:], atol=1e-4)


def test_a_shift_that_takes_the_scores_of_other_queries_is_refused(tmp_path):
    """The first step's score comes from a row of the table that a true shift could pick."""

    def shifted(x):
        scores = tf.pad(x @ weights(8, 2 * LONGEST), [[0, 0], [0, 0], [0, 1]])
        return tf.reshape(scores, [-1, 2 * LONGEST + 1, LONGEST])[:, 1 : LONGEST + 1]

    def forward(x):
        return tf.nn.softmax(selected(tf.matmul(x, x, transpose_b=True) + shifted(x), x)) @ x

    inputs = {"x": tf.TensorSpec([2, LONGEST, 8])}
    with pytest.raises(prelite.PreliteError, match="cannot stream"):
        convert(save(tmp_path / "model", serving_default=(forward, inputs)), verify=False)


def test_relative_positions_stream_at_a_lower_rate_than_the_inputs(tmp_path):
    def forward(x):
        shifted = attention.biased(attention.SHIFTS["shifted_with_zeros"])
        return shifted(tf.nn.avg_pool1d(x, 2, 2, "VALID"))

    inputs = {"x": tf.TensorSpec([None, LONGEST, 8])}
    folder = save(tmp_path / "model", serving_default=(forward, inputs))
    assert_streams(folder, SIGNAL, want=forward(SIGNAL), verify=False)


@pytest.mark.parametrize("mask", [lambda s, x: s, selected], ids=["unmasked", "causal"])
def test_a_whole_input_keeps_what_its_relative_shift_gives_for_later_steps(tmp_path, mask):
    """The encoder's input is as long as the streamed one, so its attention is analyzed too."""

    def forward(x, memory):
        def scores(s, x):
            return mask(s + attention.SHIFTS["shifted_with_a_pad"](x), x)

        return attend(x) + tf.reduce_mean(attend(memory, scores), 1, True)

    inputs = dict.fromkeys(("x", "memory"), tf.TensorSpec([2, LONGEST, 8]))
    result, _ = convert(save(tmp_path / "model", serving_default=(forward, inputs)), verify=False)
    memory = SIGNAL[::-1].copy()
    got = np.concatenate(feed(result.content, SIGNAL, [5, 1], memory=memory), 1)
    np.testing.assert_allclose(got, forward(tf.constant(SIGNAL), tf.constant(memory)), atol=1e-4)


NOT_CAUSAL = "attention that is not causal"
REFUSED = {
    "unmasked": (masked(lambda s, x: s), NOT_CAUSAL),
    "one_ahead": (masked(lambda s, x: tf.where(distance(x) >= -1, s, -1e9)), NOT_CAUSAL),
    "far_ahead": (
        masked(lambda s, x: tf.where((distance(x) >= 0) | (distance(x) < -5000), s, -1e9)),
        NOT_CAUSAL,
    ),
    "weak_fill": (masked(lambda s, x: s + (triangle(x) - 1) * 100), NOT_CAUSAL),
    "zero_scores": (masked(lambda s, x: s * triangle(x)), NOT_CAUSAL),
    "fill_undone": (masked(lambda s, x: tf.tanh(selected(s, x))), NOT_CAUSAL),
    "masked_too_late": (
        lambda x: attend(x, lambda s, x: s, lambda s: tf.nn.softmax(s) * triangle(x)),
        NOT_CAUSAL,
    ),
    "one_head_ahead": (
        masked(
            lambda s, x: tf.where(distance(x) >= np.int32([0, 0, -1, 0])[:, None, None], s, -1e9)
        ),
        NOT_CAUSAL,
    ),
    "softmax_over_heads": (masked(selected, weigh=lambda s: tf.nn.softmax(s, 1)), "Softmax"),
    "backwards": (masked(lambda s, x: tf.where(distance(x) <= 0, s, -1e9)), NOT_CAUSAL),
    "without_itself": (
        masked(lambda s, x: tf.where(distance(x) > 0, s, -1e9)),
        "hides each step from itself",
    ),
    "from_the_end": (
        lambda x: attend(x + tf.cast(steps(x) - tf.range(steps(x)), tf.float32)[:, None]),
        "length of the whole sequence",
    ),
    "gain_from_the_end": (
        masked(lambda s, x: selected(s * tf.cast(tf.range(1 - steps(x), 1), tf.float32), x)),
        "length of the whole sequence",
    ),
    "scaled_by_length": (
        masked(lambda s, x: selected(s / tf.cast(steps(x), tf.float32), x)),
        "length of the whole sequence",
    ),
    "shifted": (
        attention.biased(attention.SHIFTS["shifted_with_zeros"]),
        "relative positions, export it with a fixed length",
    ),
    "weights": (
        lambda x: tf.nn.softmax(selected(tf.matmul(x, x, transpose_b=True), x)),
        "each pair of steps",
    ),
}


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    signatures = {name: (function, OPEN) for name, (function, _) in REFUSED.items()}
    return save(tmp_path_factory.mktemp("refused") / "model", **signatures)


@pytest.mark.parametrize("name", REFUSED)
def test_what_depends_on_later_steps_is_refused(refused, name):
    with pytest.raises(prelite.PreliteError, match=REFUSED[name][1]):
        prelite.convert(refused, signatures=[name], streaming=True, verify=False)


def causal_layer(x):
    return x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)


def test_attention_behind_strided_windows_skips_their_warm_up():
    front = layers.Conv1D(8, 3, 2), layers.GRU(8, return_sequences=True)
    back = layers.DepthwiseConv1D(3, padding="same")
    model = network((None, 3), *front, causal_layer, back)
    stream = assert_streams(model, oracle.normal(2, 40, 3) / 4)
    assert (stream.step_multiple, stream.has_attention) == (2, True)


def test_a_call_past_the_capacity_fails_also_behind_a_warm_up():
    model = network((LONGEST, 8), layers.Conv1D(8, 3), causal_layer)
    result, stream = convert(model, batch_size=2, verify=False)
    assert stream.capacity == LONGEST
    got = np.concatenate(feed(result.content, SIGNAL, [1]), 1)
    np.testing.assert_allclose(got[:, 2:], model(SIGNAL), atol=1e-4)
    with pytest.raises(RuntimeError, match="out of bounds"):
        feed(result.content, np.tile(SIGNAL, (1, 2, 1))[:, : LONGEST + 1], [1])


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    table, places = tf.constant(weights(20, 8)), tf.constant(weights(LONGEST, 8))

    def forward(x, mask):
        y = tf.gather(table, x) + tf.gather(places, tf.cumsum(mask, 1) * mask - 1)
        padding = (1 - tf.cast(mask, tf.float32))[:, None, None] * -1e4
        y += attend(y, lambda s, x: selected(s, x) + padding)
        return tf.matmul(y, table, transpose_b=True)

    inputs = dict.fromkeys(("x", "mask"), tf.TensorSpec([1, None], tf.int32))
    folder = save(tmp_path_factory.mktemp("language") / "model", serving_default=(forward, inputs))
    tokens = np.random.default_rng(0).integers(20, size=(1, LONGEST), dtype=np.int32)
    return folder, tokens, forward(tokens, np.ones_like(tokens)).numpy()


def test_a_mask_input_is_dropped_and_variables_grow_until_a_reset(language_model):
    folder, tokens, expected = language_model
    result, stream = convert(folder, state="variables")
    assert (stream.dropped_masks, stream.capacity) == ({"mask": "int32"}, LONGEST)
    assert result.report.verification.status == "passed"
    lite = Interpreter(model_content=result.content)
    step, reset = map(lite.get_signature_runner, ("serving_default", "reset"))
    for cuts in [5, 6, 7], [1, 2, 9]:
        got = [step(x=part)["output_0"] for part in np.split(tokens, cuts, 1)]
        np.testing.assert_allclose(np.concatenate(got, 1), expected, atol=1e-4)
        reset()


def test_states_of_a_fixed_size_hold_the_capacity_and_then_repeat_its_last_position(language_model):
    folder, tokens, expected = language_model
    content = convert(folder, runtime="micro")[0].content
    got = np.concatenate(feed(content, np.tile(tokens, 2), [1]), 1)
    np.testing.assert_allclose(got[:, :LONGEST], expected, atol=1e-4)
    assert np.isfinite(got).all()


def test_a_mask_leaves_quantized_scores_their_resolution(language_model):
    folder, tokens, expected = language_model
    samples = np.random.default_rng(1).integers(20, size=(12, LONGEST), dtype=np.int32)
    options = {"quantize": "int16x8", "calibration": samples, "keep_float": [], "verify": False}
    got = np.concatenate(feed(convert(folder, **options)[0].content, tokens, [5, 1]), 1)
    np.testing.assert_allclose(got, expected, atol=0.03 * np.abs(expected).max())


def test_states_of_a_fixed_size_need_a_limit(tmp_path):
    folder = save(tmp_path / "model", serving_default=(attend, OPEN))
    with pytest.raises(prelite.PreliteError, match="no fixed length, position table or limited"):
        convert(folder, runtime="micro")


def test_an_encoders_output_stays_whole_and_padded_keys_stay_hidden():
    x, memory = keras.Input((None,), dtype="int32", name="x"), keras.Input((None, 8), name="memory")
    y = causal_layer(layers.Embedding(9, 8, mask_zero=True, embeddings_initializer="he_normal")(x))
    model = keras.Model([x, memory], layers.MultiHeadAttention(2, 4)(y, memory))
    result, stream = convert(model, batch_size=1)
    assert (stream.input_axes, stream.differs_at_padding) == ({"x": 1}, True)
    assert result.report.verification.status == "passed"
    tokens, encoded = np.int32([[0, 3, 0, 8, 1, 0, 2]]), oracle.normal(1, 5, 8)
    got = np.concatenate(feed(result.content, tokens, [3, 1], memory=encoded), 1)
    expected = np.array(model([tokens, encoded]))
    np.testing.assert_allclose(got[tokens != 0], expected[tokens != 0], atol=1e-4)


def test_an_input_that_is_more_than_a_mask_is_kept(tmp_path):
    def with_gaps(x, times):
        gaps = tf.abs(times[:, :, None] - times[:, None])
        is_real = (times > 0)[:, None, None]
        return attend(x, lambda s, x: selected(tf.where(is_real, s - gaps[:, None], -1e9), x))

    inputs = OPEN | {"times": tf.TensorSpec([2, None])}
    _, stream = convert(save(tmp_path / "model", serving_default=(with_gaps, inputs)), verify=False)
    assert (stream.input_axes, stream.dropped_masks) == ({"x": 1, "times": 1}, {})


def test_verification_feeds_the_whole_capacity(tmp_path):
    def model(name, last):
        places = np.concatenate([weights(199, 8), np.full((1, 8), last, np.float32)])
        inputs = {"x": tf.TensorSpec([1, None, 8])}
        function = lambda x: attend(x / 4 + tf.constant(places)[: steps(x)])  # noqa: E731
        return save(tmp_path / name, serving_default=(function, inputs))

    content = convert(model("first", 0))[0].content
    with pytest.raises(prelite.PreliteError, match="verification failed"):
        prelite.verify(model("second", 1), content, streaming=True)
