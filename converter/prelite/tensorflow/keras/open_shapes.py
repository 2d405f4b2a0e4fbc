"""Tracing Keras 3's TimeDistributed so that it gives what it gives when called.

Traced with an open number of steps, it takes as many steps as the batch has rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def steps_as_rows(keras: Any) -> Iterator[None]:
    """Meanwhile, an open number of steps joins the batch, and the layer sees one step of it."""
    wrapper, ops = keras.layers.TimeDistributed, keras.ops
    original = wrapper.call

    def as_one_step(value: Any) -> Any:
        rows = ops.reshape(value, (-1, *ops.shape(value)[2:]))
        return ops.expand_dims(rows, 1)

    def call(self: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if inputs.shape[1] is not None:
            return original(self, inputs, training, mask)
        mask = None if mask is None else as_one_step(mask)
        rows = ops.squeeze(original(self, as_one_step(inputs), training, mask), 1)
        return ops.reshape(rows, (*ops.shape(inputs)[:2], *ops.shape(rows)[1:]))

    wrapper.call = call
    try:
        yield
    finally:
        wrapper.call = original
