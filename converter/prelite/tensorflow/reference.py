"""Worker job: run a SavedModel on the CPU, for the numbers that its TFLite file should give."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from prelite.common.calls import Call, Outcome, Refusal
from prelite.tensorflow.folders import readable

_Runner = Callable[[Call], dict[str, Any]]

_LACKS_KERNEL = re.compile(
    r"No OpKernel was registered to support Op '\w+'|No registered '\w+' OpKernel"
    r"|Could not find device for node: .*|Op type not registered '\w+'"
    r"|[^\n.]*only supports? (the )?NHWC[^\n.]*"
)


def run(folder: Path, tags: tuple[str, ...], calls: Sequence[Call], fresh: bool) -> list[Outcome]:
    """Make the calls in order. `fresh` loads the model anew, which resets its variables."""
    if fresh:
        _load.cache_clear()
    try:
        runner = _load(folder, tags)
    except Exception as error:
        if (refusal := _refusal(error)).lacks_kernel:
            return [refusal] * len(calls)
        raise
    outcomes: list[Outcome] = []
    for call in calls:
        try:
            outcomes.append({name: _array(value) for name, value in runner(call).items()})
        except (tf.errors.OpError, TypeError, ValueError) as error:
            outcomes.append(_refusal(error))
    return outcomes


@functools.lru_cache(maxsize=1)
def _load(folder: Path, tags: tuple[str, ...]) -> _Runner:
    folder = readable(folder)
    loader = SavedModelLoader(str(folder))
    if loader.get_meta_graph_def_from_tags(tags).HasField("object_graph_def"):
        model = tf.saved_model.load(str(folder), tags)
        return lambda call: model.signatures[call.signature](
            **{name: tf.constant(value) for name, value in call.inputs.items()}
        )

    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.min_graph_nodes = -1  # Select twins in small graphs too.
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    signatures = loader.load(session, tags, clear_devices=True).signature_def

    def run_in_session(call: Call) -> Any:
        signature = signatures[call.signature]
        return session.run(
            {name: output.name for name, output in signature.outputs.items()},
            {signature.inputs[name].name: value for name, value in call.inputs.items()},
        )

    return run_in_session


def _array(value: Any) -> Any:
    value = value.numpy() if tf.is_tensor(value) else value
    return np.asarray(value, object if isinstance(value, bytes) else None)


def _refusal(error: Exception) -> Refusal:
    text = str(error)
    if match := _LACKS_KERNEL.search(text):
        return Refusal(match[0].strip(), lacks_kernel=True)
    # The cause comes just before the node's name, after a Python stack from the model's author.
    lines = [line.strip() for line in text.partition("[[{{")[0].splitlines() if line.strip()]
    return Refusal(lines[-1][:300] if lines else type(error).__name__, lacks_kernel=False)
