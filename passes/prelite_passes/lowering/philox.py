"""TensorFlow's generator of random bits, Philox 4x32 with ten rounds, in int32 and int64 ops."""

import numpy as np

from prelite_passes.ir.types import FLOAT32, INT32, INT64
from prelite_passes.rewrite.rules import Builder, Expr

_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.int64)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.int64)
_SEEDING_KEY = np.array([0x3EC8F720, 0x02461E29], np.int32)
_ROUNDS = 10


def unsigned(b: Builder, words: Expr) -> Expr:
    """Reads int32 words as unsigned numbers, in int64."""
    return b.cast(words, INT64) % 2**32


def _words(b: Builder, longs: Expr) -> Expr:
    """Splits each int64 into its low and its high int32, along a new last axis."""
    return b.op("Bitcast", longs, type=INT32)


def _apply_rounds(b: Builder, counters: Expr, key: Expr) -> Expr:
    """Applies the ten Philox rounds to counters of shape [count, 4]."""

    def one_round(number: Expr, state: Expr) -> list[Expr]:
        products = b.op("ReverseV2", _words(b, unsigned(b, state[:, ::2]) * _MULTIPLIERS), [1])
        round_key = b.cast(b.cast(key, INT64) + b.cast(number, INT64) * _KEY_STEPS, INT32)
        mixed = b.xor(b.xor(products[..., 1], state[:, 1::2]), round_key)
        return [b.reshape(b.stack([mixed, products[..., 0]], 2), state.sizes)]

    return b.repeat(_ROUNDS, one_round, counters)[0]


def bits(b: Builder, seed: Expr, numbers: Expr) -> Expr:
    """Returns the blocks with these numbers from a seed's random stream, as [count, 4] words."""
    mixed = _apply_rounds(
        b, b.reshape(_words(b, b.cast(seed, INT64)), [1, 4]), b.expr(_SEEDING_KEY)
    )[0]
    counters = numbers[:, None] * np.array([1, 0, 0, 0], np.int32) + mixed * np.array(
        [0, 0, 1, 1], np.int32
    )
    return _apply_rounds(b, counters, mixed[:2])


def advanced(b: Builder, counter: Expr, steps: Expr) -> Expr:
    """Adds each of the int64 steps to a counter of two int64, and gives [count, 4] words."""
    words, carry, sums = unsigned(b, b.reshape(_words(b, counter), [4])), steps, []
    for position in range(4):
        total = words[position] + carry
        sums.append(b.cast(total, INT32))
        carry = total // 2**32
    return b.stack(sums, 1)


def bits_from_state(b: Builder, key: Expr, counter: Expr, numbers: Expr) -> Expr:
    """Works like `bits`, for the stream of a generator's key and counter, which are int64."""
    counters = advanced(b, counter, b.cast(numbers, INT64))
    return _apply_rounds(b, counters, b.reshape(_words(b, key), [2]))


def fractions(b: Builder, words: Expr, width: int = 23) -> Expr:
    """Turns the low `width` bits of each word into a float in [0, 1)."""
    return b.cast(words % 2**width, FLOAT32) * 2.0**-width


def normals(b: Builder, words: Expr) -> Expr:
    """Turns pairs of words into a vector of normal samples, by the Box-Muller transform."""
    pairs = b.reshape(fractions(b, words), [-1, 2])
    radius, angle = b.sqrt(-2.0 * b.log(b.maximum(pairs[:, :1], 1e-7))), 2 * np.pi * pairs[:, 1:]
    return b.reshape(b.concat([b.sin(angle), b.cos(angle)], 1) * radius, [-1])
