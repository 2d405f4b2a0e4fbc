"""Worker job: what a float file's inner tensors look like over some calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prelite.common.calls import Call, Refusal
from prelite.runtimes.jobs import start
from prelite.runtimes.session import play
from prelite.tflite import flatbuffer
from prelite.tflite.exposure import expose
from prelite.tflite.signatures import signature_def

_VALUES_FROM_A_CALL = 512


@dataclass
class Seen:
    """All but `values` are by channel, along the last axis."""

    low: NDArray[Any]
    high: NDArray[Any]
    means: list[NDArray[Any]]
    values: list[NDArray[Any]]


def observe(content: bytes, calls: Sequence[Call]) -> dict[tuple[int, int], Seen]:
    """By subgraph and tensor, for the first call's signature. What is inside a loop is not seen."""
    model, signature = flatbuffer.parse(content), calls[0].signature
    expose(model, signature)
    entry, own = signature_def(model, signature), [c for c in calls if c.signature == signature]
    inputs, outputs = (
        {p.name.decode(): p.tensorIndex for p in side or ()}
        for side in (entry.inputs, entry.outputs)
    )
    found: dict[tuple[int, int], Seen] = {}
    random = np.random.default_rng(0)
    for call, outcome in zip(
        own, play(model, start("interpreter", flatbuffer.serialize(model)), own), strict=True
    ):
        arrays = {inputs[name]: each for name, each in call.inputs.items()}
        arrays |= (
            {} if isinstance(outcome, Refusal) else {outputs[k]: v for k, v in outcome.items()}
        )
        for index, array in arrays.items():
            if array.dtype != np.float32 or not array.size or not array.ndim:
                continue
            rows = array.reshape(-1, array.shape[-1])
            seen = found.setdefault((entry.subgraphIndex, index), Seen(rows[0], rows[0], [], []))
            if len(seen.low) == rows.shape[1]:
                seen.low, seen.high = (
                    np.minimum(seen.low, rows.min(0)),
                    np.maximum(seen.high, rows.max(0)),
                )
                seen.means.append(rows.mean(0))
            seen.values.append(random.choice(array.ravel(), _VALUES_FROM_A_CALL))
    return found
