"""The ops that read a string lookup, with an open batch."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import prelite
from fixtures import modules, oracle


def test_embeddings_and_encodings_of_looked_up_words(tmp_path):
    words, table = ["red", "fish", "blue"], modules.weights(4, 2)
    ids = keras.layers.StringLookup(vocabulary=words)
    modes = "one_hot", "multi_hot", "count"
    layers = {
        mode: tf_keras.layers.StringLookup(vocabulary=words, output_mode=mode) for mode in modes
    }
    embedding = keras.layers.Embedding(4, 2, weights=[table])

    def function(x):
        encoded = {
            mode: layer(x[:, :1] if mode == "one_hot" else x) for mode, layer in layers.items()
        }
        return {mode: y @ table for mode, y in encoded.items()} | {"embedded": embedding(ids(x))}

    owned = [ids.lookup_table, embedding.embeddings.value, *layers.values()]
    specs = {"x": tf.TensorSpec([None, 2], tf.string)}
    model = modules.save(tmp_path, owned, serving_default=(function, specs))
    rows = [[b"fish", b"fish"]], [[b"blue", b"cat"], [b"", b"red"], [b"red", b"blue"]]
    calls = [{"x": np.array(each)} for each in rows]
    oracle.assert_matches(prelite.convert(model, verify=False).content, oracle.source(model), calls)
