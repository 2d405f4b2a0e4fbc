"""A hint that names a flag is followed, and the model then converts."""

import shlex

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image

import prelite
from fixtures import modules, oracle, v1_programs
from fixtures.attention import attend
from fixtures.language_models import language_model
from fixtures.modules import weights
from prelite.driver.converter_failures import in_plain_words
from prelite.verification import deadlines

v1 = tf.compat.v1
SAMPLES = {"x": oracle.normal(12, 4)}


def graph(build, shape=(1, 4), dtype="float32"):
    def write(folder):
        with v1_programs.building() as built:
            tf.identity(build(v1.placeholder(dtype, shape, "x")), "y")
        (path := folder / "graph.pb").write_bytes(built.as_graph_def().SerializeToString())
        return path

    return write


def saved(shape=(1, 4), dtype="float32", **functions):
    specs = {"x": tf.TensorSpec(shape, dtype)}
    return lambda folder: modules.save(folder, **{k: (f, specs) for k, f in functions.items()})


def dense(x):
    return tf.tanh(x @ weights(4, 2))


def causal(x):
    return tf.nn.conv1d(tf.pad(x, [[0, 0], [2, 0], [0, 0]]), weights(3, 4, 2), 1, "VALID")


def ragged_list(x):
    def body(i, items):
        return i + 1, items.write(i, x[0, : i + 1])

    empty = tf.TensorArray("float32", 3, infer_shape=False)
    return tf.while_loop(lambda i, _: i < 3, body, (0, empty))[1].read(1)


def unsigned(folder):
    with v1_programs.building(), v1.Session() as session:
        tf.identity(dense(v1.placeholder("float32", [1, 4], "x")), "y")
        builder = v1.saved_model.Builder(str(folder / "model"))
        builder.add_meta_graph_and_variables(session, ["serve"])
        builder.save()
    return folder / "model"


def halved_until_small(x):
    return tf.while_loop(lambda y: tf.reduce_max(tf.abs(y)) > 0.1, lambda y: [y / 2], [dense(x)])[0]


def partly_trained(x):
    return dense(tf.quantization.fake_quant_with_min_max_args(x, -2, 2))


def strided(x):
    return tf.nn.conv1d(x, weights(2, 4, 2), 2, "VALID")


def recurrent(folder):
    layer = tf_keras.layers.GRU(2, name="gru")
    layer.build((1, None, 4))
    specs = {"x": tf.TensorSpec([1, None, 4])}
    return modules.save(folder, layer.weights, serving_default=(lambda x: layer(x), specs))


def tflite_file(folder):
    (path := folder / "model.tflite").write_bytes(language_model())
    return path


def checkpoint(*, use_resource, saves_gain=False):
    def write(folder):
        with v1_programs.building(), v1.Session() as session:
            kernel = v1.Variable(weights(4, 2))
            gain = v1.Variable(weights(2), name="gain", use_resource=use_resource)
            saver = v1.train.Saver([kernel, gain] if saves_gain else [kernel])
            product = tf.matmul(v1.placeholder("float32", [1, 4], "x"), kernel)
            tf.tanh(tf.multiply(product, gain, "scaled"), "y")
            session.run(v1.global_variables_initializer())
            return saver.save(session, str(folder / "model")) + ".meta"

    return write


