"""This module generates valid, repeatable inputs for a signature."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prelite.common.calls import Tensors
from prelite.verification.result import CannotVerifyError
from prelite.verification.specs import InputSpec

MAX_ELEMENTS = 1 << 26
"""The inputs of one call may hold at most this many values."""

_Specs = Mapping[str, InputSpec]
_Shape = tuple[int, ...]
Sizes = list[dict[str, _Shape]]
"""Two sets of input shapes, a smaller and a larger one. They differ in open dimensions only."""

_BATCHES = 1, 3
_LARGE_SAMPLE = 1 << 16
"""If one sample has at least this many values, the larger batch is 2 and not 3."""
_LENGTHS = (5, 7), (32, 48), (224, 256), (1024, 1536)
_AUDIO_LENGTHS = 16000, 24000
_MAX_EQUAL_SIZE = 256
"""The largest size to try for a batch and a length at once.

Attention needs memory in proportion to the cube of that size.
"""
_MAX_TABLE_ROWS = 512
_WIDE_INTEGER_END = 4
_WORDS = np.array([b"the", b"of", b"a b", b"yes", b"no", b"1"], object)

# Each entry says which of the two sizes a call has, and whether it is padded. A resize resets
# LiteRT's variable tensors, so only a call that repeats the previous size can show leaked state.
_SCHEDULE = (0, False), (0, False), (1, False), (1, True), (0, True)
_GAINS = 1, 0.5, 1.5, 1, 1
"""The amplitude varies by call, as a trained network responds alike to all noise of one level."""
CALLS = len(_SCHEDULE)


@dataclass(frozen=True)
class Distribution:
    """The scale and the sign of the generated values in a series of calls."""

    gain: float = 1
    sign: int = 0
    """If it is 1 or -1, all values have this sign and none is near zero.

    Logarithms and divisions need such values.
    """


USUAL, LARGE = Distribution(), Distribution(100)
OTHER_DISTRIBUTIONS = (
    *(
        Distribution(sign=1),
        Distribution(10),
        Distribution(0.1),
        Distribution(255, sign=1),
        Distribution(sign=-1),
    ),
    *(
        Distribution(10, sign=1),
        Distribution(10, sign=-1),
        Distribution(0.001),
        Distribution(10_000, sign=1),
    ),
)


def series(
    specs: _Specs, sizes: Sizes, distribution: Distribution = USUAL, count: int = CALLS
) -> list[Tensors]:
    """Generate the inputs of `count` successive calls."""
    random = np.random.default_rng([0, abs(hash((distribution.gain, distribution.sign + 1)))])
    calls = []
    for number in range(count):
        size, padded = _SCHEDULE[number % CALLS]
        inputs = {}
        for position, (name, shape) in enumerate(sorted(sizes[size].items())):
            spec = specs[name]
            tensor = np.array(_values(spec, shape, random, distribution, number), spec.dtype)
            if spec.dtype.kind == "b" and tensor.size == 1:  # A flag takes both values.
                tensor[...] = number >> position % 2 & 1
            if padded and (spec.mask_value is not None or not distribution.sign):
                _pad(tensor, spec)
            inputs[name] = tensor
        calls.append(inputs)
    return calls


def extremes(specs: _Specs, sizes: Sizes) -> list[Tensors]:
    """Generate one call of zeros and one of large values, if any input holds real numbers."""
    real = [name for name, spec in specs.items() if _is_real(spec)]
    usual, large = (series(specs, sizes, distribution, 1)[0] for distribution in (USUAL, LARGE))
    zeros = {name: np.zeros_like(usual[name]) for name in real}
    return [usual | zeros, usual | {name: large[name] for name in real}] if real else []


def candidate_sizes(specs: _Specs) -> list[Sizes]:
    """List the sizes to try: first those that suit the graph, then others as fallbacks."""
    sample = sum(math.prod(n or 1 for n in _shape(spec)) for spec in specs.values())
    small_batches = (1, 2) if sample >= _LARGE_SAMPLE else _BATCHES
    candidates = [(small_batches, lengths) for lengths in _lengths(specs)]
    # The first dimension need not be a batch: it may count samples or time steps.
    has_open_batch_and_length = any(
        None in _shape(spec)[1:] and not _shape(spec)[0] for spec in specs.values()
    )
    candidates += [
        (pair, pair)
        for _, pair in candidates
        if not has_open_batch_and_length or pair[1] <= _MAX_EQUAL_SIZE
    ]
    if all(len(_shape(spec)) == 1 and spec.extent.least > 1 for spec in specs.values()):
        candidates.sort(key=lambda candidate: candidate[0] == small_batches)
    # An open dimension may have to equal one that another input fixes.
    fixed = {axis: n for spec in specs.values() for axis, n in enumerate(_shape(spec)) if n}
    pairs = []
    # In TensorFlow 1 a flag or a dropout rate is usually declared with no shape at all.
    unranked = [name for name, spec in specs.items() if spec.shape is None]
    scalars_first = len(unranked) < len(specs)
    for batches, lengths in candidates:
        for known in {}, fixed:
            pair = [
                {
                    name: _concrete_shape(_shape(spec), known, batch, length)
                    for name, spec in specs.items()
                }
                for batch, length in zip(batches, lengths, strict=True)
            ]
            as_scalars = [shapes | dict.fromkeys(unranked, ()) for shapes in pair]
            for each in (as_scalars, pair) if scalars_first else (pair, as_scalars):
                if each not in pairs and count_values(each) <= MAX_ELEMENTS:
                    pairs.append(each)
    if not pairs:
        raise CannotVerifyError(
            f"cannot verify: one call's inputs would hold more than {MAX_ELEMENTS:,} values",
            hint="give smaller shapes with --input-shape",
        )
    return pairs


def count_values(sizes: Sizes) -> int:
    """Count the input values of a call at the larger size."""
    return sum(map(math.prod, sizes[1].values()))


def _lengths(specs: _Specs) -> list[tuple[int, int]]:
    """List pairs of lengths for the open dimensions other than the batch, best first."""
    extents = [spec.extent for spec in specs.values()]
    least = max([_LENGTHS[0][0], *(each.least for each in extents)])
    step = max([1, *(each.multiple for each in extents)])
    first = math.ceil(least / step) * step
    second = first + max(2, step)
    if tables := [each.most for each in extents if each.most]:
        second = max(second, step * min(*tables, _MAX_TABLE_ROWS))
        first, second = (min(each, step * min(tables)) for each in (first, second))
    known = [*_LENGTHS, *[_AUDIO_LENGTHS] * any(map(_may_be_audio, specs.values()))]
    larger, smaller = ([p for p in known if (p[0] > first) == side] for side in (True, False))
    return [(first, second), *larger, *reversed(smaller)]


def _may_be_audio(spec: InputSpec) -> bool:
    """Return whether the input may be a waveform, and so should be tried at audio lengths.

    Other inputs are not, because attention over that many tokens would run out of memory.
    """
    is_samples = _is_real(spec) or spec.dtype == np.int16
    shape = _shape(spec)
    return is_samples and None in shape and math.prod(n or 1 for n in shape[1:]) <= 2


def _shape(spec: InputSpec) -> tuple[int | None, ...]:
    return (None, None) if spec.shape is None else spec.shape


def _concrete_shape(
    shape: tuple[int | None, ...], known: dict[int, int], batch: int, length: int
) -> _Shape:
    return tuple(
        known.get(axis, length if axis else batch) if size is None else size
        for axis, size in enumerate(shape)
    )


def _is_real(spec: InputSpec) -> bool:
    return spec.dtype.kind not in "Obiu" and spec.index_limit is None


def _pad(tensor: NDArray[Any], spec: InputSpec) -> None:
    """Overwrite the end of each row with the mask value, or with zeros."""
    if tensor.ndim > 1 and (steps := tensor.shape[1]) > 1:
        padding = b"" if tensor.dtype == object else spec.mask_value or 0
        for row in range(len(tensor)):  # Rows differ in length, and each keeps at least one step.
            tensor[row, steps - 1 - (row + steps // 3) % (steps - 1) :] = padding


def _values(
    spec: InputSpec,
    shape: _Shape,
    random: np.random.Generator,
    distribution: Distribution,
    number: int,
) -> Any:
    kind = spec.dtype.kind
    if kind == "O":
        return np.full(shape, b"1", object) if distribution.sign else random.choice(_WORDS, shape)
    if kind == "b":
        return random.random(shape) < 0.5
    if spec.index_limit is not None:
        largest = np.iinfo(spec.dtype).max if kind in "iu" else spec.index_limit
        end = max(1, min(spec.index_limit, largest + 1))
        return random.integers(
            int(bool(distribution.sign) and end > 1), end, shape
        )  # 0 may be padding.
    if kind in "iu":
        return _integers(spec, shape, random, distribution)
    if kind == "c":
        return distribution.gain * (
            random.standard_normal(shape) + 1j * random.standard_normal(shape)
        )
    if spec.holds_boxes and shape[-1:] == (4,):
        corners = random.uniform(0.1, 0.9, (*shape[:-1], 2, 2))
        return distribution.gain * np.sort(corners, axis=-2).reshape(shape)
    if distribution.sign:
        return distribution.sign * distribution.gain * random.uniform(0.1, 0.9, shape)
    noise = _GAINS[number % CALLS] * random.standard_normal(shape, np.float32)
    if len(shape) > 2:  # An offset for each sample and channel survives pooling, unlike noise.
        noise += 0.5 * random.standard_normal((shape[0], *[1] * (len(shape) - 2), shape[-1]))
    center, deviation = (np.squeeze(each) for each in (spec.scale.center, spec.scale.deviation))
    values = center + deviation * distribution.gain * noise
    return values.clip(0, 255) if spec.scale.is_picture else values


def _integers(
    spec: InputSpec, shape: _Shape, random: np.random.Generator, distribution: Distribution
) -> Any:
    limits = np.iinfo(spec.dtype)
    if distribution == Distribution(sign=1):
        return np.ones(shape)
    # Narrow integers are pixels or samples; wide ones are more often indices or counts.
    end = 255 if spec.scale.is_picture else _WIDE_INTEGER_END
    end = int(limits.max) if spec.dtype.itemsize <= 2 else end
    end = int(np.clip(end * min(distribution.gain, 255), 2, limits.max))
    return random.integers(
        max(-end, limits.min) if distribution.sign < 0 else distribution.sign, end, shape
    )
