"""The files that hold a SavedModel's variables."""

from typing import Any

import numpy as np
import tensorflow as tf


def read(prefix: str, key: str) -> Any:
    value = tf.train.load_checkpoint(prefix).get_tensor(key)
    return np.array(value, dtype=object if isinstance(value, bytes) else None)


def write(prefix: str, values: dict[str, Any]) -> None:
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=[tf.constant(value) for value in values.values()],
    )