MICRO, STREAM = {"runtime": "micro"}, {"streaming": True}
INTEGERS_ONLY = {"quantize": "int8", "calibration": SAMPLES, "keep_float": ["none"]}
SHAPE = {"input_shapes": {"x": (1, 6, 4)}}
HINTS = [
    (graph(dense, [None, 4]), MICRO, "give --batch-size 1", {"batch_size": 1}),
    (graph(dense, [2, None, 4]), MICRO, "--input-shape x=", {"input_shapes": {"x": (2, 3, 4)}}),
    (graph(dense), {"batch_size": 2}, "leave out the batch size", {"batch_size": None}),
    (saved(a=dense, b=tf.tanh), MICRO, "--signature", {"signatures": ["a"]}),
    (graph(lambda x: tf.sort(x)), MICRO, "--runtime interpreter", {"runtime": "interpreter"}),
    (graph(dense), {"quantize": "int8"}, "--calibration", {"calibration": SAMPLES}),
    (graph(dense), MICRO | {"quantize": "float16"}, "--quantize int8", INTEGERS_ONLY),
    (graph(dense), {"io_type": "int8"}, "--quantize int8", INTEGERS_ONLY),
    (graph(dense, [1, 2, 2, 4]), {"io_type": "uint8"}, "--mean and --std", {"mean": 0, "std": 1}),
    (
        graph(lambda x: tf.atan2(dense(x), x[:, :2])),
        INTEGERS_ONLY,
        "leave out --keep-float none",
        {"keep_float": []},
    ),
    (graph(dense), STREAM, "without --streaming", {"streaming": False}),
    (graph(causal, None), STREAM, "--input-shape", SHAPE),
    (
        graph(causal, [None, None, 4]),
        STREAM | {"state": "variables"},
        "--batch-size",
        {"batch_size": 1},
    ),
    (graph(lambda x: tf.roll(x, 1, 1), None), {}, "--input-shape", SHAPE),
    (saved(run=ragged_list), {}, "--allow-flex", {"allow_flex": True}),
    (
        graph(lambda x: tf.cumsum(x, 1)),
        {"oldest_runtime": "2.3"},
        "--oldest-runtime",
        {"oldest_runtime": None},
    ),
    (
        saved(run=lambda x: (dense(x), tf.sparse.from_dense(x))),
        {},
        "--fetch output_0",
        {"fetches": ["output_0"]},
    ),
    (unsigned, {}, "--fetch", {"fetches": ["y"]}),
    (graph(dense, [None, 4]), {"batch_size": 1 << 30}, "a smaller --batch-size", {"batch_size": 2}),
    (tflite_file, {"batch_size": 1}, "leave it out", {"batch_size": None}),
    (
        graph(lambda x: x + 1, dtype="int32"),
        {"io_type": "uint8", "mean": 1},
        "leave them out",
        {"mean": None},
    ),
    (
        graph(lambda x: x + 1, dtype="int32"),
        {"quantize": "int8", "calibration": np.ones((12, 4), np.int32)},
        "leave out --quantize",
        {"quantize": None, "calibration": None},
    ),
    (
        graph(lambda x: tf.math.special.bessel_j0(dense(x))),
        {"quantize": "int8", "calibration": SAMPLES, "allow_custom_ops": True},
        "--quantize dynamic needs no run",
        {"quantize": "dynamic", "calibration": None},
    ),
    (
        graph(dense),
        INTEGERS_ONLY | {"quantize": "int16x8", "io_type": "int16", "runtime": "compiled"},
        "leave the ports float",
        {"io_type": None},
    ),
    (saved(run=halved_until_small), INTEGERS_ONLY, "or leave out --keep-float", {"keep_float": []}),
    (
        graph(lambda x: tf.gather(weights(4, 2), tf.cast(x, "int32"))),
        INTEGERS_ONLY | {"calibration": np.float32(np.eye(12, 4))},
        "an integer type in the model, or leave out --keep-float none",
        {"keep_float": []},
    ),
    (
        graph(partly_trained),
        INTEGERS_ONLY | {"calibration": None},
        "give --calibration, or leave out",
        {"calibration": SAMPLES},
    ),
    (
        graph(strided, [1, 6, 4]),
        STREAM | {"input_shapes": {"x": (1, 3, 4)}},
        "give it 2 steps",
        {"input_shapes": {"x": (1, 2, 4)}},
    ),
    (
        saved((1, None, 4), reset=causal),
        STREAM | {"state": "variables"},
        "--state ports",
        {"state": "ports"},
    ),
    (
        saved((1, None, 8), run=attend),
        STREAM | MICRO,
        "for the interpreter",
        {"runtime": "interpreter"},
    ),
    (recurrent, {"recurrent": "unrolled"}, "--input-shape", SHAPE),
    (recurrent, {"recurrent": "fused"}, "--recurrent auto", {"recurrent": "auto"}),
    (checkpoint(use_resource=True, saves_gain=True), {}, "--fetch, such as y", {"fetches": ["y"]}),
    (checkpoint(use_resource=False), {"fetches": ["y"]}, "--feed gain", {"feeds": ["gain"]}),
    (
        checkpoint(use_resource=True),
        {"fetches": ["y"]},
        "--feed scaled/ReadVariableOp",
        {"feeds": ["scaled/ReadVariableOp"]},
    ),
    (
        saved(a=dense, b=tf.tanh),
        {"quantize": "int8", "calibration": {"a/x": SAMPLES["x"]}},
        "choose the others with --signature",
        {"signatures": ["a"]},
    ),
]


