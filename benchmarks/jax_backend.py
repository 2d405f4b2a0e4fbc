"""Ten Keras models, exported from the JAX backend, against the files of their `.keras` archives."""

import os
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import prelite
from benchmarks.measure import Figure, in_new_process

_CALLS = 50


def _mlp(k):
    layers = k.layers
    hidden = [layers.Dense(512, "relu"), layers.Dropout(0.2), layers.Dense(256, "gelu")]
    return (784,), [*hidden, layers.Dense(10, "softmax")]


def _cnn(k):
    def block(width):
        convolution = k.layers.Conv2D(width, 3, padding="same")
        norm = k.layers.BatchNormalization()
        return [convolution, norm, k.layers.ReLU(), k.layers.MaxPooling2D()]

    head = [k.layers.Flatten(), k.layers.Dense(10, "softmax")]
    return (32, 32, 3), [*block(16), *block(32), *block(64), *head]


def _depthwise(k):
    layers = k.layers

    def block(width, stride):
        spatial = [layers.DepthwiseConv2D(3, stride, "same"), layers.BatchNormalization()]
        mixing = [layers.Conv2D(width, 1), layers.BatchNormalization()]
        return [*spatial, layers.ReLU(6.0), *mixing, layers.Activation("hard_swish")]

    stem, head = layers.Conv2D(16, 3, 2, "same"), [layers.GlobalAveragePooling2D(), layers.Dense(5)]
    return (96, 96, 3), [stem, *block(32, 1), *block(64, 2), *block(128, 2), *head]


def _unet(k):
    layers = k.layers

    def body(x):
        skips = []
        for width in 8, 16:
            skips.append(layers.Conv2D(width, 3, padding="same", activation="relu")(x))
            x = layers.MaxPooling2D()(skips[-1])
        for width, size in (16, 3), (8, 2):
            x = layers.Conv2DTranspose(width, size, 2, "same", activation="relu")(x)
            x = layers.Concatenate()([x, skips.pop()])
            x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
        return layers.Conv2D(1, 1, activation="sigmoid")(x)

    return (64, 64, 3), [body]


def _temporal(k):
    stack = [
        k.layers.Conv1D(32, 3, padding="causal", dilation_rate=rate, activation="relu")
        for rate in (1, 2, 4, 8)
    ]
    return (256, 8), [*stack, k.layers.GlobalMaxPooling1D(), k.layers.Dense(4)]


def _lstm(k):
    stack = [k.layers.LSTM(64, return_sequences=True), k.layers.LSTM(32)]
    return (50, 16), [*stack, k.layers.Dense(3)]


def _gru(k):
    return (49, 40), [k.layers.Bidirectional(k.layers.GRU(48)), k.layers.Dense(12, "softmax")]


def _attention(k):
    def attend(x):
        return k.layers.MultiHeadAttention(4, 16)(x, x)

    head = [k.layers.GlobalAveragePooling1D(), k.layers.Dense(2, "softmax")]
    return (64,), [k.layers.Embedding(1000, 64), attend, *head]


def _transformer(k):
    layers = k.layers

    def block(x):
        attended = layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        return layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))

    return (48, 64), [block, block]


def _autoencoder(k):
    layers = k.layers
    down = [layers.Conv2D(8, 3, padding="same", activation="swish"), layers.AveragePooling2D(2)]
    down += [layers.SeparableConv2D(16, 3, padding="same"), layers.LeakyReLU()]
    down += [layers.AveragePooling2D(3, 2, "same")]
    up = [layers.UpSampling2D(), layers.Conv2D(8, 3, padding="same", activation="elu")]
    up += [layers.UpSampling2D(interpolation="bilinear"), layers.Conv2D(3, 1, activation="tanh")]
    return (64, 64, 3), [*down, *up]


MODELS = {
    "MLP with dropout": _mlp,
    "CNN with batch norm": _cnn,
    "depthwise network": _depthwise,
    "U-Net": _unet,
    "dilated Conv1D": _temporal,
    "two LSTMs": _lstm,
    "bidirectional GRU": _gru,
    "embedding and attention": _attention,
    "causal transformer": _transformer,
    "pooling and upsampling": _autoencoder,
}


def export(folder: Path) -> None:
    """Save and export each model on the JAX backend.

    Keras takes its backend when it is imported, so this needs a process of its own.
    """
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    random = np.random.default_rng(0)
    for build in MODELS.values():
        keras.utils.set_random_seed(0)
        shape, steps = build(keras)
        dtype = "int32" if isinstance(steps[0], keras.layers.Embedding) else "float32"
        y = x = keras.Input(shape, dtype=dtype, name="x")
        for step in steps:
            y = step(y)
        model = keras.Model(x, y)
        for weight in model.weights:  # Biases start at zero, which a converter would drop.
            if weight.ndim == 1 or weight.name == "bias":
                weight.assign(weight + random.uniform(0.05, 0.2, weight.shape))
        model.save(folder / f"{build.__name__}.keras")
        model.export(folder / build.__name__, verbose=False)


def measure(folder: Path, rounds: int) -> list[Figure]:
    if not any(folder.iterdir()):
        in_new_process(export, folder)
    figures = []
    for label, build in MODELS.items():
        sources = folder / build.__name__, folder / f"{build.__name__}.keras"
        results = [prelite.convert(source, batch_size=1) for source in sources]
        assert all(each.report.verification.status == "passed" for each in results)
        times = _microseconds([each.content for each in results], rounds)
        figures.append(Figure(label, "µs", *times, 1.2))
    return figures


def _microseconds(contents: list[bytes], rounds: int) -> list[float]:
    """Return each file's least processor time for a call. The files take turns, on one thread."""
    interpreters = [Interpreter(model_content=each, num_threads=1) for each in contents]
    for each in interpreters:
        each.allocate_tensors()
        (port,) = each.get_input_details()
        x = np.random.default_rng(0).uniform(0, 3, port["shape"])
        each.set_tensor(port["index"], x.astype(port["dtype"]))
    times = [[] for _ in contents]
    for _ in range(rounds * _CALLS):
        for own, each in zip(times, interpreters, strict=True):
            each.invoke()  # This brings the weights back into the cache.
            start = time.thread_time()
            each.invoke()
            own.append(time.thread_time() - start)
    return [1e6 * min(own) for own in times]
