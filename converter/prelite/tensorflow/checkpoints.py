"""The files that hold a SavedModel's variables."""

from typing import Any

import numpy as np
import tensorflow as tf


def read(prefix: str, key: str) -> Any:
    value = tf.train.load_checkpoint(prefix).get_tensor(key)
    return np.array(value, dtype=object if isinstance(value, bytes) else None)
