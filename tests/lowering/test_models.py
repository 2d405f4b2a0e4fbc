"""Whole models that need several rules, or state that the shared examples cannot hold."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures import modules, oracle, small_files
from fixtures.modules import weights
from prelite.common.calls import Call
from prelite.runtimes import litert

X = oracle.normal(3, 4)


def check(tmp_path, function, *xs, owned=(), is_open=False, within=1e-5):
    specs = {
        f"x{n}": tf.TensorSpec([None if is_open else len(x), *x.shape[1:]], x.dtype)
        for n, x in enumerate(xs)
    }

    def named(**inputs):
        return {f"y{n}": y for n, y in enumerate(tf.nest.flatten(function(*inputs.values())))}

    result = prelite.convert(modules.save(tmp_path, owned, serving_default=(named, specs)))
    run = Interpreter(model_content=result.content).get_signature_runner()
    inputs = dict(zip(specs, xs, strict=True))
    for _ in range(2):
        actual = run(**inputs)
        for name, expected in named(**{k: tf.constant(v) for k, v in inputs.items()}).items():
            wanted = expected.numpy()
            assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(actual[name], wanted, within, within)
    assert "CUSTOM" not in oracle.ops(result.content)
    return result


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_another_precision_is_computed_in_float32_and_said(tmp_path, policy):
    layers = [keras.layers.GRU(3, dtype=policy), keras.layers.Dense(2, "gelu", dtype=policy)]
    model, x = keras.Sequential(layers), oracle.normal(2, 4, 3)
    x = x.astype("float64") if policy == "float64" else x
    model(x)
    owned = [each.value for each in model.weights]
    result = check(tmp_path, lambda x: tf.cast(model(x), x.dtype), x, owned=owned, within=0.03)
    assert any("computed in 32 bits" in each.message for each in result.report.remarks)


@pytest.mark.parametrize(
    "gelu",
    [
        lambda x: x * 0.5 * (1 + tf.math.erf(x / 1.4142135)),
        lambda x: (tf.math.erf(0.70710678 * x) + 1) * x / 2,
        lambda x: 0.5 * x * tf.math.erfc(-x * 0.70710678),
    ],
)
def test_gelu_by_erf_is_the_builtin(tmp_path, gelu):
    ops = oracle.ops(check(tmp_path, gelu, 3 * X).content)
    assert ops["GELU"] == 1 and "TANH" not in ops


def test_gelu_in_16_bits_is_the_builtin_although_its_constant_is_rounded():
    def gelus(x):
        halves = [tf.cast(tf.nn.gelu(tf.cast(x, t)), x.dtype) for t in ("float16", "bfloat16")]
        return {"y": halves[0] + 2 * halves[1], "z": x * (1 + tf.math.erf(x * 0.70703125))}

    function = tf.function(gelus).get_concrete_function(tf.TensorSpec(X.shape, name="x"))
    content = prelite.convert(function, verify=False).content
    ops = oracle.ops(content)
    assert ops["GELU"] and ops["TANH"] == 1  # In float32, that constant is not GELU's.
    found = small_files.runner(content)(x=X)["y"]
    np.testing.assert_allclose(found, 3 * tf.nn.gelu(X), rtol=2**-7, atol=1e-4)


def test_a_grouped_transposed_convolution_is_verified_against_onednn(tmp_path):
    kernel, x = weights(3, 3, 2, 4), oracle.normal(1, 4, 4, 4)

    def transposed(x, kernel):
        return tf.nn.conv2d_transpose(x, kernel, [1, 8, 8, x.shape[3]], 2, "SAME")

    def in_halves(x):
        pairs = zip(np.split(x, 2, 3), np.split(kernel, 2, 3), strict=True)
        return {"y": np.concatenate([transposed(*pair) for pair in pairs], 3)}

    signature = lambda x: {"y": transposed(x, kernel)}, {"x": tf.TensorSpec(x.shape)}
    result = prelite.convert(modules.save(tmp_path, serving_default=signature))
    oracle.assert_matches(result.content, in_halves, [{"x": x}])
    verification = result.report.verification
    assert (verification.status, verification.reference) == ("passed", "original")


def test_a_table_of_integers(tmp_path):
    keys = np.int64([7, -2, 2**40, 0])
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, weights(4)), 9.0)
    wanted = np.int64([[0, 1, 2**40], [-3, -2, 2**41]])
    assert "HASHTABLE" not in oracle.ops(
        check(tmp_path, table.lookup, wanted, owned=[table]).content
    )


def test_stateless_random_numbers_are_tensorflows(tmp_path):
    def draw(x, seed):
        noise = tf.random.stateless_normal(tf.shape(x), seed[0])
        return x + noise, tf.random.stateless_uniform([5], seed[1], 3, 99, "int32")

    check(tmp_path, draw, X, np.int64([[3, 2**40], [-1, 7]]), is_open=True)


def filled(x, write, **more):
    array = tf.TensorArray(x.dtype, 3, **more)
    return tf.while_loop(
        lambda t, _: t < 3, lambda t, a: (t + 1, a.write(t, write(t))), (0, array)
    )[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: filled(
            x, lambda t: x[: t + 1], infer_shape=False, element_shape=[None, 4]
        ).concat(),
        lambda x: filled(x, lambda t: x * tf.cast(t, x.dtype)).concat(),
        lambda x: tf.TensorArray(x.dtype, 4).scatter([2, 0, 1], x).gather([1, 2]),
    ],
)
def test_lists_that_scatter_or_concatenate(tmp_path, function):
    check(tmp_path, function, X)


def test_a_cache_is_written_in_place(tmp_path):
    cache = tf.Variable(tf.zeros([5, 4]))

    def step(x, position):
        cache[position[0]].assign(x[0] + cache[position[0]])
        return cache.read_value()

    result = check(tmp_path, step, X, np.int32([3]), owned=[cache])
    assert oracle.ops(result.content)["DYNAMIC_UPDATE_SLICE"] == 1


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("kind", ["dense", "convolutional"])
def test_twenty_steps_of_training(tmp_path, optimizer, kind):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    front = [
        layers.Conv2D(3, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.DepthwiseConv2D(2),
    ]
    head = [layers.Flatten(), layers.Dense(6, "tanh"), layers.Dense(3)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *front * (kind != "dense"), *head])
    (stepper := getattr(keras.optimizers, optimizer)(0.01)).build(model.trainable_variables)

    def train(x, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(x)))
        stepper.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return {"loss": loss}

    specs = {"x": tf.TensorSpec([None, 8, 8, 1]), "labels": tf.TensorSpec([None], "int32")}
    owned = [each.value for each in (*model.variables, *stepper.variables)]
    result = prelite.convert(modules.save(tmp_path, owned, serving_default=(train, specs)))
    assert result.report.verification.status == "passed"
    calls = [
        {"x": oracle.normal(4, 8, 8, 1, seed=n % 3), "labels": np.int32([0, 1, 2, 1])}
        for n in range(20)
    ]
    oracle.assert_matches(result.content, lambda x, labels: train(tf.constant(x), labels), calls)


@pytest.mark.parametrize("approximate", [False, True])
def test_a_masked_model_with_gelu_on_micro(approximate):
    x = keras.Input((6,), 1, dtype="int32", name="x")
    steps = keras.layers.LSTM(3)(keras.layers.Embedding(9, 4, mask_zero=True)(x))
    model = keras.Model(x, keras.ops.gelu(steps * 30, approximate))
    words = np.int32([[4, 8, 2, 0, 0, 0]])
    content = prelite.convert(model, runtime="micro").content
    (outcome,) = litert.jobs.run("micro", content, [Call("serving_default", {"x": words})])
    np.testing.assert_allclose(outcome["output_0"], model(words), atol=1e-5)


def test_a_refusal_lists_every_blocker_with_its_cause(tmp_path):
    def function(x):
        with tf.name_scope("my_layer"):
            return tf.linalg.svd(x, compute_uv=False), tf.abs(
                tf.signal.fft(tf.cast(x, "complex64"))
            )

    model = modules.save(tmp_path, serving_default=(function, {"x": tf.TensorSpec([3, None])}))
    with pytest.raises(prelite.PreliteError) as caught:
        prelite.convert(model)
    for words in (
        "my_layer/Svd': on float32 of rank 2",
        "(dimension 1) is open; fix it with --input-shape",
    ):
        assert words in caught.value.message
