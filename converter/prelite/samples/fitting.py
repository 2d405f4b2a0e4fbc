"""Matching the data to a model's inputs, and turning it into calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from prelite.common.calls import Call
from prelite.common.lazy import mapped
from prelite.samples.checks import check_values, fitted_shape
from prelite.samples.pictures import layout_of, normalization_for
from prelite.samples.survey import Survey
from prelite.samples.tables import Specs, Stored, Table
from prelite.verification.pixel_ports import PixelPorts
from prelite_passes.errors import PreliteError
from prelite_passes.quantization.pixels import Normalization


@dataclass(frozen=True)
class WildValue:
    """A value that is far from all others, as the marker of a missing value is."""

    signature: str
    index: int
    """The position of a call that holds it, in `Samples.calls()[signature]`."""
    input: str
    value: float
    place: str
    """Where the user finds the value: the sample's number, and for a folder its file."""


@dataclass(frozen=True)
class Fitted:
    """The samples of one signature. Creating it checks and surveys them all, in one pass."""

    table: Table
    specs: Specs
    normalization: Normalization | None
    surveys: dict[str, Survey] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.surveys.update((name, Survey()) for name in self.specs)
        for number in range(len(self.table.samples)):
            try:
                for name, values in self.table.samples[number].items():
                    self._shape(name, values)
                    check_values(name, values, self.specs[name])
                    is_bytes = values.dtype == np.uint8
                    self.surveys[name].add(self._converted(name, values), is_bytes=is_bytes)
            except PreliteError as error:
                raise self._located(error, number) from None

    def _located(self, error: PreliteError, number: int) -> PreliteError:
        place = self.table.place(number)
        if not self.table.fills_batches:
            return PreliteError(error.message, place, error.hint)
        # The samples of an array are alike, so a fault of its shape or type shows in the first.
        return PreliteError(f"{error.message} in {place}", hint=error.hint) if number else error

    @property
    def starts(self) -> range:
        """The first sample of each call. The smallest batch sets the step, so none is skipped."""
        step = min((self._rows(name) for name in self.specs), default=1)
        return range(0, len(self.table.samples), step)

    def inputs(self, start: int) -> dict[str, NDArray[Any]]:
        """Return one call's inputs. The last batch is filled up with the first samples."""
        samples, inputs = self.table.samples, {}
        for name, values in samples[start].items():
            _, batch = self._shape(name, values)
            if batch > 1 and self.table.fills_batches:
                rows = [samples[(start + row) % len(samples)][name] for row in range(batch)]
            else:
                rows = [values] * batch
            converted = [self._converted(name, each) for each in rows or [values]]
            inputs[name] = np.stack(converted) if batch else converted[0]
        return inputs

    def calls_with(self, name: str, number: int) -> list[int]:
        """The positions of the calls that hold this input of this sample."""
        starts = ((number - row) % len(self.table.samples) for row in range(self._rows(name)))
        own = self.starts
        return sorted({own.index(start) for start in starts if start in own})

    def _rows(self, name: str) -> int:
        """How many different samples one call takes for this input."""
        if not self.table.fills_batches:
            return 1
        return self._shape(name, self.table.samples[0][name])[1] or 1

    def _shape(self, name: str, values: NDArray[Any]) -> tuple[tuple[int, ...], int]:
        count = len(self.table.samples) if self.table.fills_batches else 1
        return fitted_shape(name, values.shape, self.specs[name], count)

    def _converted(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        spec = self.specs[name]
        values = values.reshape(self._shape(name, values)[0])
        if values.dtype.kind == "U":
            values = np.char.encode(values)
        elif self.normalization and values.dtype == np.uint8 and self._takes_pictures(name):
            values = normalization_for(name, spec, self.normalization).normalized(values)
        elif spec.encoding and values.dtype == spec.encoding.dtype:  # These are already quantized.
            values = spec.encoding.quantization.dequantize(values)
        return np.array(values, spec.dtype, order="C")

    def _takes_pictures(self, name: str) -> bool:
        return name in picture_inputs(self.specs)


def picture_inputs(specs: Specs) -> list[str]:
    """The inputs that `--mean` is for: the only one, the only float one, or those like pictures."""
    floats = [name for name, spec in specs.items() if spec.dtype.kind == "f"]
    if len(specs) == 1 or len(floats) == 1:
        return floats or list(specs)
    return [name for name in floats if (layout := layout_of(specs[name])) and layout.axis]


@dataclass(frozen=True)
class Samples:
    """The user's data, matched to a model."""

    signatures: Mapping[str, Fitted]
    ignored: Sequence[str]
    """Warnings about the parts of the data that were left out."""
    pixels: PixelPorts = field(default_factory=dict)

    def __len__(self) -> int:
        """The most samples that a signature has."""
        return max(len(each.table.samples) for each in self.signatures.values())

    def calls(self) -> dict[str, Sequence[Call]]:
        """Return the calls of each signature. Each is made when it is asked for."""
        return {name: self._calls(name) for name in self.signatures}

    def rounded_to(self, pixels: PixelPorts) -> Self:
        """The samples with these inputs of each signature rounded to the values that bytes give."""
        return replace(self, pixels=pixels)

    def wild_values(self) -> Iterator[WildValue]:
        """Yield each wild value, once for each call that holds it."""
        for signature, fitted in self.signatures.items():
            for name, spec in fitted.specs.items():
                expected = {np.float32(each) for each in (spec.mask_value or 0, *spec.sentinels)}
                for number, value in () if spec.bounds else fitted.surveys[name].wild_values():
                    if not (value and value in expected):  # The model itself looks for those.
                        place, indices = fitted.table.place(number), fitted.calls_with(name, number)
                        yield from (WildValue(signature, at, name, value, place) for at in indices)

    def _calls(self, signature: str) -> Sequence[Call]:
        fitted, pixels = self.signatures[signature], self.pixels.get(signature, {})

        def call(start: int) -> Call:
            inputs = fitted.inputs(start)
            return Call(signature, inputs | {k: v.rounded(inputs[k]) for k, v in pixels.items()})

        return mapped(call, fitted.starts)


def fit_samples(
    data: Stored,
    signatures: Mapping[str, Specs],
    aliases: Mapping[str, str] | None = None,
    normalization: Normalization | None = None,
    sample_rate: int | None = None,
) -> Samples:
    """Match the data to the signatures' inputs, or raise an error that says why it does not fit.

    A signature shares its samples with its `aliases`, which map a second name to the first.
    """
    names: dict[str, list[str]] = {}
    for name in signatures:
        names.setdefault((aliases or {}).get(name, name), []).append(name)
    fitted: dict[str, Fitted] = {}
    for own in names.values():
        specs = signatures[own[0]]
        fitted |= dict.fromkeys(
            own, Fitted(data.table(own, specs, sample_rate), specs, normalization)
        )
    return Samples({name: fitted[name] for name in signatures}, data.ignored(signatures))
