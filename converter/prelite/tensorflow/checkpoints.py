"""The files that hold a SavedModel's variables."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from prelite.tensorflow.folders import readable


def read(prefix: str, key: str) -> NDArray[Any]:
    path = Path(prefix)
    value = tf.train.load_checkpoint(str(readable(path.parent) / path.name)).get_tensor(key)
    return np.array(value, dtype=object if isinstance(value, bytes) else None)


def write(prefix: str, values: dict[str, Any]) -> None:
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=[tf.constant(value) for value in values.values()],
    )
