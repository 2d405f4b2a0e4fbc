"""Seeded, valid inputs for a signature."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prelite.common.calls import Tensors
from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError

MAX_ELEMENTS = 1 << 26  # In the inputs of one call.

_Specs = Mapping[str, InputSpec]
_Shape = tuple[int, ...]

_BATCHES = 1, 3
_LENGTHS = (5, 7), (32, 48), (224, 256), (1024, 1536), (16000, 24000)
_SMALL_INTEGERS = 4
_WORDS = np.array([b"the", b"of", b"a b", b"yes", b"no", b"1"], object)

# Each call: which of the two sizes, and whether it is padded. A resize resets LiteRT's variable
# tensors, so only a call that repeats the size before it can show state that leaks.
_OPEN_CALLS = (0, False), (0, False), (1, False), (1, True), (0, True)
_STATIC_CALLS = (0, False), (0, False), (0, True)


@dataclass(frozen=True)
class _Sizes:
    batches: tuple[int, int]  # Of an open first dimension.
    lengths: tuple[int, int]  # Of every other open dimension.


def input_series(specs: _Specs, *, gentle: bool = False) -> Iterator[list[Tensors]]:
    """Series of successive calls' inputs: the usual one, then others in case a model rejects it.

    `gentle` keeps values small and positive, for a model with logarithms, divisions or lengths.
    """
    is_open = any(None in _shape(spec) for spec in specs.values())
    schedule = _OPEN_CALLS if is_open else _STATIC_CALLS
    for shapes in _shape_pairs(specs):
        random = np.random.default_rng(0)
        yield [
            {
                name: _tensor(specs[name], shape, random, padded=padded, gentle=gentle)
                for name, shape in sorted(shapes[size].items())
            }
            for size, padded in schedule
        ]


def _shape(spec: InputSpec) -> tuple[int | None, ...]:
    return (None, None) if spec.shape is None else spec.shape


def _shape_pairs(specs: _Specs) -> list[list[dict[str, _Shape]]]:
    """Two shapes for each input, and the alternatives to those in the order to try them."""
    ladder = [_Sizes(_BATCHES, lengths) for lengths in _LENGTHS]
    # The first dimension need not be a batch: it may count samples or time steps.
    ladder += [replace(sizes, batches=sizes.lengths) for sizes in ladder]
    # An open dimension may have to equal one that another input fixes.
    fixed = {axis: n for spec in specs.values() for axis, n in enumerate(_shape(spec)) if n}
    pairs = []
    for sizes in ladder:
        for known in {}, fixed:
            pair = [
                {name: _close(_shape(spec), known, batch, length) for name, spec in specs.items()}
                for batch, length in zip(sizes.batches, sizes.lengths, strict=True)
            ]
            if pair not in pairs and sum(map(math.prod, pair[1].values())) <= MAX_ELEMENTS:
                pairs.append(pair)
    if not pairs:
        raise PreliteError(
            f"cannot verify: one call's inputs would hold more than {MAX_ELEMENTS:,} values",
            hint="give smaller shapes with --input-shape, or pass --no-verify",
        )
    return pairs


def _close(shape: tuple[int | None, ...], known: dict[int, int], batch: int, length: int) -> _Shape:
    return tuple(
        known.get(axis, length if axis else batch) if size is None else size
        for axis, size in enumerate(shape)
    )


def _tensor(
    spec: InputSpec, shape: _Shape, random: np.random.Generator, *, padded: bool, gentle: bool
) -> NDArray[Any]:
    tensor = np.array(_values(spec, shape, random, gentle), spec.dtype)
    if padded and len(shape) > 1 and shape[1] > 1 and (spec.mask_value is not None or not gentle):
        padding = b"" if tensor.dtype == object else spec.mask_value or 0
        steps = shape[1]
        for row in range(shape[0]):  # Rows differ in length, and each keeps at least one step.
            tensor[row, steps - 1 - (row + steps // 3) % (steps - 1) :] = padding
    return tensor


def _values(spec: InputSpec, shape: _Shape, random: np.random.Generator, gentle: bool) -> Any:
    kind = spec.dtype.kind
    if kind == "O":
        return np.full(shape, b"1", object) if gentle else random.choice(_WORDS, shape)
    if kind == "b":
        return random.random(shape) < 0.5
    if spec.index_limit is not None:
        largest = np.iinfo(spec.dtype).max if kind in "iu" else spec.index_limit
        end = max(1, min(spec.index_limit, largest + 1))
        return random.integers(int(gentle and end > 1), end, shape)  # Zero may mean padding.
    if kind in "iu":
        if gentle:
            return np.ones(shape)
        # Narrow integers are pixels or samples; wide ones are more often indices or counts.
        end = np.iinfo(spec.dtype).max if spec.dtype.itemsize <= 2 else _SMALL_INTEGERS
        return random.integers(0, end, shape)
    if kind == "c":
        return random.standard_normal(shape) + 1j * random.standard_normal(shape)
    return random.uniform(0.1, 0.9, shape) if gentle else random.standard_normal(shape)
