"""Small models with random weights, one input for each, and what the source model makes of it."""

from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf
from keras import layers

LABELS = ["cat", "snow leopard", "chèvre"]
RATE = 16_000
WORDS = ["good", "bad", "film", "très", "plot"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "film", "##s", ",", "plot"]


@dataclass(frozen=True)
class Example:
    name: str
    task: str
    model: keras.Model
    flags: dict
    given: object
    """What an app hands to MediaPipe."""
    tensors: list
    """The file's input tensors that correspond to `given`."""
    expected: np.ndarray
    tolerance: float = 1e-5
    refusal: str = ""
    """If MediaPipe is to refuse the file, the flag that prelite's warning has to name."""
    in_browser: bool = True

    def variant(self, name, flags, **changes):
        return replace(self, name=f"{self.name}, {name}", flags=self.flags | flags, **changes)


def chain(shape, *steps, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *steps])


def head():
    """Return a softmax layer with small weights, since a saturated one would hide a wrong input."""
    return layers.Dense(3, "softmax", kernel_initializer=keras.initializers.RandomNormal(0, 0.3))


def table(rows):
    return layers.Embedding(rows, 8, embeddings_initializer=keras.initializers.RandomNormal(0, 1))


def pictures(random):
    photos = np.uint8(
        random.uniform(0, 256, (20, 16, 16, 3)) * random.uniform(0.5, 1, (20, 1, 1, 3))
    )
    pixels, mean, std = photos[:1], [124, 116, 104], [58, 57, 57]
    pooled = layers.Conv2D(8, 3, activation="relu"), layers.GlobalAveragePooling2D(), head()
    masks = layers.Conv2D(4, 3, padding="same", activation="relu"), head()
    for name, task, steps in (
        ("picture", "ImageClassifier", pooled),
        ("mask", "ImageSegmenter", masks),
    ):
        model, floats = chain((16, 16, 3), *steps), np.float32(pixels / 127.5 - 1)
        flags = {"mean": 127.5, "std": 127.5}
        yield (plain := Example(name, task, model, flags, pixels[0], [floats], model(floats)))
        yield plain.variant(
            "stripped float16", {"strip": True, "quantize": "float16"}, tolerance=5e-3
        )
        flags, floats = {"mean": mean, "std": std}, np.float32((pixels - mean) / std)
        each = plain.variant("mean by channel", flags, tensors=[floats], expected=model(floats))
        yield replace(each, refusal="--io-type uint8")
        yield (bytes_in := each.variant("bytes", {"io_type": "uint8"}, tensors=[pixels]))
        flags = {"quantize": "int8", "calibration": photos}
        yield bytes_in.variant("int8", flags, tolerance=0.02)
        flags |= {"io_type": "int8"}
        yield plain.variant("int8 ports", flags, refusal="--io-type", in_browser=False)
        yield plain.variant("open batch", {"batch_size": None}, in_browser=False)


def texts():
    words = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=8, name="words")
    rest = table(7), layers.Flatten(), head()
    whole, text = chain((1,), words, *rest, dtype="string"), "très good film, odd plot!"
    ids = np.int32(words([text]))
    expected, task = whole(tf.constant([[text]])), "TextClassifier"
    yield Example("text, cut", task, whole, {"feeds": ["words"]}, text, [ids], expected)
    flags = {"vocabulary": words.get_vocabulary()}
    yield Example("text, float ids", task, chain((8,), *rest), flags, text, [ids], expected)
    model = chain((8,), table(7), layers.LSTM(4), head(), dtype="int32")
    lstm = Example("text, LSTM", task, model, flags, text, [ids], model(ids))
    yield replace(lstm, refusal="--recurrent unrolled")
    yield lstm.variant("unrolled", {"recurrent": "unrolled"})
    yield lstm.variant("fused", {"recurrent": "fused"}, refusal="--recurrent", in_browser=False)


def bert():
    names = "attention_mask", "input_ids", "token_type_ids"
    mask, ids, types = inputs = [keras.Input((10,), dtype="int64", name=name) for name in names]
    x = table(len(PIECES))(ids) + table(2)(types)
    x = layers.MultiHeadAttention(2, 4)(x, x, attention_mask=mask[:, None, :])
    model = keras.Model(inputs, head()(x[:, 0]))
    tokens = np.int32([[2, 4, 5, 6, 7, 1, 8, 3, 0, 0]])
    tensors, flags = [np.int32(tokens > 0), tokens, tokens * 0], {"vocabulary": PIECES}
    text = "Good films, odd plot"
    yield Example("BERT", "TextClassifier", model, flags, text, tensors, model(tensors))


def sounds(random):
    clip, flags = np.float32(random.uniform(-1, 1, (1, 1600))), {"sample_rate": RATE}
    frames = layers.Reshape((10, 160)), layers.Dense(8, "relu")
    model = chain((1600,), *frames, layers.GlobalAveragePooling1D(), head())
    yield Example("sound", "AudioClassifier", model, flags, clip[0], [clip], model(clip))
    model = chain((1600,), *frames, layers.GRU(4), head())
    gru = Example("sound, GRU", "AudioClassifier", model, flags, clip[0], [clip], model(clip))
    yield replace(gru, refusal="--recurrent unrolled")
    yield gru.variant("unrolled", {"recurrent": "unrolled"})


def examples():
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    return [*pictures(random), *texts(), *bert(), *sounds(random)]
