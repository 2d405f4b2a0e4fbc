"""This module decides whether a quantized language model is useful, by its distributions.

The measure is the mean Kullback-Leibler divergence of the file's from the source's. It is about
the logarithm of the factor by which the perplexity grows, and no offset of all logits changes it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from prelite.verification.channels import are_probabilities
from prelite.verification.quantized import NOISE_LIMITS, NoiseMeasurement, stands_out
from prelite.verification.variation import Array

DIVERGENCE_LIMITS = {"dynamic": 0.05, "float16": 0.005, "int4": 0.25, "int8": 0.25, "int16x8": 0.05}
"""For each mode, the largest allowed mean, in nats."""

_UNIFORM_SHARE = 0.01
"""Probabilities get this much of the uniform distribution, as a file may round small ones to 0."""
_LEAST_LIMIT = 1e-9
_LEAST_LOGARITHM = -1e4
"""A masked token may have a logit of minus infinity."""
_VALUES_AT_ONCE = 1 << 22


def log_softmax(logits: Array) -> Array:
    finite = np.nan_to_num(logits).astype(float)
    shifted = np.maximum(finite - finite.max(-1, keepdims=True), _LEAST_LOGARITHM)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def measure_divergence(
    expected: Sequence[Array],
    actual: Sequence[Array],
    mode: str,
    is_held_out: Sequence[bool],
    *,
    has_few_samples: bool = False,
) -> NoiseMeasurement:
    """The results are logits, log-probabilities or probabilities, along their last axis.

    As in `measure_noise`, a file that passes gets the figure of the held-out calls.
    """
    positions = [at for at, each in enumerate(expected) if each.size]
    tokens = _Tokens(*([side[at] for at in positions] for side in (expected, actual)))
    # For small errors, this ratio of divergences is the squared ratio of noise to signal.
    limit = min(DIVERGENCE_LIMITS[mode], NOISE_LIMITS[mode] ** 2 * tokens.information)
    limit, held_out = max(limit, _LEAST_LIMIT), np.array(is_held_out)[positions]
    found = [tokens.measure(np.ones_like(held_out), limit, allows_for_chance=has_few_samples)]
    if held_out.any():
        own = tokens.measure(held_out, limit, allows_for_chance=True)
        found.append(replace(own, summary=f"{own.summary} of {held_out.sum():,} held-out samples"))
    worst = max(found, key=lambda each: each.excess)
    shown = found[-1] if worst.passes else worst
    by_call = tokens.divergences / tokens.counts
    is_outlying = stands_out(np.sqrt(by_call))
    is_lost = is_outlying & (by_call > max(tokens.information, DIVERGENCE_LIMITS[mode]))
    return replace(
        worst,
        summary=shown.summary,
        divergence=shown.divergence,
        worst_calls=[positions[at] for at in np.argsort(-by_call)],
        outlying_calls=[positions[at] for at in np.flatnonzero(is_outlying)],
        lost_calls=[positions[at] for at in np.flatnonzero(is_lost)],
    )


class _Tokens:
    """The arrays hold one sum over the tokens of each call."""

    def __init__(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        self._are_probabilities = are_probabilities(expected)
        self.counts, self.divergences, self._agreements = np.zeros((3, len(expected)))
        total, entropy = np.zeros(expected[0].shape[-1]), 0.0
        for at, pair in enumerate(zip(expected, actual, strict=True)):
            for want, got in zip(*map(self._logarithms, pair), strict=True):
                probabilities = np.exp(want)
                self.counts[at] += len(want)
                self.divergences[at] += max(0, (probabilities * (want - got)).sum())
                self._agreements[at] += (want.argmax(1) == got.argmax(1)).sum()
                total += probabilities.sum(0)
                entropy -= (probabilities * want).sum()
        count = self.counts.sum()
        mean = total[total > 0] / count
        usual = -mean @ np.log(mean) if count > 1 else math.log(len(total))
        self.information = float(usual - entropy / count)
        """The divergence of the best file that ignores its input."""

    def _logarithms(self, result: Array) -> Iterator[Array]:
        """A few rows at a time, since a long sequence over a large vocabulary fills memory."""
        size = result.shape[-1]
        rows, step = result.reshape(-1, size), max(1, _VALUES_AT_ONCE // size)
        for part in (rows[at : at + step] for at in range(0, len(rows), step)):
            if self._are_probabilities:
                yield log_softmax(np.log(np.maximum(part, 0, dtype=float) + _UNIFORM_SHARE / size))
            else:
                yield log_softmax(part)

    def measure(self, calls: Array, limit: float, *, allows_for_chance: bool) -> NoiseMeasurement:
        count = int(self.counts[calls].sum())
        limit *= (1 + 3 / math.sqrt(count)) ** 2 if allows_for_chance else 1
        mean = float(self.divergences[calls].sum() / count)
        agreement = math.floor(1000 * self._agreements[calls].sum() / count) / 10
        summary = f"KL divergence {mean:.2g}, top-1 agreement {agreement:g}% over {count:,} tokens"
        return NoiseMeasurement(
            mean, limit, summary, mean <= limit, is_of_classes=True, divergence=mean
        )