@pytest.mark.parametrize(("make", "options", "words", "remedy"), HINTS, ids=[h[2] for h in HINTS])
def test_the_flag_that_a_refusal_names_helps(tmp_path, make, options, words, remedy):
    with pytest.raises(prelite.PreliteError) as caught:
        prelite.convert(model := make(tmp_path), **options, verify=False)
    assert words in str(caught.value)
    assert oracle.ops(prelite.convert(model, **options | remedy, verify=False).content)


def far_rows(x):
    return tf.gather(weights(48), tf.cast(x, "int32") - 5000)


def counted_down(folder):
    def run(x):
        return x + tf.while_loop(lambda y: y[0, 0] != 0, lambda y: [y - 2], [x])[0]

    (path := folder / "m.tflite").write_bytes(
        prelite.convert(saved(run=run)(folder), verify=False).content
    )
    return path


COUNTS = np.arange(48, dtype=np.float32).reshape(12, 4)
VERIFICATION_HINTS = [
    (saved(run=far_rows), {"inputs": SAMPLES}, "--inputs that it takes", {"inputs": COUNTS + 5000}),
    (counted_down, {}, "--inputs on which it ends", {"inputs": COUNTS}),
    (
        saved((None, None, None, None, None, 1 << 15), run=tf.tanh),
        {},
        "smaller shapes with --input-shape",
        {"input_shapes": {"x": (1, 1, 1, 1, 1, 1 << 15)}},
    ),
]


