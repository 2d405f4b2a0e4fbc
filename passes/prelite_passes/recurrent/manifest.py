"""What the recurrent passes tell `finish` about the LSTMs that they left for the converter to fuse.

The converter renames every tensor and drops constant initial states, so a layer is recognized by
its shapes and a sample of its weights, and its state is recorded here.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from prelite_passes.errors import PreliteError

FORMAT_VERSION = 1

# Rounding to int8 moves a weight by at most 1/254 of the largest one.
MATCH_LIMIT = 0.01

_SAMPLE_SIZE = 32
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class FusedLayer:
    """One LSTM. `hidden` and `cell` are its initial state, or None where the graph computes it."""

    name: str
    features: int
    units: int
    sample: Matrix  # A row each for the kernel, the recurrent kernel and the bias.
    hidden: Matrix | None
    cell: Matrix | None
    stateful: bool = False
    signature: str = ""  # A file need not hold every signature of the prepared model.

    @classmethod
    def describe(
        cls,
        name: str,
        kernel: ArrayLike,
        recurrent_kernel: ArrayLike,
        bias: ArrayLike,
        hidden: ArrayLike | None,
        cell: ArrayLike | None,
        stateful: bool = False,
    ) -> Self:
        """Make the entry for a layer with these weights and initial states.

        The weights are in Keras's layout, with gates i, f, c, o. The states are [batch, units].
        """
        return cls(
            name,
            features=np.shape(kernel)[0],
            units=np.shape(recurrent_kernel)[0],
            sample=tuple(_sample(weights) for weights in (kernel, recurrent_kernel, bias)),
            hidden=_matrix(hidden),
            cell=_matrix(cell),
            stateful=stateful,
        )

    def distance(self, other: "FusedLayer") -> float:
        """Return how far the weights are apart, relative to their size.

        The distance is infinite if the layers differ in their shapes or in which states are
        constant.
        """
        if self._outline() != other._outline():
            return math.inf
        ours, theirs = np.array(self.sample), np.array(other.sample)
        size = np.maximum(ours[:, 0], theirs[:, 0]).clip(min=1e-6)
        return float((np.abs(ours - theirs).max(axis=1) / size).max())

    def confusable_with(self, other: "FusedLayer") -> bool:
        """Whether `finish` could mix the two up, and so give one the other's initial state."""
        alike = self.distance(other) <= 2 * MATCH_LIMIT
        ours = self.hidden, self.cell, self.stateful
        return alike and ours != (other.hidden, other.cell, other.stateful)

    def _outline(self) -> tuple[object, ...]:
        states = [None if state is None else np.shape(state) for state in (self.hidden, self.cell)]
        return self.features, self.units, *states


@dataclass(frozen=True)
class Manifest:
    """The fused ops to expect in the file. A layer that is used twice is listed twice."""

    layers: Sequence[FusedLayer] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            document = json.loads(text)
            if (version := document["format_version"]) != FORMAT_VERSION:
                raise PreliteError(
                    f"the manifest has format version {version}, not {FORMAT_VERSION}",
                    hint="prepare the model again with this version of prelite",
                )
            return cls([_read_layer(entry) for entry in document["layers"]])
        except (KeyError, TypeError, ValueError) as error:
            raise PreliteError(
                f"the manifest is damaged ({error!r})", hint="prepare the model again"
            ) from None


def _read_layer(entry: dict[str, Any]) -> FusedLayer:
    matrices: dict[str, Any] = {
        field: _matrix(entry[field]) for field in ("sample", "hidden", "cell")
    }
    return FusedLayer(**(entry | matrices))


def _matrix(values: ArrayLike | None) -> Matrix | None:
    return None if values is None else tuple(map(tuple, np.asarray(values, np.float32).tolist()))


def _sample(weights: ArrayLike) -> tuple[float, ...]:
    """Return the largest magnitude among the weights, followed by a few of their values."""
    flat = np.nan_to_num(np.asarray(weights, np.float32)).ravel()
    # An even stride could land in the same column, and so the same gate, every time.
    places = (np.arange(_SAMPLE_SIZE) * _GOLDEN_RATIO % 1 * flat.size).astype(int)
    return float(np.abs(flat).max()), *flat[places].tolist()
