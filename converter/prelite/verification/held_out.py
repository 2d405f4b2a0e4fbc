"""This module chooses the samples that take no part in quantizing, so that they can judge it."""

from collections.abc import Mapping, Sequence

import numpy as np

from prelite.common.calls import Call, SampleKey
from prelite.verification.quantized import ENOUGH_SAMPLES

_CALLS_FOR_ONE_HELD_OUT = 4


def are_enough(calls: Sequence[Call]) -> bool:
    """Whether one signature's calls can judge a quantized file. A call may hold a whole batch."""
    if len(calls) < _CALLS_FOR_ONE_HELD_OUT:
        return False
    batch = min((len(each) for each in calls[0].inputs.values() if each.ndim > 1), default=1)
    return len(calls) * batch >= ENOUGH_SAMPLES


def hold_out(samples: Mapping[str, Sequence[Call]]) -> frozenset[SampleKey]:
    """The choice is random, as data may be sorted or may alternate, but the same on each run."""
    random, chosen = np.random.default_rng(0), list[SampleKey]()
    for calls in filter(are_enough, samples.values()):
        order = random.permutation(len(calls))
        chosen += (calls[at].key for at in order[: len(calls) // _CALLS_FOR_ONE_HELD_OUT])
    return frozenset(chosen)