@pytest.mark.parametrize(
    ("make", "options", "words", "remedy"),
    VERIFICATION_HINTS,
    ids=[h[2] for h in VERIFICATION_HINTS],
)
def test_the_flag_that_verification_names_helps(
    tmp_path, monkeypatch, make, options, words, remedy
):
    model = make(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(prelite.PreliteError, match=words):
        patch.setattr(deadlines, "_LEAST_SECONDS", 1)
        prelite.convert(model, **options)
    assert prelite.convert(model, **options | remedy).report.verification.status == "passed"


def test_smaller_shapes_are_not_suggested_where_the_fixed_sizes_are_too_large(tmp_path):
    with pytest.raises(prelite.PreliteError, match="inputs would hold more than") as caught:
        prelite.convert(saved((None, 1 << 13, 1 << 13), run=tf.tanh)(tmp_path))
    assert "--input-shape" not in str(caught.value)


def test_pictures_for_an_input_of_bytes_work_without_a_mean(tmp_path):
    def run(x):
        return dense(tf.reshape(tf.cast(x, "float32"), [-1, 4]) / 255)

    model = saved((1, 2, 2, 3), "uint8", run=run)(tmp_path / "model")
    (folder := tmp_path / "pictures").mkdir()
    for n, pixels in enumerate(np.random.default_rng(0).integers(256, size=(12, 2, 2, 3))):
        Image.fromarray(np.uint8(pixels)).save(folder / f"{n}.png")
    with pytest.raises(prelite.PreliteError, match="leave out --mean and --std"):
        prelite.convert(model, inputs=folder, mean=1)
    assert prelite.convert(model, inputs=folder).report.verification.status == "passed"


def many_features(x):
    features = {f"f{n:02}": tf.io.FixedLenFeature([1], "float32") for n in range(16)}
    return tf.concat(list(tf.io.parse_example(x, features).values()), 1) @ weights(16, 2)


def pictures(x):
    def decoded(file):
        return tf.ensure_shape(tf.cast(tf.io.decode_png(file, 4), "float32"), [1, 1, 4])

    return dense(tf.reshape(tf.map_fn(decoded, x, fn_output_signature="float32"), [-1, 4]))


def from_a_dataset(x):
    source = v1.data.Iterator.from_string_handle(x, tf.float32, [None, 4])
    return dense(v1.placeholder_with_default(source.get_next(), [None, 4], "batch"))


def nested_layers(folder):
    layers = tf_keras.layers
    tower = [layers.Hashing(8, name="bucket"), layers.Embedding(8, 2), layers.Dense(3)]
    port = tf_keras.Input((1,), 1, dtype="int64")
    model = tf_keras.Model(port, tf_keras.Sequential(tower, "tower")(port))
    specs = {"x": tf.TensorSpec([1, 1], "int64")}
    return modules.save(folder, model.weights, serving_default=(lambda x: model(x), specs))


@pytest.mark.parametrize(
    ("make", "flag", "names"),
    [
        (saved([None], "string", serving_default=many_features), "--feed", 16),
        (graph(pictures, [None], "string"), "--feed", 3),
        (graph(from_a_dataset, [], "string"), "--feed", ["batch"]),
        (nested_layers, "--feed", ["bucket"]),
        (graph(lambda x: tf.strings.as_string(dense(x))), "--fetch", ["Tanh"]),
    ],
)
def test_the_cut_that_a_refusal_names_keeps_the_layers(tmp_path, make, flag, names):
    with pytest.raises(prelite.PreliteError) as caught:
        prelite.convert(model := make(tmp_path))
    words = shlex.split(caught.value.hint.partition("cut it off with ")[2].partition(", or")[0])
    assert set(words[::2]) == {flag} and names in (words[1::2], len(words) // 2)
    cut = {"feeds" if flag == "--feed" else "fetches": words[1::2]}
    assert "FULLY_CONNECTED" in oracle.ops(prelite.convert(model, **cut, verify=False).content)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.math.special.bessel_j0(dense(x)) @ weights(2, 2),
        lambda x: tf.roll(tf.squeeze(tf.boolean_mask(x, x > 0)), 1, 0),
    ],
)
def test_a_flag_that_cannot_help_is_not_named(tmp_path, build):
    with pytest.raises(prelite.PreliteError, match="no builtin op") as caught:
        prelite.convert(graph(build)(tmp_path))
    assert not any(flag in str(caught.value) for flag in ("--fetch", "--input-shape"))


def test_the_converters_failure_names_the_layer_in_plain_words(tmp_path):
    def build(x):
        with tf.name_scope("head"):
            return x + weights(3)

    path = graph(build, [1, None])(tmp_path)
    with pytest.raises(prelite.PreliteError) as caught:
        prelite.convert(path, input_shapes={"x": (1, 4)})
    assert "cannot take the AddV2 in the layer 'head'" in caught.value.message
    assert caught.value.hint.startswith("check the sizes given with --input-shape")
    assert "tf." not in caught.value.message and "tensor<" not in caught.value.message


def test_mlir_types_are_spelled_as_elsewhere():
    said = "operand #0 must be tensor of 32-bit float values, but got 'tensor<1x?xi64>'"
    assert (
        in_plain_words(said) == "input 0 must be tensor of 32-bit float values, but got int64 [1,?]"
    )
