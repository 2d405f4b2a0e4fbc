"""Random numbers. Stateless ops give TensorFlow's own, and others the same distribution."""

import math
from collections.abc import Sequence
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
_ALIKE: dict[str, Any] = {"random": True, "absolute": 0.1, "relative": 0.05}
_PHILOX = (1, 3)  # By name, or as the CPU's default.
_BLOCKS_FOR_A_GROUP, _BLOCKS_TRIED = 256, 5
"""Four truncated normals have this many blocks to themselves. Five hold them but once in 1e19."""


def _seed_and_rest(b: Builder, operands: Sequence[Expr]) -> tuple[Expr, Sequence[Expr]]:
    if not b.node.op.endswith("V2"):
        return operands[0], operands[1:]
    key, counter, algorithm, *rest = operands
    maker = key.made_by("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
    require(maker and maker is counter.made_by(maker.op), "its key does not come from a seed")
    is_default = algorithm.made_by("StatelessRandomGetAlg", "StatelessRandomGetKeyCounterAlg")
    require(
        is_default or int(algorithm.need_constant("its algorithm")) in _PHILOX, "it is no Philox"
    )
    assert maker
    return b.wrap(maker.inputs[0]), rest


def _truncated(b: Builder, seed: Expr, groups: Expr) -> Expr:
    numbers = groups[:, None] * _BLOCKS_FOR_A_GROUP + np.arange(_BLOCKS_TRIED)
    drawn = philox.normals(b, philox.bits(b, seed, b.reshape(numbers, [-1])))
    drawn = b.reshape(drawn, [groups.size(0), 4 * _BLOCKS_TRIED])
    first = b.results("TopKV2", b.cast(b.abs(drawn) < 2.0, FLOAT32), 4)[1]
    return b.gather(drawn, first, 1, batch_dims=1)


_KINDS = "RandomUniform", "RandomNormal", "TruncatedNormal", "RandomUniformInt"


@lowers(
    *(f"Stateless{kind}{version}" for kind in _KINDS for version in ("", "V2")),
    because=LACKING,
    needs="float32 or int32, and Philox",
    examples=[
        *(example([3, 7], _SEED, op=f"Stateless{kind}", **_CLOSE) for kind in _KINDS[:3]),
        example([9], _SEED, -5, 1000, op="StatelessRandomUniformInt"),
    ],
)
def stateless(b: Builder, shape: Expr, *operands: Expr) -> Expr:
    require(b.result_type() in (FLOAT32, INT32), f"it draws {b.result_type()}")
    seed, bounds = _seed_and_rest(b, operands)
    sizes = b.elements(shape, shape.need_size(0, "its rank"))
    blocks = b.range(((count := b.product(sizes)) + 3) // 4)
    if "Truncated" in b.node.op:
        drawn = _truncated(b, seed, blocks)
    elif bounds:
        low, high = (b.cast(each, INT64) for each in bounds)
        drawn = b.cast(low + philox.unsigned(b, philox.bits(b, seed, blocks)) % (high - low), INT32)
    else:
        drawn = (philox.normals if "Normal" in b.node.op else philox.fractions)(
            b, philox.bits(b, seed, blocks)
        )
    return b.reshape(b.reshape(drawn, [-1])[:count], sizes)


@lowers(
    "StatelessMultinomial",
    because=LACKING,
    needs="TensorFlow's own numbers if it takes the whole batch in one thread",
    examples=[example(fixed(2, 5), 7, _SEED)],
)
def stateless_categories(b: Builder, logits: Expr, samples: Expr, seed: Expr) -> Expr:
    batch, (count,) = logits.size(0), b.elements(b.reshape(samples, [1]), 1)
    total = b.product([batch, count])
    pairs = b.reshape(philox.bits(b, seed, b.range((total + 1) // 2)), [-1, 2])[:total]
    drawn = (
        philox.fractions(b, pairs[:, 0], 20)
        + b.cast(philox.unsigned(b, pairs[:, 1]), FLOAT32) * 2.0**-52
    )
    running = b.op("Cumsum", b.exp(logits - b.max(logits, 1, keep=True)), 1)
    found = b.op("UpperBound", running, b.reshape(drawn, [batch, count]) * running[:, -1:])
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
    """Two draws of 23 bits, so that the remainder favours no value."""
    parts = b.cast(_uniform(b, b.concat([[2], shape], 0)) * 2.0**23, INT64)
    return low + b.cast(
        (parts[0] * 2**23 + parts[1]) % (b.cast(high, INT64) - b.cast(low, INT64)), low.dtype
    )


@lowers("TruncatedNormal", because=LACKING, examples=[example([9999], dtype="float32", **_ALIKE)])
def truncated_normal(b: Builder, shape: Expr) -> Expr:
    return b.op("Erfinv", (2.0 * _uniform(b, shape) - 1.0) * math.erf(math.sqrt(2))) * math.sqrt(2)


@lowers("RandomShuffle", because=LACKING, examples=[example(usual(9, 2, least=1), random=True)])
def shuffle(b: Builder, x: Expr) -> Expr:
    return b.gather(x, b.results("TopKV2", _uniform(b, [x.size(0)]), x.size(0))[1])
