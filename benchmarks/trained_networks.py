"""ResNet50 and EfficientNetB0 in Keras, with timm's ImageNet weights from Hugging Face.

The networks in `keras.applications` pad their strided convolutions on one side, so these weights do
not fit them. Both networks here take pixels from 0 to 255, and give logits.
"""

import re

import numpy as np

_MEAN, _DEVIATION = np.array([123.675, 116.28, 103.53]), np.array([58.395, 57.12, 57.375])


class _Layers:
    """Makes Keras layers that hold a checkpoint's weights. Their shapes give the layers' sizes."""

    def __init__(self, keras, repository: str, side: int = 224) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        self._layers = keras.layers
        self.weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self.input = keras.Input((side, side, 3))
        self.normalized = keras.layers.Normalization(-1, _MEAN, _DEVIATION**2)(self.input)

    def blocks(self, pattern: str) -> list[str]:
        return sorted({found[0] for key in self.weights if (found := re.match(pattern, key))})

    def convolution(self, x, name: str, strides: int = 1, activation: str | None = None):
        kernel, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        filters, depth, size, _ = kernel.shape
        if strides > 1 and size > 1:  # PyTorch pads both sides alike.
            x = self._layers.ZeroPadding2D(size // 2)(x)
        shared = size, strides, "same" if strides == 1 else "valid"
        options = {"use_bias": bias is not None, "activation": activation}
        if depth == 1:
            layer, order = self._layers.DepthwiseConv2D(*shared, **options), (2, 3, 0, 1)
        else:
            layer, order = self._layers.Conv2D(filters, *shared, **options), (2, 3, 1, 0)
        return _applied(layer, x, [kernel.transpose(order), *([] if bias is None else [bias])])

    def unit(self, x, name: str, norm: str, strides: int = 1, activation: str | None = None):
        keys = "weight", "bias", "running_mean", "running_var"
        x = _applied(
            self._layers.BatchNormalization(epsilon=1e-5),
            self.convolution(x, name, strides),
            [self.weights[f"{norm}.{key}"] for key in keys],
        )
        return self._layers.Activation(activation)(x) if activation else x

    def classifier(self, x, name: str):
        kernel, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        pooled = self._layers.GlobalAveragePooling2D()(x)
        return _applied(self._layers.Dense(len(bias)), pooled, [kernel.T, bias])


def _applied(layer, x, weights: list[np.ndarray]):
    result = layer(x)
    layer.set_weights(weights)
    return result


def resnet50(keras):
    own, layers = _Layers(keras, "timm/resnet50.a1_in1k"), keras.layers
    x = own.unit(own.normalized, "conv1", "bn1", 2, "relu")
    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in own.blocks(r"layer\d\.\d\."):
        is_first = block.endswith(".0.")
        strides = 2 if is_first and block != "layer1.0." else 1
        y = own.unit(x, f"{block}conv1", f"{block}bn1", 1, "relu")
        y = own.unit(y, f"{block}conv2", f"{block}bn2", strides, "relu")
        if is_first:
            x = own.unit(x, f"{block}downsample.0", f"{block}downsample.1", strides)
        x = layers.ReLU()(x + own.unit(y, f"{block}conv3", f"{block}bn3"))
    return keras.Model(own.input, own.classifier(x, "fc"))


def efficientnet_b0(keras, side: int = 224):
    own, layers = _Layers(keras, "timm/efficientnet_b0.ra_in1k", side), keras.layers
    x = own.unit(own.normalized, "conv_stem", "bn1", 2, "swish")
    for block in own.blocks(r"blocks\.\d\.\d\."):
        expands, norms = block != "blocks.0.0.", (f"{block}bn{n}" for n in (1, 2, 3))
        y = own.unit(x, f"{block}conv_pw", next(norms), 1, "swish") if expands else x
        strides = 2 if re.match(r"blocks\.[1235]\.0", block) else 1
        y = own.unit(y, f"{block}conv_dw", next(norms), strides, "swish")
        gates = layers.GlobalAveragePooling2D(keepdims=True)(y)
        gates = own.convolution(gates, f"{block}se.conv_reduce", activation="swish")
        y *= own.convolution(gates, f"{block}se.conv_expand", activation="sigmoid")
        y = own.unit(y, f"{block}conv_pwl" if expands else f"{block}conv_pw", next(norms))
        x = x + y if x.shape == y.shape else y
    x = own.unit(x, "conv_head", "bn2", 1, "swish")
    return keras.Model(own.input, own.classifier(x, "classifier"))
