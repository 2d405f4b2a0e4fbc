"""The calls that come from a graph, judged by the values and the shapes that they hold."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from tensorflow.compiler.tf2xla.python import xla

from fixtures import modules, small_files
from fixtures.modules import weights
from prelite.driver.context import new_context
from prelite.formats import io
from prelite.formats.saved_model.serving import keep_for_serving
from prelite.formats.saved_model.vocabularies import embed_vocabularies
from prelite.verification import inputs
from prelite.verification.specs import file_input_specs, input_specs
from prelite_passes.pipeline import PassManager
from prelite_passes.presets.for_tflite import PrepareForTflite

WORDS = [f"w{n}".encode() for n in range(15)]
KEYS = [900 + 7 * n for n in range(50)]
SCALAR, ROWS = tf.TensorSpec([], tf.int32), tf.TensorSpec([None], tf.int32)
UNRANKED, SEQUENCE = tf.TensorSpec(None), tf.TensorSpec([None, None, 2])


def table(*shape):
    return tf.constant(weights(*shape))


def summed_steps(i, x):
    return tf.while_loop(lambda n, _: n < i, lambda n, y: (n + 1, y + x[n]), (0, 0.0))[1]


def dropout(x, keep):
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


def convolved(x, padding="SAME"):
    return tf.nn.conv2d(x, weights(3, 3, 2, 4), 1, padding)


def causal(x):
    padded = tf.pad(x, [[0, 0], [4, 0], [0, 0]])
    return tf.nn.max_pool1d(
        tf.nn.conv1d(padded, weights(3, 2, 2), 1, "VALID", dilations=2), 2, 2, "VALID"
    )


RANGES = {
    "row": (lambda i: table(90, 2)[i], 0, 89),
    "shifted_row": (lambda i: tf.gather(table(90, 2), i - 1), 1, 90),
    "window": (lambda i: table(3, 90)[..., i : i + 4], 0, 86),
    "slice": (lambda i: tf.slice(table(3, 90), [0, i], [2, 10]), 0, 80),
    "prefix": (lambda i: table(3, 90)[None, :, :i], 1, 90),
    "positions": (lambda i: tf.gather(table(90, 2), i + tf.range(8)), 0, 82),
    "cache": (lambda i: xla.dynamic_update_slice(table(2, 90), table(2, 3), [0, i]), 0, 87),
    "scatter": (lambda i: tf.tensor_scatter_nd_update(table(2, 90), [[1, i]], [2.0]), 0, 89),
    "length": (lambda i: tf.sequence_mask(i, 90), 1, 90),
    "last_position": (lambda i: tf.range(90) <= i, 0, 89),
    "ring": (lambda i: table(30, 2)[i % 30], 0, 60),
    "clamp": (lambda i: table(90, 2)[tf.minimum(i, 89)], 0, 90),
    "loop": (lambda i: summed_steps(i, table(90)), 1, 90),
    "top": (lambda i: tf.math.top_k(table(90), i)[0], 1, 90),
}


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (path := folder / "words.txt").write_bytes(b"\n".join(WORDS))
    columns = tf.string, tf.lookup.TextFileIndex.WHOLE_LINE, tf.int64, -1
    words = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(path), *columns), -1)
    keys = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(KEYS, weights(50)), 0)
    text, matrix = tf.TensorSpec([1], tf.string), tf.TensorSpec([None, 3])

    def one(function, spec):
        return lambda x: function(x), {"x": spec}

    def split(x):
        return words.lookup(tf.raw_ops.StringSplitV2(input=tf.strings.lower(x), sep=",").values)

    def columns(x):
        ids = tf.cast(x[:, 0], tf.int32), tf.cast(x[:, 2:], tf.int32)
        return tf.gather(table(5), ids[0]), tf.gather(table(70), ids[1]), x[:, 1]

    signatures = {name: one(each[0], SCALAR) for name, each in RANGES.items()} | {
        "words": one(words.lookup, text),
        "sentences": one(split, text),
        "keys": one(keys.lookup, ROWS),
        "columns": one(columns, matrix),
        "missing": one(lambda x: tf.where(x[:, 0] == -999, 0.0, x[:, 1]), matrix),
        "guarded": one(lambda x: tf.gather(table(9), tf.where(x == -1, 0, x)), ROWS),
        "picture": one(lambda x: convolved(tf.nn.max_pool2d(x / 2, 1, 1, "SAME")), UNRANKED),
        "one_picture": one(lambda x: convolved(tf.expand_dims(x, 0)), UNRANKED),
        "flat": one(lambda x: tf.reshape(x, [-1, 4, 5]), UNRANKED),
        "valid": one(lambda x: convolved(x, "VALID"), tf.TensorSpec([1, None, None, 2])),
        "causal": one(causal, SEQUENCE),
        "steps": one(lambda x: x[:, 1:] - x[:, :-1], SEQUENCE),
        "epsilon": one(lambda x: x * tf.math.rsqrt(x * x + 1e-6), matrix),
        "biased": one(lambda x: tf.math.rsqrt((x + weights(3)) ** 2 + 1e-6), matrix),
        "keep": (dropout, {"x": matrix, "keep": UNRANKED}),
        "rate": (lambda x, p: tf.nn.dropout(x, p), {"x": matrix, "p": UNRANKED}),
        "rounding": one(lambda x: tf.floor(x + tf.random.uniform(tf.shape(x))), UNRANKED),
        "open_length": (
            lambda x, n: tf.sequence_mask(n, tf.shape(x)[1]),
            {"x": SEQUENCE, "n": ROWS},
        ),
        "broadcast": (lambda x, y: tf.tanh(x) + y, {"x": matrix, "y": matrix}),
        "joined": (lambda x, y: tf.concat([x, y], 1), {"x": matrix, "y": matrix}),
    }
    module = io.load(modules.save(folder / "saved", [words, keys], **signatures))
    keep_for_serving(module, list(signatures))
    PassManager(PrepareForTflite.flattening()).run(module, context := new_context())
    embed_vocabularies(module, context)
    return input_specs(module, context)


def usual(specs):
    return inputs.covering_series(specs, inputs.candidate_sizes(specs)[0])


def extremes(specs):
    return inputs.extremes(specs, inputs.candidate_sizes(specs)[0])


def values(specs, name="x"):
    return np.concatenate([call[name].ravel() for call in usual(specs)]).tolist()


@pytest.mark.parametrize("name", RANGES)
def test_five_calls_reach_both_ends_of_an_index(specs, name):
    found = values(specs[name])
    assert (len(found), min(found), max(found)) == (5, *RANGES[name][1:])


def test_a_length_reaches_the_open_size_of_each_call_and_zero(specs):
    calls = usual(specs["open_length"])
    assert all(1 <= call["n"].min() <= call["n"].max() <= call["x"].shape[1] for call in calls)
    full = {call["x"].shape[1] for call in calls if call["n"].max() == call["x"].shape[1]}
    assert full == {5, 7}
    assert any(not call["n"].any() for call in extremes(specs["open_length"]))


def test_each_column_has_its_own_range(specs):
    rows = np.concatenate([call["x"] for call in usual(specs["columns"])])
    assert rows[:, 0].max() == 4 and 4 < rows[:, 2].max() < 70
    assert (rows[:, 1] % 1).any() and not (rows[:, ::2] % 1).any()


@pytest.mark.parametrize(("name", "known"), [("words", WORDS), ("keys", KEYS)])
def test_every_key_occurs_and_so_does_an_unknown_one(specs, name, known):
    assert set(values(specs[name])) > set(known)


def test_text_that_the_graph_splits_comes_in_sentences(specs):
    sentences = [each.lower().split(b",") for each in values(specs["sentences"])]
    assert {word for each in sentences for word in each} > set(WORDS)
    assert min(map(len, sentences)) == 1 and max(map(len, sentences)) > 4


def test_a_value_that_the_graph_tests_for_occurs_where_it_looks(specs):
    assert any(-999 in call["x"][:, 0] for call in usual(specs["missing"]))
    assert {-1, 0, 8} <= set(values(specs["guarded"])) <= set(range(-1, 9))
    assert specs["guarded"]["x"].index_limit is None, "a sample may hold -1"


@pytest.mark.parametrize(
    ("name", "shape"), [("picture", (1, 5, 5, 2)), ("one_picture", (1, 5, 2)), ("flat", (1, 20))]
)
def test_an_unknown_rank_is_what_its_reader_needs(specs, name, shape):
    assert usual(specs[name])[0]["x"].shape == shape


@pytest.mark.parametrize(("name", "key", "value"), [("keep", "keep", 1), ("rate", "p", 0)])
def test_dropout_is_off_in_every_call(specs, name, key, value):
    calls = [*usual(specs[name]), *extremes(specs[name])]
    assert {call[key].tolist() for call in calls} == {value}


def test_data_that_is_rounded_at_random_is_no_keep_probability(specs):
    assert len(set(values(specs["rounding"]))) > 5


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("open_length", {(3, 1, 2)}),
        ("steps", {(3, 2, 2)}),
        ("causal", {(3, 2, 2)}),
        ("valid", {(1, 3, 7, 2), (1, 7, 3, 2)}),
    ],
)
def test_each_open_length_is_tried_as_short_as_the_graph_allows(specs, name, shapes):
    seen = [{call["x"].shape for call in each(specs[name])} for each in (extremes, usual)]
    assert seen[0] - seen[1] == shapes


@pytest.mark.parametrize(("name", "unequal"), [("broadcast", {(1, 3), (3, 1)}), ("joined", set())])
def test_sizes_are_unequal_only_where_they_broadcast(specs, name, unequal):
    batches = {(len(call["x"]), len(call["y"])) for call in extremes(specs[name])}
    assert batches - {(1, 1)} == unequal


@pytest.mark.parametrize(("name", "small"), [("epsilon", [1e-3]), ("biased", [])])
def test_small_values_are_tried_where_they_reach_an_epsilon(specs, name, small):
    peaks = [np.abs(call["x"]).max() for call in extremes(specs[name])]
    assert [each for each in peaks if 0 < each < 0.1] == pytest.approx(small)


def test_real_samples_are_joined_into_a_batch_and_cut_to_one_step(specs):
    own = {"x": specs["open_length"]["x"]}
    samples = [{"x": weights(1, steps, 2, seed=n)} for n, steps in enumerate([4, 6, 4])]
    joined, cut = (each["x"] for each in inputs.resized_samples(own, samples, may_shorten=True))
    np.testing.assert_array_equal(joined, [samples[0]["x"][0], samples[2]["x"][0]])
    np.testing.assert_array_equal(cut, samples[0]["x"][:, :1])
    assert len(inputs.resized_samples(own, samples, may_shorten=False)) == 1
    batches = inputs.resized_samples(own, [{"x": weights(5, 1, 2)}], may_shorten=True)
    assert [each["x"].shape for each in batches] == [(1, 1, 2)]


def test_the_calls_of_a_tflite_source_come_from_its_graph(tmp_path):
    graph = small_files.Graph()
    cache, at = graph.input("cache", [90]), graph.input("at", [1], "int32")
    written = graph.op("DYNAMIC_UPDATE_SLICE", cache, weights(3), at)
    encoding = schema.QuantizationParametersT(scale=[0.01], zeroPoint=[-128])
    level = graph.tensor(dtype="int8", quantization=encoding)
    graph.op("QUANTIZE", graph.input("level", [500]), results=[level])
    (path := tmp_path / "m.tflite").write_bytes(graph.finish(written=written, y=level))
    own = file_input_specs(io.load(path), new_context())["serving_default"]
    assert (min(values(own, "at")), max(values(own, "at"))) == (0, 87)
    levels = np.array(values(own, "level"))
    assert ((levels > 0) & (levels < 2.55)).mean() > 0.95
