"""Rewriting a Keras 1 model's description in the terms of Keras 2."""

from typing import Any

from prelite.tensorflow.keras.config import MODELS, Entry, layers_in, settings
from prelite_passes.errors import PreliteError

_CLASSES = {
    **{f"Convolution{n}D": f"Conv{n}D" for n in (1, 2, 3)},
    **{f"AtrousConvolution{n}D": f"Conv{n}D" for n in (1, 2)},
    "SeparableConvolution2D": "SeparableConv2D",
}
_KEYS = {
    "nb_filter": "filters",
    "filter_length": "kernel_size",
    "border_mode": "padding",
    "subsample": "strides",
    "subsample_length": "strides",
    "stride": "strides",
    "atrous_rate": "dilation_rate",
    "pool_length": "pool_size",
    "length": "size",
    "bias": "use_bias",
    "inner_activation": "recurrent_activation",
    "input_dtype": "dtype",
    "p": "rate",
    "sigma": "stddev",
}
_FOR_TRAINING = (
    *("init", "inner_init", "forget_bias_init", "beta_init", "gamma_init", "consume_less"),
    *("dropout", "dropout_W", "dropout_U", "input_length", "depthwise_init", "pointwise_init"),
)
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}
_NO_SUCCESSOR = ("Highway", "MaxoutDense", "SReLU", "Deconvolution2D", "ParametricSoftplus")


def to_version_2(config: Entry) -> None:
    for layer in list(layers_in(config)):
        kind, own = layer["class_name"], settings(layer)
        if kind in _NO_SUCCESSOR or (kind == "BatchNormalization" and own.pop("mode", 0)):
            what = f"{kind} '{own.get('name')}'"
            raise PreliteError(f"Keras 1's {what} has no equal in a later Keras")
        if kind not in (*MODELS, "Merge", "Lambda"):
            _rename(layer)


def _rename(layer: Entry) -> None:
    kind, own = layer["class_name"], settings(layer)
    layer["class_name"] = _CLASSES.get(kind, kind)
    for key in list(own):
        if key in _FOR_TRAINING or key.endswith(("_regularizer", "_constraint")):
            del own[key]
        elif key in _KEYS:
            own[_KEYS[key]] = own.pop(key)
    if kind != "Embedding":
        own.pop("input_dim", None)
        own.update({"units": own.pop("output_dim")} if "output_dim" in own else {})
    sides = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
    if sizes := [own.pop(key) for key in sides if key in own]:
        own["kernel_size"] = sizes
    if order := own.pop("dim_ordering", None):
        own["data_format"] = "channels_first" if order == "th" else "channels_last"
    if kind == "ZeroPadding2D" and len(own["padding"]) == 4:
        own["padding"] = [own["padding"][:2], own["padding"][2:]]
    if kind == "TimeDistributedDense":  # Dense now works on the last axis of any input.
        layer["class_name"] = "Dense"


def replace_merges(config: Entry) -> None:
    """Replace each `Merge` by the layer that succeeded it.

    `Merge` lived on until Keras 2.1, also as the first layer of a Sequential.
    """
    first = next(layers_in(config), {})
    if config["class_name"] == "Sequential" and "layers" in settings(first):
        layers: list[Entry] = []
        end = _chain(config, layers) if first["class_name"] == "Merge" else None
        inputs = [[each["name"], 0, 0] for each in layers if not each["inbound_nodes"]]
        graph = {"name": "model", "layers": layers, "input_layers": inputs, "output_layers": [end]}
        config.update({"class_name": "Model", "config": graph} if end else {})
    for layer in (each for each in layers_in(config) if each["class_name"] == "Merge"):
        own = settings(layer)
        mode, layer["config"] = own["mode"], {"name": own["name"]}
        if mode == "concat":
            layer["class_name"], layer["config"]["axis"] = "Concatenate", own["concat_axis"]
        elif mode == "dot":
            layer["class_name"], layer["config"]["axes"] = "Dot", own["dot_axes"]
        elif isinstance(mode, str) and mode in _MERGES:
            layer["class_name"] = _MERGES[mode]
        else:
            raise PreliteError(f"the Merge '{own['name']}' has a mode that no later Keras has")


def _chain(sequential: Entry, layers: list[Entry]) -> list[Any]:
    """Adds the layers in the form of a functional model. Returns the last one's output."""
    listed: list[Entry] = settings(sequential).get("layers") or sequential["config"]
    first = settings(listed[0])
    if listed[0]["class_name"] == "Merge":
        ends = [_chain(branch, layers) for branch in first.pop("layers")]
    else:
        name = f"{first['name']}_input"
        own = {key: first[key] for key in ("batch_input_shape", "dtype") if key in first}
        entry: Entry = {"class_name": "InputLayer", "name": name, "config": {"name": name, **own}}
        layers.append({**entry, "inbound_nodes": []})
        ends = [[name, 0, 0]]
    for layer in listed:
        layers.append({**layer, "name": settings(layer)["name"], "inbound_nodes": [ends]})
        ends = [[settings(layer)["name"], 0, 0]]
    return ends[0]
