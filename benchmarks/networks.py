"""Ten full-size networks of different kinds, and inputs for them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import trained_networks

_SAMPLES, _VOCABULARY = 12, 30522


def _application(name: str) -> Callable:
    def build(keras):
        options = {"input_shape": (224, 224, 3), "classifier_activation": None}
        return getattr(keras.applications, name)(weights=None, **options)

    return build


def _encoder(layers, x, depth: int, heads: int, mask=None, *, normalizes_first: bool):
    width = x.shape[-1]

    def attention(y):
        return layers.MultiHeadAttention(heads, width // heads)(y, y, attention_mask=mask)

    def perceptron(y):
        return layers.Dense(width)(layers.Dense(4 * width, "gelu")(y))

    for branch in [attention, perceptron] * depth:
        norm = layers.LayerNormalization(epsilon=1e-6)
        x = x + branch(norm(x)) if normalizes_first else norm(x + branch(x))
    return x


def _positions(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.02, shape).astype(np.float32)


def _vit(keras):
    """ViT-S/16."""
    layers, x = keras.layers, keras.Input((224, 224, 3))
    patches = layers.Conv2D(384, 16, 16)(layers.Rescaling(1 / 127.5, -1)(x))
    y = layers.ZeroPadding1D((1, 0))(layers.Reshape((196, 384))(patches)) + _positions(197, 384)
    y = _encoder(layers, y, 12, 6, normalizes_first=True)
    return keras.Model(x, layers.Dense(1000)(layers.LayerNormalization(epsilon=1e-6)(y)[:, 0]))


def _bert(keras):
    """BERT-Medium on 128 tokens, with a classifier on the first."""
    layers, x = keras.layers, keras.Input((128,), dtype="int32")
    y = layers.LayerNormalization()(layers.Embedding(_VOCABULARY, 512)(x) + _positions(128, 512))
    mask = keras.ops.expand_dims(keras.ops.not_equal(x, 0), 1)
    y = _encoder(layers, y, 8, 8, mask, normalizes_first=False)
    return keras.Model(x, layers.Dense(8)(layers.Dense(512, "tanh")(y[:, 0])))


def _unet(keras):
    """Four levels, with group normalization and nearest upsampling."""
    layers, x = keras.layers, keras.Input((256, 256, 3))

    def block(y, filters):
        for _ in range(2):
            y = layers.GroupNormalization(8)(layers.Conv2D(filters, 3, padding="same")(y))
            y = layers.Activation("swish")(y)
        return y

    y, skips = layers.Rescaling(1 / 127.5, -1)(x), []
    for filters in 16, 32, 64, 128:
        skips.append(y := block(y, filters))
        y = layers.MaxPool2D()(y)
    y = block(y, 256)
    for skip in reversed(skips):
        y = block(layers.Concatenate()([layers.UpSampling2D()(y), skip]), skip.shape[-1])
    return keras.Model(x, layers.Conv2D(2, 1)(y))


def _video(keras):
    """A residual network of 3-D convolutions, on 8 frames."""
    layers, x = keras.layers, keras.Input((8, 112, 112, 3))

    def unit(y, filters, size=3, strides=1):
        convolved = layers.Conv3D(filters, size, strides, "same", use_bias=False)(y)
        return layers.BatchNormalization()(convolved)

    y = layers.ReLU()(unit(layers.Rescaling(1 / 127.5, -1)(x), 32, (3, 7, 7), (1, 2, 2)))
    for filters in 32, 64, 128, 256:
        strides = 1 if filters == 32 else 2
        shortcut = y if strides == 1 else unit(y, filters, 1, strides)
        y = layers.ReLU()(shortcut + unit(layers.ReLU()(unit(y, filters, 3, strides)), filters))
    return keras.Model(x, layers.Dense(400)(layers.GlobalAveragePooling3D()(y)))


def _audio(keras):
    """YAMNet's shape: a second of sound, its log-mel spectrogram, and MobileNetV1."""
    import tensorflow as tf

    layers, x = keras.layers, keras.Input((15600,))
    mel = tf.signal.linear_to_mel_weight_matrix(64, 257, 16000, 125, 7500).numpy()

    def spectrogram(sound):
        return tf.math.log(tf.abs(tf.signal.stft(sound, 400, 160, 512)) @ mel + 1e-3)[..., None]

    def unit(layer, y):
        return layers.ReLU()(layers.BatchNormalization()(layer(y)))

    y = unit(layers.Conv2D(32, 3, 2, "same"), layers.Lambda(spectrogram)(x))
    for filters in 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024:
        strides = 2 if 64 <= y.shape[-1] < filters else 1
        y = unit(layers.Conv2D(filters, 1), unit(layers.DepthwiseConv2D(3, strides, "same"), y))
    return keras.Model(x, layers.Dense(521)(layers.GlobalAveragePooling2D()(y)))


_TRAINED = {
    "EfficientNetB0": trained_networks.efficientnet_b0,
    "ResNet50": trained_networks.resnet50,
}
NETWORKS = {
    **{name: _application(name) for name in ("MobileNetV2", "MobileNetV3Small", "ConvNeXtTiny")},
    **_TRAINED,
    "ViT": _vit,
    "BERT": _bert,
    "U-Net": _unet,
    "video": _video,
    "audio": _audio,
}


def pictures(count: int, side: int = 224) -> np.ndarray:
    """Crops of the two photographs that scikit-learn ships."""
    from sklearn.datasets import load_sample_images

    photos, random = load_sample_images().images, np.random.default_rng(0)
    corners = random.integers(0, np.subtract(photos[0].shape[:2], side), (count, 2))
    crops = [photos[n % 2][y : y + side, x : x + side] for n, (y, x) in enumerate(corners)]
    return np.float32(crops)


def samples(name: str) -> np.ndarray:
    random = np.random.default_rng(0)
    if name == "BERT":
        tokens = random.integers(1, _VOCABULARY, (_SAMPLES, 128), np.int32)
        return tokens * (np.arange(128) < random.integers(16, 128, (_SAMPLES, 1)))
    if name == "audio":
        tones = np.sin(random.uniform(0.05, 1, (_SAMPLES, 1)) * np.arange(15600))
        return np.float32(0.3 * tones + random.normal(0, 0.03, tones.shape))
    if name == "video":
        scenes = pictures(_SAMPLES, 120)
        return np.stack([scenes[:, n : n + 112, n : n + 112] for n in range(8)], 1)
    found = pictures(_SAMPLES, 256 if name == "U-Net" else 224)
    return found / 127.5 - 1 if name == "MobileNetV2" else found


def export(name: str, folder: Path) -> Path:
    """Export the network for a batch of 1, and return its folder."""
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    model = NETWORKS[name](keras)
    if name not in _TRAINED:
        _randomize(keras, model, samples(name))
    spec = tf.TensorSpec([1, *model.input.shape[1:]], model.input.dtype, "x")
    model.export(str(folder / name), verbose=False, input_signature=[spec])
    return folder / name


def _randomize(keras, model, rows: np.ndarray) -> None:
    """Give an untrained network random biases and layer scales, and real batch statistics.

    With the statistics that it starts with, a network's signal dies out.
    """
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("bias", "beta"):
            weight.assign(random.normal(0, 0.05, weight.shape))
        elif "layer_scale" in weight.path:
            weight.assign(random.uniform(0.1, 0.5, weight.shape))
    norms = [each for each in model.layers if isinstance(each, keras.layers.BatchNormalization)]
    for layer in norms:
        layer.momentum = 0
    if norms:
        model(rows, training=True)
