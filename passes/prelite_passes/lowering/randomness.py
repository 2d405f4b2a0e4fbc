"""Random numbers.

A stateless op gives the same numbers as in TensorFlow. The others give the same distribution.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.lowering import philox
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    fixed,
    integers,
    lowers,
    require,
    usual,
)

_SEED = integers(2, low=-(2**31), high=2**31, batched=False)
_CLOSE: dict[str, Any] = {"absolute": 1e-5}
_SAME_DISTRIBUTION: dict[str, Any] = {"random": True, "absolute": 0.1, "relative": 0.05}
_PHILOX = (1, 3)  # These select Philox by name, and as the CPU's default algorithm.
_BLOCKS_PER_GROUP, _BLOCKS_TRIED = 256, 5
"""TensorFlow reserves 256 blocks for each group of four truncated normals.

Only the first five are computed. The chance that they hold too few samples is about 1e-19.
"""


_Stream = Callable[[Expr], Expr]
"""Gives the blocks of random bits that have these numbers."""


def _stream_and_rest(b: Builder, operands: Sequence[Expr]) -> tuple[_Stream, Sequence[Expr]]:
    """Returns the seed's stream and the later operands. A V2 op has a key and a counter."""
    if not b.node.op.endswith("V2"):
        return partial(philox.bits, b, operands[0]), operands[1:]
    key, counter, algorithm, *rest = operands
    if not algorithm.made_by("StatelessRandomGetAlg", "StatelessRandomGetKeyCounterAlg"):
        _require_philox(algorithm)
    state = [_before(b, each, "Bitcast") for each in (key, counter)]
    if [(each.dtype, each.shape) for each in state] == [(INT64, (1,)), (INT64, (2,))]:
        return partial(philox.bits_from_state, b, *state), rest
    producer = key.made_by("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
    require(
        producer and producer is counter.made_by(producer.op),
        "its key comes from neither a seed nor a generator",
    )
    assert producer
    return partial(philox.bits, b, b.wrap(producer.inputs[0])), rest


def _require_philox(algorithm: Expr) -> None:
    number = int(algorithm.need_constant("its algorithm"))
    require(number in _PHILOX, "its algorithm is not Philox")


def _before(b: Builder, x: Expr, op: str) -> Expr:
    """Returns the signed integers from which `op` has made the uint64 `x`, or else `x` itself."""
    producer = x.made_by(op)
    return b.wrap(producer.inputs[0]) if producer else x


def _truncated(b: Builder, stream: _Stream, groups: Expr) -> Expr:
    """Takes, for each group, the first four normal samples that lie between -2 and 2."""
    numbers = groups[:, None] * _BLOCKS_PER_GROUP + np.arange(_BLOCKS_TRIED)
    drawn = philox.normals(b, stream(b.reshape(numbers, [-1])))
    drawn = b.reshape(drawn, [groups.size(0), 4 * _BLOCKS_TRIED])
    first = b.results("TopKV2", b.cast(b.abs(drawn) < 2.0, FLOAT32), 4)[1]
    return b.gather(drawn, first, 1, batch_dims=1)


_KINDS = "RandomUniform", "RandomNormal", "TruncatedNormal", "RandomUniformInt"


@lowers(
    *(f"Stateless{kind}{version}" for kind in _KINDS for version in ("", "V2")),
    because=LACKING,
    needs="float32 or int32 results, the Philox algorithm; the numbers equal TensorFlow's",
    examples=[
        *(example([3, 7], _SEED, op=f"Stateless{kind}", **_CLOSE) for kind in _KINDS[:3]),
        example([9], _SEED, -5, 1000, op="StatelessRandomUniformInt"),
    ],
)
def stateless(b: Builder, shape: Expr, *operands: Expr) -> Expr:
    require(b.result_type() in (FLOAT32, INT32), f"it draws {b.result_type()}")
    stream, bounds = _stream_and_rest(b, operands)
    sizes = b.elements(shape, shape.need_size(0, "its rank"))
    blocks = b.range(((count := b.product(sizes)) + 3) // 4)
    if "Truncated" in b.node.op:
        drawn = _truncated(b, stream, blocks)
    elif bounds:
        low, high = (b.cast(each, INT64) for each in bounds)
        drawn = b.cast(low + philox.unsigned(b, stream(blocks)) % (high - low), INT32)
    else:
        drawn = (philox.normals if "Normal" in b.node.op else philox.fractions)(b, stream(blocks))
    return b.reshape(b.reshape(drawn, [-1])[:count], sizes)


@lowers(
    "RngReadAndSkip",
    because=LACKING,
    needs="the Philox algorithm; a `tf.random.Generator` goes on from the state that was saved",
    examples=[
        example(
            integers(3, dtype="int64", low=-9999, high=9, batched=False, variable=True),
            1,
            np.uint64(21),
        )
    ],
)
def read_and_skip(b: Builder, handle: Expr, algorithm: Expr, count: Expr) -> Expr:
    """Returns the generator's state, and advances it past `count` numbers.

    The state is a counter of two int64 and a key. Each number drawn takes 256 blocks.
    """
    _require_philox(algorithm)
    state = b.reshape(b.op("ReadVariableOp", handle, dtype=INT64), [3])
    steps = b.reshape(b.cast(_before(b, count, "Cast"), INT64), [1]) * _BLOCKS_PER_GROUP
    words = b.reshape(philox.advanced(b, state[:2], steps), [2, 2])
    counter = b.op("Bitcast", words, type=INT64)
    b.results("AssignVariableOp", handle, b.concat([counter, state[2:]], 0))
    return state


@lowers(
    "StatelessMultinomial",
    because=LACKING,
    needs="the numbers equal TensorFlow's if TensorFlow runs the whole batch in one thread",
    examples=[example(fixed(2, 5), 7, _SEED)],
)
def stateless_categories(b: Builder, logits: Expr, samples: Expr, seed: Expr) -> Expr:
    """Looks up uniform samples in the cumulative sum of the unnormalized probabilities."""
    batch, (count,) = logits.size(0), b.elements(b.reshape(samples, [1]), 1)
    total = b.product([batch, count])
    pairs = b.reshape(philox.bits(b, seed, b.range((total + 1) // 2)), [-1, 2])[:total]
    drawn = (
        philox.fractions(b, pairs[:, 0], 20)
        + b.cast(philox.unsigned(b, pairs[:, 1]), FLOAT32) * 2.0**-52
    )
    cumulative = b.op("Cumsum", b.exp(logits - b.max(logits, 1, keep=True)), 1)
    found = b.op("UpperBound", cumulative, b.reshape(drawn, [batch, count]) * cumulative[:, -1:])
    return b.cast(b.minimum(found, logits.size(1) - 1), b.result_type())


def _uniform(b: Builder, shape: Any) -> Expr:
    seeds = {key: b.node.attrs[key] for key in ("seed", "seed2") if key in b.node.attrs}
    b.warnings.append(f"{b.node.op} draws from TensorFlow's distribution, but other numbers")
    return b.op("RandomUniform", shape, dtype=FLOAT32, **seeds)


@lowers(
    "RandomUniformInt",
    because=LACKING,
    examples=[example([9999], -50, 50, random=True, absolute=4)],
)
def uniform_integers(b: Builder, shape: Expr, low: Expr, high: Expr) -> Expr:
    """Combines two samples of 23 bits, so that taking the remainder adds almost no bias."""
    parts = b.cast(_uniform(b, b.concat([[2], shape], 0)) * 2.0**23, INT64)
    return low + b.cast(
        (parts[0] * 2**23 + parts[1]) % (b.cast(high, INT64) - b.cast(low, INT64)), low.dtype
    )


@lowers(
    "TruncatedNormal",
    because=LACKING,
    examples=[example([9999], dtype="float32", **_SAME_DISTRIBUTION)],
)
def truncated_normal(b: Builder, shape: Expr) -> Expr:
    """Applies the inverse distribution function of a normal that is truncated at -2 and 2."""
    return b.op("Erfinv", (2.0 * _uniform(b, shape) - 1.0) * math.erf(math.sqrt(2))) * math.sqrt(2)


@lowers("RandomShuffle", because=LACKING, examples=[example(usual(9, 2, least=1), random=True)])
def shuffle(b: Builder, x: Expr) -> Expr:
    """Sorts the rows by random keys."""
    return b.gather(x, b.results("TopKV2", _uniform(b, [x.size(0)]), x.size(0))[1])
