"""What every runtime does alike with a series of calls."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from prelite.common.calls import Call, Outcome, Refusal, Tensors
from prelite.tflite.signatures import STORED, ports, scale_and_zero

Invoke = Callable[[str, Tensors], Tensors]
"""From a signature's name and its inputs, as the file stores them, to its outputs."""

_LACKS_KERNEL = re.compile(r"unresolved custom op|Select TensorFlow op")


def play(model: schema.ModelT, invoke: Invoke, calls: Iterable[Call]) -> Iterator[Outcome]:
    """Each call's outcome. The caller gives and gets floats where the file has them quantized."""
    last: Outcome = {}
    for call in calls:
        if call.feedback and isinstance(last, Refusal):
            yield last
            continue
        inputs = call.inputs_after({} if isinstance(last, Refusal) else last)
        try:
            takes, gives = ports(model, call.signature)
            stored = {name: _store(value, takes.get(name)) for name, value in inputs.items()}
            outputs = invoke(call.signature, stored)
            last = {name: _load(value, gives[name]) for name, value in outputs.items()}
        except (RuntimeError, ValueError) as error:
            last = refusal(error)
        yield last


def refusal(error: Exception) -> Refusal:
    reason = " ".join(str(error).split())
    return Refusal(reason, lacks_kernel=bool(_LACKS_KERNEL.search(reason)))


def _store(value: NDArray[Any], tensor: schema.TensorT) -> NDArray[Any]:
    if value.dtype.kind != "f" or not (parameters := scale_and_zero(tensor)):
        return value
    limits = np.iinfo(STORED[tensor.type])
    steps = np.round(value / parameters[0]) + parameters[1]
    return np.asarray(steps.clip(limits.min, limits.max), limits.dtype)


def _load(value: NDArray[Any], tensor: schema.TensorT) -> NDArray[Any]:
    if not (parameters := scale_and_zero(tensor)):
        return value
    return np.asarray((value.astype(np.float32) - parameters[1]) * parameters[0], np.float32)
