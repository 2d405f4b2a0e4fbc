"""This module generates valid, repeatable inputs for a signature."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prelite.common.calls import Tensors
from prelite.verification import discrete
from prelite.verification.result import CannotVerifyError
from prelite.verification.specs import InputSpec
from prelite_passes.analysis.input_indices import Bound

MAX_ELEMENTS = 1 << 25
_MAX_ELEMENTS_IN_A_SERIES = 4 * MAX_ELEMENTS
"""Large inputs get fewer calls, since both sides hold all of them with their results."""
"""The inputs of one call may hold at most this many values."""

_Specs = Mapping[str, InputSpec]
_Shape = tuple[int, ...]
Sizes = list[dict[str, _Shape]]
"""Two sets of input shapes, a smaller and a larger one. They differ in open dimensions only."""

_MAX_JOINED_SAMPLES = 8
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
_MAX_CALLS_FOR_KEYS, _MAX_BATCH_OF_KEYS = 40, 32
"""A vocabulary gets as many calls and as large a batch as it takes to use it up, within these."""
_MAX_SENTINELS, _MAX_MAGNITUDES, _MAX_UNEQUAL_CALLS = 8, 3, 4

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
    keys = {
        name: discrete.keys(spec.vocabulary, spec.dtype, random, known_only=bool(distribution.sign))
        for name, spec in specs.items()
        if spec.vocabulary and not any(each.is_strict for each in _bounds(spec))
    }
    calls = []
    for number in range(
        min(count, max(1, _MAX_ELEMENTS_IN_A_SERIES // max(1, count_values(sizes))))
    ):
        size, padded = _SCHEDULE[number % CALLS]
        inputs = {}
        for position, (name, shape) in enumerate(sorted(sizes[size].items())):
            spec = specs[name]
            tensor = np.array(_values(spec, shape, random, distribution, number), spec.dtype)
            if spec.dtype.kind == "b" and tensor.size == 1:  # A flag takes both values.
                tensor[...] = number >> position % 2 & 1
            is_padded = padded and (spec.mask_value is not None or not distribution.sign)
            padding = _padding(shape) if is_padded else np.zeros(shape[:2], bool)
            if name in keys:
                free = tensor[~padding].shape
                drawn = np.array(list(islice(keys[name], math.prod(free))), spec.dtype)
                tensor[~padding] = drawn.reshape(free)
            else:
                _draw_indices(tensor, spec, sizes[size], random, distribution, number)
            _pad(tensor, spec, padding)
            inputs[name] = tensor
        calls.append({name: _trimmed(each, specs[name], number) for name, each in inputs.items()})
    return calls


def covering_series(
    specs: _Specs, sizes: Sizes, distribution: Distribution = USUAL, count: int = CALLS
) -> list[Tensors]:
    """Generate at least `count` calls, and more if the graph has keys or sentinels to cover."""
    count = max(
        [count, *(_calls_for_keys(s, [e[name] for e in sizes]) for name, s in specs.items())]
    )
    marks = [
        (name, value, parity)
        for name, spec in specs.items()
        for value in _sentinels(spec, sizes[1][name])[:_MAX_SENTINELS]
        for parity in range(min(2, math.prod(sizes[1][name][:2])))
    ]
    calls = series(specs, sizes, distribution, count)
    others = series(specs, [sizes[1]] * 2, distribution, len(marks))
    for inputs, (name, value, parity) in zip(others, marks, strict=True):
        discrete.mark_alternate_steps(inputs[name], value, parity)
    return calls + others


def extremes(specs: _Specs, sizes: Sizes) -> list[Tensors]:
    """Generate calls at the edges: of the real numbers, of the lengths and of the open sizes."""
    real = [name for name, spec in specs.items() if _is_real(spec)]
    usual, large = (series(specs, sizes, distribution, 1)[0] for distribution in (USUAL, LARGE))
    calls = [series(specs, [each] * 2, count=1)[0] for each in _edge_sizes(specs, sizes[1])]
    if lengths := [name for name, spec in specs.items() if _may_be_empty(spec)]:
        calls.append(usual | {name: np.zeros_like(usual[name]) for name in lengths})
    magnitudes = sorted({each for name in real for each in specs[name].small_magnitudes})
    for magnitude in magnitudes[-_MAX_MAGNITUDES:]:
        small = [name for name in real if specs[name].small_magnitudes]
        calls.append(usual | {name: _scaled_to(usual[name], magnitude) for name in small})
    if real:
        calls.append(usual | {name: np.zeros_like(usual[name]) for name in real})
        calls.append(usual | {name: large[name] for name in real if specs[name].may_be_large})
    return calls


def resized_samples(
    specs: _Specs, samples: Sequence[Tensors], *, may_shorten: bool
) -> list[Tensors]:
    """Join and cut real samples, so that each open size occurs both at 1 and at several."""
    first, calls = samples[0], []
    shapes = {name: tensor.shape for name, tensor in first.items()}
    batched = [name for name, spec in specs.items() if 0 in _open_axes(spec, shapes[name])]
    if batched and all(len(each[name]) == 1 for each in samples for name in batched):
        alike = [s for s in samples if all(s[name].shape == shapes[name] for name in batched)]
        fitting = _LARGE_SAMPLE // max(1, sum(map(math.prod, shapes.values())))
        count = max(2, min(len(alike), fitting, _MAX_JOINED_SAMPLES))
        rows = [alike[n] for n in np.linspace(0, len(alike) - 1, count, dtype=int)]
        calls.append(first | {name: np.concatenate([s[name] for s in rows]) for name in batched})
    if not may_shorten or any(each.plus for spec in specs.values() for each in spec.bounds):
        return calls
    cuts = list(_edge_sizes(specs, shapes))
    if batched and not calls and all(specs[name].extent.shortest == 1 for name in batched):
        cuts.append(shapes | {name: (1, *shapes[name][1:]) for name in batched})
    return calls + [
        {name: np.array(first[name][tuple(map(slice, shape))]) for name, shape in each.items()}
        for each in cuts
        if each != shapes
    ]


def _edge_sizes(specs: _Specs, shapes: dict[str, _Shape]) -> Iterator[dict[str, _Shape]]:
    """Shorten each open axis but the batch in turn, and then each input that may broadcast."""

    def cut(name: str, axes: Sequence[int], size: int) -> _Shape:
        axes = [axis for axis in _open_axes(specs[name], shapes[name]) if axis in axes]
        return tuple(min(n, size) if axis in axes else n for axis, n in enumerate(shapes[name]))

    shortest = max((spec.extent.shortest for spec in specs.values()), default=1)
    found = [
        {name: cut(name, [axis], shortest) for name in shapes}
        for axis in range(1, max(map(len, shapes.values()), default=0))
    ]
    unequal = [shapes | {name: cut(name, s.broadcast_axes, 1)} for name, s in specs.items()]
    yield from (each for each in found if each != shapes)
    yield from islice((each for each in unequal if each != shapes), _MAX_UNEQUAL_CALLS)


def _open_axes(spec: InputSpec, shape: _Shape) -> list[int]:
    return [axis for axis, size in enumerate(_shape(spec)[: len(shape)]) if size is None]


def _batch_for_keys(specs: _Specs) -> int:
    """Return a batch that holds many keys, if the samples are rows of a few features."""
    shapes = [_shape(spec)[1:] for spec in specs.values()]
    if any(
        None in shape or math.prod(n or 1 for n in shape) > _MAX_BATCH_OF_KEYS for shape in shapes
    ):
        return 0
    vocabularies = [spec.vocabulary for spec in specs.values() if spec.vocabulary]
    counts = [len(each.keys) // 2 for each in vocabularies if each.separator is None]
    return min(_MAX_BATCH_OF_KEYS, max(counts, default=0))


def _calls_for_keys(spec: InputSpec, shapes: Sequence[_Shape]) -> int:
    if not spec.vocabulary:
        return 0
    left = len(spec.vocabulary.keys) * (1 + 1 / discrete.KNOWN_KEYS_IN_A_ROW) + 1
    for number in range(_MAX_CALLS_FOR_KEYS):
        size, padded = _SCHEDULE[number % CALLS]
        left -= math.prod(shapes[size]) * (1 - padded * _padding(shapes[size]).mean())
        if left <= 0:
            break
    return number + 1


def _sentinels(spec: InputSpec, shape: _Shape) -> list[float]:
    """List the values that the graph tests for, and that padding would not bring about."""
    masks = [] if spec.mask_value is None or _padding(shape).any() else [spec.mask_value]
    values = dict.fromkeys([*masks, *spec.sentinels]) if spec.fixed_value is None else ()
    return [each for each in values if discrete.holds(spec.dtype, each)]


def _may_be_empty(spec: InputSpec) -> bool:
    """Return whether the input is a length that only makes a mask, so that 0 is valid too."""
    return bool(bounds := _bounds(spec)) and all(e.low == 1 and not e.is_strict for e in bounds)


def _scaled_to(tensor: NDArray[Any], magnitude: float) -> NDArray[Any]:
    return np.array(tensor * (magnitude / (np.abs(tensor).max(initial=0) or 1)), tensor.dtype)


def candidate_sizes(specs: _Specs) -> list[Sizes]:
    """List the sizes to try: first those that suit the graph, then others as fallbacks."""
    sample = sum(math.prod(n or 1 for n in _shape(spec)) for spec in specs.values())
    several = 2 if sample >= _LARGE_SAMPLE else 3
    small_batches = 1, max(several, _batch_for_keys(specs))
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
    unranked = [name for name, spec in specs.items() if spec.known_shape is None]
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
            hint="give smaller shapes with --input-shape" if sample <= MAX_ELEMENTS else "",
        )
    return pairs


def _trimmed(tensor: NDArray[Any], spec: InputSpec, number: int) -> NDArray[Any]:
    kept = tensor[spec.trims[number % len(spec.trims)]].copy() if spec.trims else tensor
    return kept if kept.size else tensor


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
    return (None, None) if spec.known_shape is None else spec.known_shape


def _concrete_shape(
    shape: tuple[int | None, ...], known: dict[int, int], batch: int, length: int
) -> _Shape:
    return tuple(
        known.get(axis, length if axis else batch) if size is None else size
        for axis, size in enumerate(shape)
    )


def _is_real(spec: InputSpec) -> bool:
    is_index = any(each.column is None for each in _bounds(spec)) or spec.vocabulary
    return spec.dtype.kind not in "Obiu" and not is_index and spec.fixed_value is None


def _bounds(spec: InputSpec) -> list[Bound]:
    """Narrow integers and pixels keep their whole range, unless other values are invalid."""
    if spec.index_limit is not None:
        return [Bound(0, spec.index_limit - 1), *spec.bounds]
    is_data = spec.dtype.itemsize <= 2 or spec.scale.is_picture
    return [each for each in spec.bounds if each.is_strict or not is_data]


def _draw_indices(
    tensor: NDArray[Any],
    spec: InputSpec,
    shapes: Mapping[str, _Shape],
    random: np.random.Generator,
    distribution: Distribution,
    number: int,
) -> None:
    """Overwrite the indices and lengths, so that the first three calls reach both ends."""
    bounds = _bounds(spec) if spec.dtype.kind in "iuf" else []
    for column in dict.fromkeys([None, *(each.column for each in bounds)]):
        own = [each for each in bounds if each.column in (None, column)]
        if (found := discrete.valid_range(own, shapes)) is None:
            continue
        part = tensor if column is None else tensor[..., column : column + 1]
        low, high = found
        high = min(high, np.iinfo(spec.dtype).max) if spec.dtype.kind in "iu" else high
        low = min(high, max(low, bool(distribution.sign)))  # 0 may be padding.
        part[...] = random.integers(low, high + 1, part.shape)
        if part.size and (number == 1 or (number == 3 and any(each.plus for each in own))):
            part.flat[0] = high
        elif part.size and number == 2:
            part.flat[-1] = low


def _padding(shape: _Shape) -> NDArray[np.bool_]:
    """Mark the last steps of each row. Rows differ in length, and each keeps at least one step."""
    if len(shape) < 2 or (steps := shape[1]) < 2:
        return np.zeros(shape[:2], bool)
    starts = steps - 1 - (np.arange(shape[0]) + steps // 3) % (steps - 1)
    return np.arange(steps) >= starts[:, None]


def _pad(tensor: NDArray[Any], spec: InputSpec, padding: NDArray[np.bool_]) -> None:
    """Write the mask value or zeros, unless the input's readers would reject those."""
    if spec.fixed_value is not None:
        return
    if spec.mask_value is not None and discrete.holds(spec.dtype, spec.mask_value):
        tensor[padding] = spec.mask_value
    elif not any(each.low for each in _bounds(spec)):
        tensor[padding] = b"" if tensor.dtype == object else 0


def _values(
    spec: InputSpec,
    shape: _Shape,
    random: np.random.Generator,
    distribution: Distribution,
    number: int,
) -> Any:
    kind = spec.dtype.kind
    if spec.fixed_value is not None:
        return np.full(shape, spec.fixed_value)
    if kind == "O":
        words = np.array([b"1"] if distribution.sign else discrete.ANY_WORDS, object)
        return random.choice(words, shape)
    if kind == "b":
        return random.random(shape) < 0.5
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
