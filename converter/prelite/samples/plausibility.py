"""Warnings about data that fits the model, but cannot be what the model was trained on."""

from collections.abc import Iterator
from itertools import islice

from prelite.samples.fitting import Fitted, Samples, picture_inputs
from prelite.samples.pictures import normalization_for
from prelite_passes.analysis.input_domains import Scale
from prelite_passes.quantization.pixels import Normalization

_MOST_WILD_VALUES_SHOWN = 5
_LARGEST_NORMALIZED = 3
"""Every usual normalization of pixels stays below this. ImageNet's reaches 2.64."""
_LEAST_WHITE = 64
"""Pictures from 0 to 255 have some pixel above this."""
_MOST_DEVIATIONS = 30
"""Raw pixels are wrong for a model whose first ops turn them into values larger than this."""


def warnings_about(samples: Samples, kind: str) -> Iterator[str]:
    """Warn of data that cannot be right. `kind` is what the messages call the data."""
    yield from samples.ignored
    wild = {(each.place, each.input, each.value): each for each in samples.wild_values()}
    for each in islice(wild.values(), _MOST_WILD_VALUES_SHOWN):
        low, high = samples.signatures[each.signature].surveys[each.input].usual_range
        yield (
            f"{each.place} of the {kind} holds {each.value:g} for '{each.input}', where most "
            f"samples lie between {low:.3g} and {high:.3g}; if it marks a missing value, replace it"
        )
    if len(wild) > _MOST_WILD_VALUES_SHOWN:
        yield f"the {kind} holds {len(wild)} such values in all"
    for signature, fitted in samples.signatures.items():
        for name, survey in fitted.surveys.items():
            port = samples.pixels.get(signature, {}).get(name)
            if survey.has_floats and (doubt := _doubt_about_range(fitted, name, port)):
                low, high = survey.range
                yield f"the {kind} for '{name}' runs from {low:.3g} to {high:.3g}, but {doubt}"


def warnings_about_flags(given: Normalization | None) -> Iterator[str]:
    """Warn of a small mean and std, which are often published for pixels divided by 255."""
    if given and max(given.std) < 1 and max(map(abs, given.mean)) < 1:
        yield (
            "--mean and --std are below 1, but pixels run from 0 to 255; "
            "if they are meant for 0 to 1, multiply both by 255"
        )


def constant_inputs(samples: Samples) -> list[str]:
    """The inputs that have the same value in every sample."""
    surveys = (pair for each in samples.signatures.values() for pair in each.surveys.items())
    return list(dict.fromkeys(name for name, survey in surveys if survey.is_constant))


def _doubt_about_range(fitted: Fitted, name: str, port: Normalization | None) -> str:
    """The end of a sentence on why the range of the input's values is likely wrong, or nothing."""
    spec, survey, given = fitted.specs[name], fitted.surveys[name], fitted.normalization
    low, high = survey.range
    if spec.scale.is_picture and 0 < max(-low, high) <= _LARGEST_NORMALIZED:
        advice = "leave out --mean and --std" if given else "do not divide the data too"
        return f"the model itself scales pixels from 0 to 255; {advice}"
    are_pixels = low >= 0 and _LEAST_WHITE < high <= 255
    if given and name in picture_inputs(fitted.specs):
        wanted = normalization_for(name, spec, given).range
        if are_pixels and high > 2 * wanted[1]:
            return (
                f"--mean and --std give {wanted[0]:.3g} to {wanted[1]:.3g}; "
                "they apply only to pictures and uint8 data"
            )
    elif are_pixels and _takes_small_values(spec.scale):
        return "the model takes much smaller values; if these are pixels, they need scaling"
    elif fitted.table.is_pictures and spec.scale == Scale() and not spec.encoding:
        return (
            "the model does not seem to scale pixels; "
            "say what it takes with --mean and --std (0 and 1 for pixels as they are)"
        )
    if port:
        (least, most), step = port.range, 1 / min(port.std)
        if low < least - step or high > most + step:
            return f"its uint8 port takes {least:.3g} to {most:.3g}, so it is clipped"
    return ""


def _takes_small_values(scale: Scale) -> bool:
    is_known = scale != Scale() or scale.is_standardized
    return is_known and (255 - max(scale.center)) / max(scale.deviation) > _MOST_DEVIATIONS
