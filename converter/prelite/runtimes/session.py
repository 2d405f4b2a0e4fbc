"""What every runtime does alike with a series of calls."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from prelite.common.calls import Call, Outcome, Refusal, Tensors

Invoke = Callable[[str, Tensors], Tensors]
"""From a signature's name and its inputs, as the file stores them, to its outputs."""

_LACKS_KERNEL = re.compile(r"unresolved custom op|Select TensorFlow op")
_STORED: dict[int, Any] = {schema.TensorType.INT8: np.int8, schema.TensorType.INT16: np.int16}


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


def signature_def(model: schema.ModelT, name: str) -> schema.SignatureDefT:
    for entry in model.signatureDefs or ():
        if entry.signatureKey.decode() == name:
            return entry
    raise ValueError(f"the file has no signature '{name}'")


def ports(model: schema.ModelT, signature: str) -> list[Mapping[str, schema.TensorT]]:
    """The input tensors and the output tensors, by name."""
    entry = signature_def(model, signature)
    tensors = model.subgraphs[entry.subgraphIndex].tensors
    return [
        {port.name.decode(): tensors[port.tensorIndex] for port in side or ()}
        for side in (entry.inputs, entry.outputs)
    ]


def scale_and_zero(tensor: schema.TensorT | None) -> tuple[float, int] | None:
    if tensor is None or tensor.type not in _STORED or tensor.quantization is None:
        return None
    if (scale := tensor.quantization.scale) is None or len(scale) != 1:
        return None
    return float(scale[0]), int(tensor.quantization.zeroPoint[0])


def _store(value: NDArray[Any], tensor: schema.TensorT) -> NDArray[Any]:
    if value.dtype.kind != "f" or not (parameters := scale_and_zero(tensor)):
        return value
    limits = np.iinfo(_STORED[tensor.type])
    steps = np.round(value / parameters[0]) + parameters[1]
    return np.asarray(steps.clip(limits.min, limits.max), limits.dtype)


def _load(value: NDArray[Any], tensor: schema.TensorT) -> NDArray[Any]:
    if not (parameters := scale_and_zero(tensor)):
        return value
    return np.asarray((value.astype(np.float32) - parameters[1]) * parameters[0], np.float32)
