"""This module generates the values that are not real numbers: indices, lengths, keys and text."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prelite_passes.analysis.input_indices import Axis, Bound
from prelite_passes.analysis.input_words import Vocabulary

_Shapes = Mapping[str, tuple[int, ...]]

ANY_WORDS = (b"the", b"of", b"a b", b"yes", b"no", b"1")
KNOWN_KEYS_IN_A_ROW = 7
"""An unknown key follows this many known ones."""
_WORDS_IN_A_SENTENCE = 3, 1, 8, 2, 5, 24


def valid_range(bounds: Sequence[Bound], shapes: _Shapes) -> tuple[int, int] | None:
    """Return the least and the greatest value to try in a call whose inputs have these shapes."""

    def size(axis: Axis | None) -> int:
        return shapes[axis[0]][axis[1]] if axis else 0

    known = [
        each
        for each in bounds
        if all(len(shapes.get(a[0], ())) > a[1] for a in (each.plus, each.minus) if a)
    ]
    strict = [each for each in known if each.is_strict]
    if not (chosen := strict or known):
        return None
    highs = [each.high + size(each.plus) - size(each.minus) for each in chosen]
    high = max(0, min(highs) if strict else max(highs))
    return min(high, max(each.low for each in known)), high


def keys(
    vocabulary: Vocabulary, dtype: np.dtype[Any], random: np.random.Generator, *, known_only: bool
) -> Iterator[bytes | int]:
    """Yield the elements of an input for ever. No key repeats until all have been used."""
    words = _words(vocabulary.keys or ANY_WORDS, dtype, random, known_only=known_only)
    if (separator := vocabulary.separator) is None:
        return words
    lengths = (_WORDS_IN_A_SENTENCE[n % len(_WORDS_IN_A_SENTENCE)] for n in count())
    return (_sentence(list(islice(words, length)), separator) for length in lengths)


def _words(
    known: Sequence[bytes | int],
    dtype: np.dtype[Any],
    random: np.random.Generator,
    *,
    known_only: bool,
) -> Iterator[bytes | int]:
    last, taken = len(known) - 1, set(known)
    place = count(KNOWN_KEYS_IN_A_ROW - 2)  # An unknown key comes early, for small inputs.
    while True:
        for index in dict.fromkeys([last, 0, *random.permutation(last + 1)]):
            yield (key := known[index])
            if next(place) % KNOWN_KEYS_IN_A_ROW == 0 and not known_only:
                near = key + b"zq" if isinstance(key, bytes) else key + int(random.choice([-1, 1]))
                fits = isinstance(near, bytes) or holds(dtype, near)
                yield from [near] if fits and near not in taken else _beyond(taken, dtype)


def _beyond(known: set[bytes | int], dtype: np.dtype[Any]) -> list[int]:
    beyond = 1 + max((each for each in known if isinstance(each, int)), default=0)
    return [beyond] if dtype.kind != "O" and holds(dtype, beyond) else []


def _sentence(words: list[Any], separator: bytes) -> bytes:
    """A longer sentence has a capital and a full stop, which the graph may have to remove."""
    text = separator.join(words)
    return text.capitalize() + b"." if len(words) == _WORDS_IN_A_SENTENCE[-2] else text


def holds(dtype: np.dtype[Any], number: float) -> bool:
    """Return whether an input of this type can have the number as a value."""
    if dtype.kind not in "iu":
        return dtype.kind == "f" and abs(number) <= float(np.finfo(dtype).max)
    return np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number)


def mark_alternate_steps(tensor: NDArray[Any], value: float, parity: int) -> None:
    """Overwrite every other step of each row, so that two calls cover all places."""
    tensor[np.indices(tensor.shape[:2]).sum(axis=0) % 2 == parity] = value
