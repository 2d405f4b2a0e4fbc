"""The files that hold a model's variables."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from prelite.tensorflow.folders import readable
from prelite_passes.errors import PreliteError


def read(prefix: str, key: str) -> NDArray[Any]:
    path = Path(prefix)
    value = tf.train.load_checkpoint(str(readable(path.parent) / path.name)).get_tensor(key)
    return np.array(value, dtype=object if isinstance(value, bytes) else None)


def restore(folder: Path, stem: str, key: str, part: str, dtype: int) -> NDArray[Any]:
    """Read as a saver does: from a checkpoint of either version, and also a slice of a tensor."""
    prefix = os.path.join(readable(folder), stem)  # noqa: PTH118 (The stem may be empty.)
    try:
        (value,) = tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=[key], shape_and_slices=[part], dtypes=[tf.as_dtype(dtype)]
        )
    except tf.errors.OpError as error:
        cause = error.message.rpartition("}} ")[2].partition(" [Op:")[0]
        message = f"cannot read '{key}' from the checkpoint: {cause}"
        raise PreliteError(message, str(folder / stem)) from None
    return np.array(value.numpy(), dtype=object if value.dtype == tf.string else None)


def write(prefix: str, values: dict[str, Any]) -> None:
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=[tf.constant(value) for value in values.values()],
    )
