"""EfficientNetB0 in Keras, with the ImageNet weights that timm publishes on Hugging Face.

The network in `keras.applications` pads its strided convolutions on one side, so these weights do
not fit it.
"""

import keras
import numpy as np
from keras import layers

_WEIGHTS = "timm/efficientnet_b0.ra_in1k"
_STAGES = (1, 1), (2, 2), (2, 2), (3, 2), (3, 1), (4, 2), (1, 1)
"""For each stage, the number of its blocks and the stride of the first."""
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def trained_efficientnet(side: int) -> keras.Model:
    """Return the network, which takes pixels from 0 to 255 and gives logits."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(_WEIGHTS, "model.safetensors"))

    def applied(layer, x, *arrays):
        y = layer(x)
        layer.set_weights(arrays)
        return y

    def convolved(x, name, stride=1):
        kernel, bias = weights[f"{name}.weight"].transpose(2, 3, 1, 0), weights.get(f"{name}.bias")
        size, _, depth, filters = kernel.shape
        x = layers.ZeroPadding2D(size // 2)(x) if size > 1 else x
        if depth < x.shape[-1]:
            layer = layers.DepthwiseConv2D(size, stride, use_bias=False)
            return applied(layer, x, kernel.swapaxes(2, 3))
        layer = layers.Conv2D(filters, size, stride)
        return applied(layer, x, kernel, np.zeros(filters) if bias is None else bias)

    def normalized(x, name):
        keys = "weight", "bias", "running_mean", "running_var"
        layer = layers.BatchNormalization(epsilon=1e-5)
        return applied(layer, x, *(weights[f"{name}.{key}"] for key in keys))

    def block(x, name, stride):
        y, widens = x, f"{name}.conv_pwl.weight" in weights
        norms = (f"{name}.bn{number}" for number in (1, 2, 3))
        if widens:
            y = keras.ops.silu(normalized(convolved(y, f"{name}.conv_pw"), next(norms)))
        y = keras.ops.silu(normalized(convolved(y, f"{name}.conv_dw", stride), next(norms)))
        gate = layers.GlobalAveragePooling2D(keepdims=True)(y)
        gate = keras.ops.silu(convolved(gate, f"{name}.se.conv_reduce"))
        y *= keras.ops.sigmoid(convolved(gate, f"{name}.se.conv_expand"))
        y = normalized(convolved(y, f"{name}.conv_pw{'l' * widens}"), next(norms))
        return x + y if x.shape == y.shape else y

    pixels = keras.Input((side, side, 3), name="pixels")
    x = layers.Normalization(mean=255 * _MEAN, variance=(255 * _DEVIATION) ** 2)(pixels)
    x = keras.ops.silu(normalized(convolved(x, "conv_stem", 2), "bn1"))
    for stage, (count, stride) in enumerate(_STAGES):
        for number in range(count):
            x = block(x, f"blocks.{stage}.{number}", 1 if number else stride)
    x = keras.ops.silu(normalized(convolved(x, "conv_head"), "bn2"))
    x = layers.GlobalAveragePooling2D()(x)
    matrix, bias = weights["classifier.weight"], weights["classifier.bias"]
    return keras.Model(pixels, applied(layers.Dense(len(bias)), x, matrix.T, bias))
