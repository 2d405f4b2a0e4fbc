"""The code of a Keras model's author."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import prelite
from fixtures.oracle import assert_matches, normal
from prelite.tensorflow import keras_files
from prelite.tensorflow.keras.imports import one_keras
from prelite.tensorflow.keras.user_code import import_objects

IMPORTS = [
    "import keras; Base = keras.layers.Layer",
    "import keras.layers as layers; Base = layers.Layer",
    "import tf_keras; Base = tf_keras.layers.Layer",
    "import tensorflow as tf; Base = tf.keras.layers.Layer",
    "import tensorflow.keras.backend as K, tensorflow.keras.layers as L; K.sum; Base = L.Layer",
    "import tensorflow.compat.v1 as tf; Base = tf.keras.layers.Layer",
    "from tensorflow import keras; Base = keras.layers.Layer",
    "from tensorflow.keras.layers import *; Base = Layer",
    "from tensorflow.python.keras.layers import Layer as Base",
    "from keras.engine.topology import Layer as Base",
    "import keras; keras.ops.sum; from keras import ops; from tf_keras.layers import Layer as Base",
]


@pytest.mark.parametrize("text", IMPORTS)
def test_each_import_gives_the_keras_of_the_file(tmp_path, text):
    (tmp_path / "beside.py").write_text(text)
    (file := tmp_path / "code.py").write_text(f"from beside import Base as Indirect\n{text}")
    before = vars(tf)["keras"]
    for k in keras, tf_keras:
        with one_keras(k, str(file)):
            names = import_objects(str(file), k)
        assert names["Base"] is names["Indirect"] is k.layers.Layer
    assert vars(tf)["keras"] is before and "beside" not in sys.modules


BLOCK = """
import tensorflow as tf

def register():
    @tf.keras.utils.register_keras_serializable("zoo")
    class Block(tf.keras.layers.Layer):
        def __init__(self, **more):
            super().__init__(**more)
            self.dense = tf.keras.layers.Dense(2)
            self.source = tf.random.Generator.from_state([-600, 5, 7], "philox")

        def call(self, x):
            rows = tf.stack([x[:, at] for at in range(x.shape[1])], 1)
            return self.dense(rows) + self.source.normal(tf.shape(rows))

        def compute_output_shape(self, shape):
            return shape

register()
"""


def test_a_registered_layer_with_an_unbuilt_part_a_generator_and_a_need_for_sizes(tmp_path):
    """The generator's counter overflows its first int64 within the first call."""
    (code := tmp_path / "zoo.py").write_text(BLOCK)
    with one_keras(keras, str(code)):
        import_objects(str(code), keras)
        block = keras.saving.get_registered_object("zoo>Block")()
        model = keras.Model(x := keras.Input((None, 2), name="x"), block(x))
        model(normal(1, 3, 2))
        model.save(file := tmp_path / "m.keras")
    block.source.reset([-600, 5, 7])
    shapes = {"x": (2, 3, 2)}
    result = prelite.convert(file, custom_objects=code, input_shapes=shapes, verify=False)
    calls = [{"x": normal(2, 3, 2)}] * 3
    assert_matches(result.content, lambda x: {"output_0": np.asarray(model(x))}, calls)


def test_a_class_of_the_other_keras_is_named(tmp_path):
    own = type("Own", (tf_keras.layers.Layer,), {})
    tf_keras.Sequential([own(input_shape=(2,))]).save(file := tmp_path / "m.h5")
    other = {"Own": type("Own", (keras.layers.Layer,), {})}
    with pytest.raises(prelite.PreliteError, match="file is of Keras 2, and Own of Keras 3"):
        keras_files.to_saved_model(file, tmp_path / "out", other)
