"""Tracing the Keras 3 layers whose graph for an open shape differs from what a call gives."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import tensorflow as tf

_Method = Callable[..., Any]


@contextmanager
def traced_as_called(layers: Any) -> Iterator[None]:
    mended = {layers.TimeDistributed: _every_step, layers.CenterCrop: _crop_or_enlarge}
    originals = {layer: layer.call for layer in mended}
    for layer, call in mended.items():
        layer.call = partialmethod(call, originals[layer])
    # Saving would also trace the model for this property, with the shapes that it was built with.
    layers.Layer._default_save_signature = None
    try:
        yield
    finally:
        del layers.Layer._default_save_signature
        for layer, call in originals.items():
            layer.call = call


def _every_step(
    layer: Any, call: _Method, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Call a `TimeDistributed` whose steps are open, with the steps merged into the batch.

    Keras itself would take as many steps as the batch has rows.
    """
    if inputs.shape[1] is not None:
        return call(layer, inputs, training, mask)
    ops = sys.modules["keras"].ops

    def as_one_step(value: Any) -> Any:
        return ops.expand_dims(ops.reshape(value, (-1, *ops.shape(value)[2:])), 1)

    mask = None if mask is None else as_one_step(mask)
    rows = ops.squeeze(call(layer, as_one_step(inputs), training, mask), 1)
    return ops.reshape(rows, (*ops.shape(inputs)[:2], *ops.shape(rows)[1:]))


def _crop_or_enlarge(layer: Any, call: _Method, data: Any, **options: Any) -> Any:
    """Call a `CenterCrop` on open sizes, enlarging the picture if it is too small.

    When tracing, Keras takes an open size to be large enough, though a call enlarges a picture that
    is not.
    """
    axes = slice(-2, None) if layer.data_format == "channels_first" else slice(-3, -1)
    if not tf.is_tensor(data) or None not in data.shape[axes]:
        return call(layer, data, **options)
    cropped, size = call(layer, data, **options), (layer.height, layer.width)
    enlarge = sys.modules["keras"].preprocessing.image.smart_resize
    return tf.cond(
        tf.reduce_all(tf.shape(data)[axes] >= size),
        lambda: cropped,
        lambda: tf.cast(enlarge(data, size, data_format=layer.data_format), cropped.dtype),
    )
