"""Deciding what each input of the file stands for: a pixel, an index, or a stream's state."""

from collections.abc import Mapping, Sequence

from prelite.driver.options import Options
from prelite.samples import Samples
from prelite.samples.fitting import picture_inputs
from prelite.samples.pictures import normalization_for
from prelite.samples.survey import Survey
from prelite.verification.pixel_ports import PixelPorts
from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import Module, Value
from prelite_passes.ir.tfl.signatures import EntryPoint, entry_points
from prelite_passes.pipeline import Remarks
from prelite_passes.quantization.encoding import BYTES, Encoding
from prelite_passes.quantization.indices import keep_indices_float
from prelite_passes.quantization.pixels import Normalization, take_pixels
from prelite_passes.quantization.ranges import set_trained_range, trained_range

_Specs = Mapping[str, InputSpec]


def choose_pixel_ports(
    options: Options, signatures: Mapping[str, _Specs], data: Sequence[Samples]
) -> PixelPorts:
    """Return the inputs that take pixels under `--io-type uint8`, judging by the user's `data`."""
    ports: dict[str, dict[str, Normalization]] = {name: {} for name in signatures}
    for signature, specs in signatures.items():
        for name, spec in specs.items():
            surveys = [each.signatures[signature].surveys[name] for each in data]
            given = _given_for(name, specs, options)
            if spec.dtype.kind == "f" and (given or _takes_pixels(spec, surveys)):
                ports[signature][name] = normalization_for(name, spec, given)
                _check_within(name, ports[signature][name], surveys)
    has_floats = any(s.dtype.kind == "f" for each in signatures.values() for s in each.values())
    if options.normalization and not any(ports.values()):
        message = "--mean and --std are for pictures, and no input takes one as floats"
        raise UsageError(message, hint="leave them out")
    if has_floats and not (options.is_calibrated or any(ports.values())):
        raise UsageError(
            "--io-type uint8 on a file that computes in floats has to know what a byte stands for",
            hint="give --mean and --std (0 and 1 for pixels as they are), or --quantize int8",
        )
    return ports


def pixel_ports_in(
    entries: Mapping[str, EntryPoint], options: Options, signatures: Mapping[str, _Specs]
) -> PixelPorts:
    """Return the inputs that a file takes as plain bytes, where its source takes floats."""
    return {
        signature: {
            name: normalization_for(name, spec, _given_for(name, specs, options))
            for name, spec in specs.items()
            if spec.dtype.kind == "f"
            and spec.encoding != BYTES
            and _is_plain_bytes(entries[signature].inputs[name])
        }
        for signature, specs in signatures.items()
    }


def _is_plain_bytes(port: Value) -> bool:
    return str(port.type.dtype) == "uint8" and Encoding.of_value(port) in (None, BYTES)


def _given_for(name: str, specs: _Specs, options: Options) -> Normalization | None:
    return options.normalization if name in picture_inputs(specs) else None


def _takes_pixels(spec: InputSpec, surveys: Sequence[Survey]) -> bool:
    """Whether the data is bytes, or the model scales pixels and the data could be pixels."""
    if spec.encoding and spec.encoding.dtype == "uint8":  # The port's scale defines its bytes.
        return False
    if any(each.is_bytes for each in surveys):
        return True
    ranges = (each.range for each in surveys)
    return spec.scale.is_picture and all(low > -1 and 1 < high < 256 for low, high in ranges)


def _check_within(name: str, normalization: Normalization, surveys: Sequence[Survey]) -> None:
    least, most = normalization.range
    for survey in (each for each in surveys if not least <= each.mean <= most):
        low, high = survey.range
        raise PreliteError(
            f"the data for '{name}' runs from {low:.3g} to {high:.3g}, "
            f"and the bytes of its port stand for {least:.3g} to {most:.3g}",
            hint="give pixels as uint8, or floats as the model takes them",
        )


def prepare_ports(module: Module, options: Options, ports: PixelPorts, remarks: Remarks) -> None:
    """Mark the float file's inputs, so that the quantizer clips no pixel and rounds no index."""
    for signature, entry in entry_points(module).items():
        pixels, indices = ports.get(signature, {}), keep_indices_float(entry.function)
        for name, value in entry.inputs.items():
            if name in pixels and not trained_range(value):
                set_trained_range(value, *pixels[name].range)
            cause = f"the input '{name}' holds indices as floats"
            hint = "give it an integer type in the model"
            if value in indices and options.keep_float == ("none",):
                message = f"{cause}, which quantization would round to other indices"
                raise PreliteError(message, hint=f"{hint}, or leave out --keep-float none")
            if value in indices and options.io_type != "float32" and name not in pixels:
                remarks.warn(f"{cause}, so it stays float32; {hint}")


def add_pixel_ports(module: Module, options: Options, ports: PixelPorts) -> None:
    entries = entry_points(module)
    by_function = {entries[name].function: name for name in ports if name in entries}
    for function, name in by_function.items():
        if own := {entries[name].inputs[key]: each for key, each in ports[name].items()}:
            take_pixels(function, own, options.table)
