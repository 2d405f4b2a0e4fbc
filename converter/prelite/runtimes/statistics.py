"""The LiteRT worker's job: what a float file's inputs and outputs look like over some calls."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prelite.common.calls import Call, Refusal
from prelite.runtimes import interpreter
from prelite.runtimes.session import play
from prelite_passes.ir import Array

_VALUES_FROM_A_CALL = 512


@dataclass
class Statistics:
    """The statistics of one float tensor over some calls.

    `low`, `high` and each call's entry in `means` are by channel, along the last axis.
    """

    low: Array
    high: Array
    means: list[Array]
    values: list[Array]
    """A random sample of the elements, from each call."""


def observe(
    content: bytes, calls: Sequence[Call], names: Sequence[str], seconds: float | None
) -> dict[str, Statistics]:
    """The statistics of the float inputs, and of the float outputs in `names`."""
    found: dict[str, Statistics] = {}
    random = np.random.default_rng(0)
    outcomes = play(content, interpreter.start(content), calls, seconds)
    for call, outcome in zip(calls, outcomes, strict=True):
        outputs = {} if isinstance(outcome, Refusal) else {name: outcome[name] for name in names}
        for name, array in {**call.inputs, **outputs}.items():
            if array.dtype != np.float32 or not array.size or not array.ndim:
                continue
            rows = array.reshape(-1, array.shape[-1])
            own = found.setdefault(name, Statistics(rows[0], rows[0], [], []))
            if len(own.low) == rows.shape[1]:
                own.low, own.high = (
                    np.minimum(own.low, rows.min(0)),
                    np.maximum(own.high, rows.max(0)),
                )
                own.means.append(rows.mean(0))
            own.values.append(random.choice(array.ravel(), _VALUES_FROM_A_CALL))
    return found
