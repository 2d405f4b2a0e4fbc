"""Adapting an old Keras file, so that it keeps the meaning that it had when it was written.

The reference is loaded in the same way as the model, so verification cannot see a mistake here.
"""

import importlib
from typing import Any

import numpy as np
import tensorflow as tf
from packaging.version import Version

from prelite.tensorflow.keras import version_1
from prelite.tensorflow.keras.config import Entry, entries, layers_in, settings
from prelite_passes.errors import PreliteError

_OP_MODULES = ("numpy", "nn", "core", "math", "image", "linalg")
_ON_CUDNN = {"CuDNNLSTM": "LSTM", "CuDNNGRU": "GRU"}
_OLD_UPSAMPLING = "UpSampling2DFromCorners"
_OLD_SOFTMAX = "SoftmaxWithoutMask"


def migrate(config: Entry, version: Version, *, is_tf_keras: bool) -> None:
    """Rewrite the config of an older Keras in place, so that the installed one computes the same.

    `is_tf_keras` tells TensorFlow's own Keras from the stand-alone one of the same version.
    """
    for own in map(settings, layers_in(config)):
        # Authors write this key by hand, to make TensorFlow.js load a file.
        if "batchInputShape" in own:
            own["batch_input_shape"] = own.pop("batchInputShape")
    if version.major >= 3:
        _name_op_modules(config)
        _unwrap_single_ports(config)
        return
    if version.major < 2:
        version_1.to_version_2(config)
    version_1.replace_merges(config)
    for layer in layers_in(config):
        kind, own = layer["class_name"], settings(layer)
        if kind in _ON_CUDNN:  # Keras converts their weights.
            layer["class_name"] = _ON_CUDNN[kind]
            own |= {"recurrent_activation": "sigmoid"}
            own |= {"reset_after": True} if kind == "CuDNNGRU" else {}
        if kind in ("GRU", "GRUCell"):
            own.setdefault("reset_after", False)
        if kind == "UpSampling2D" and own.get("interpolation") == "bilinear":
            is_old = version < Version("2.4") and not is_tf_keras
            layer["class_name"] = _OLD_UPSAMPLING if is_old else kind
        if kind == "Softmax" and version < Version("2.4"):
            layer["class_name"] = _OLD_SOFTMAX
        for key, value in own.items():  # Some versions wrote objects that no version can read.
            if key.endswith("activation") and "module" not in layer and _is_function(value):
                own[key] = value["config"]
            if isinstance(value, dict) and value.get("type") == "ndarray":
                own[key] = value["value"]
            elif isinstance(value, dict) and value.get("class_name") == "__numpy__":
                own[key] = value["config"]["value"]


def from_browser(config: Entry) -> Version:
    """Clean up a config that TensorFlow.js wrote, and return the Keras version to read it as.

    That is the stand-alone Keras whose layers compute what those of TensorFlow.js do. TensorFlow.js
    writes null for each setting that has its default, and repeats a cell's settings in its `RNN`.
    """
    for layer in layers_in(config):
        own = settings(layer)
        repeated = settings(own.get("cell") or {}).keys() - {"name", "trainable", "dtype"}
        for key in [key for key, value in own.items() if value is None or key in repeated]:
            del own[key]
    return Version("2.3")


def _is_function(value: Any) -> bool:
    return isinstance(value, dict) and value.get("class_name") == "function"


def retired_objects(keras: Any) -> dict[str, Any]:
    """Return the layers and functions that Keras 2 once had, and that old files still name."""

    class UpSampling2DFromCorners(keras.layers.UpSampling2D):  # type: ignore[misc]
        """The old bilinear upsampling, which did not yet take pixels by their centers."""

        def call(self, inputs: Any) -> Any:
            is_first = self.data_format == "channels_first"
            pixels = tf.transpose(inputs, [0, 2, 3, 1]) if is_first else inputs
            known = pixels.shape[1:3]
            size = list(known) if known.is_fully_defined() else tf.shape(pixels)[1:3]
            resized = tf.compat.v1.image.resize_bilinear(
                pixels, np.array(self.size, "int32") * size
            )
            return tf.transpose(resized, [0, 3, 1, 2]) if is_first else resized

    class SoftmaxWithoutMask(keras.layers.Softmax):  # type: ignore[misc]
        """The old softmax, which handed a mask on to the next layer but did not yet apply it."""

        def call(self, inputs: Any) -> Any:
            return super().call(inputs)

    return {
        _OLD_UPSAMPLING: UpSampling2DFromCorners,
        _OLD_SOFTMAX: SoftmaxWithoutMask,
        "relu6": tf.nn.relu6,
    }


def repeat_masked_outputs(model: Any, keras: Any) -> None:
    """Make each `Bidirectional` repeat its last output at a masked step.

    Stand-alone Keras does that. TensorFlow's Keras makes that wrapper write zeros, whatever the
    file says.
    """
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Bidirectional):
            layer.forward_layer.zero_output_for_mask = False
            layer.backward_layer.zero_output_for_mask = False


def flip_kernels(model: Any, keras: Any) -> None:
    """Flip the kernels of a Theano model, as Theano convolves where TensorFlow correlates."""
    for layer in model._flatten_layers():
        kernels = [
            w for w in getattr(layer, "weights", ()) if "kernel" in w.name and w.shape.rank > 2
        ]
        if not hasattr(layer, "kernel_size") or isinstance(layer, keras.layers.RNN) or not kernels:
            continue
        is_even = any(size % 2 == 0 for size in layer.kernel_size)
        if layer.padding == "same" and (is_even or max(layer.strides) > 1):
            raise PreliteError(f"Theano pads '{layer.name}' in a way that TensorFlow does not")
        for kernel in kernels:
            kernel.assign(np.flip(kernel.numpy(), tuple(range(kernel.shape.rank - 2))))


def _unwrap_single_ports(config: Entry) -> None:
    """Unwrap the lists around the only input or output of a model nested in a `Sequential`.

    Keras 3 once wrote a list for a model's only output, and now reads that as a list. A
    `Sequential` then hands the list on, and cannot be built.
    """
    if Version(importlib.import_module("keras").__version__) < Version("3.8"):
        return  # The earliest releases read nothing but a list.
    for outer in (each for each in entries(config) if each["class_name"] == "Sequential"):
        for own in map(settings, settings(outer).get("layers", ())):
            for key in ("input_layers", "output_layers"):
                if isinstance(own.get(key), list) and len(own[key]) == 1:
                    own[key] = own[key][0]


def _name_op_modules(config: Entry) -> None:
    """Add its module to each entry that is an op, not a layer.

    In HDF5, Keras 3 forgets which entries are ops. It then takes `Add` for the layer.
    """
    modules = [importlib.import_module(f"keras.src.ops.{name}") for name in _OP_MODULES]
    for entry in entries(config):
        is_op = "inbound_nodes" in entry and entry["inbound_nodes"] and "module" not in entry
        if is_op and "trainable" not in settings(entry):
            home = next((each for each in modules if hasattr(each, entry["class_name"])), None)
            entry.update({"module": home.__name__} if home else {})
