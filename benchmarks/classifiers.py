"""Five small classifiers, trained on the handwritten digits that scikit-learn ships."""

from pathlib import Path

import numpy as np


def digits() -> list[np.ndarray]:
    """The pictures to train and to test on, and then their labels."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    data = load_digits()
    pictures = (data.images / 16).astype(np.float32)
    return train_test_split(pictures, data.target, test_size=0.3, random_state=0)


def _cnn(layers, x, unroll):
    y = layers.Conv2D(16, 3, activation="relu")(layers.Reshape((8, 8, 1))(x))
    return layers.Flatten()(layers.MaxPool2D()(layers.Conv2D(32, 3, activation="relu")(y)))


def _depthwise(layers, x, unroll):
    y = layers.Conv2D(32, 3, activation="hard_swish")(layers.Reshape((8, 8, 1))(x))
    y = layers.DepthwiseConv2D(3, activation="hard_swish")(y)
    squeezed = layers.Conv2D(8, 1, activation="relu")(layers.GlobalAvgPool2D(keepdims=True)(y))
    y = y * layers.Conv2D(32, 1, activation="hard_sigmoid")(squeezed)
    return layers.Flatten()(layers.Conv2D(32, 1)(y))


def _transformer(layers, x, unroll):
    y = layers.Dense(64)(x)
    y = layers.LayerNormalization()(y + layers.MultiHeadAttention(4, 16)(y, y))
    y = layers.LayerNormalization()(y + layers.Dense(64)(layers.Dense(128, "relu")(y)))
    return layers.Flatten()(y)


NETWORKS = {
    "CNN": _cnn,
    "depthwise CNN": _depthwise,
    "LSTM": lambda layers, x, unroll: layers.LSTM(64, unroll=unroll)(x),
    "GRU": lambda layers, x, unroll: layers.GRU(64, unroll=unroll)(x),
    "transformer": _transformer,
}


def trained(name: str, folder: Path) -> tuple[Path, Path]:
    """Train a classifier, and return the paths of two exports of it.

    The first is the usual one. The second is unrolled for a batch of 1, which the stock converter
    needs.
    """
    import keras

    def build(batch: int | None):
        x = keras.Input((8, 8), batch, name="x")
        return keras.Model(x, keras.layers.Dense(10)(NETWORKS[name](keras.layers, x, bool(batch))))

    keras.utils.set_random_seed(0)
    model, unrolled = build(None), build(1)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.005), loss)
    pictures, _, labels, _ = digits()
    model.fit(pictures, labels, batch_size=64, epochs=20, verbose=0)
    unrolled.set_weights(model.get_weights())
    paths = folder / name, folder / f"{name}, unrolled"
    for each, path in zip((model, unrolled), paths, strict=True):
        each.export(str(path), verbose=False)
    return paths
