"""What an attempt does with the ranges that its source has from training."""

from prelite.driver.attempt import Attempt
from prelite.quantization.layers import layers_of
from prelite_passes.errors import UsageError, first_few
from prelite_passes.ir import Module
from prelite_passes.quantization.trained import (
    adopt_trained_ranges,
    keep_loops_float,
    ops_without_ranges,
    store_trained_weights,
)

_LAYERS_SHOWN = 3


def use_trained_ranges(attempt: Attempt, module: Module) -> None:
    """Without calibration data, the layers that lack a range are named, and stay float."""
    options = attempt.options
    if not options.is_calibrated:
        return
    adopt_trained_ranges(module, "int8" if options.quantize == "int8" else "int16")
    if attempt.calibration_samples:
        return
    keep_loops_float(module)
    if not (lacking := set(ops_without_ranges(module))):
        return
    names = [f"'{name}'" for name, nodes in layers_of(module).items() if lacking & {*nodes}]
    layers = f"layer{'s' * (len(names) > 1)} {first_few(names, _LAYERS_SHOWN)}"
    cause = f"there is no calibration data, and no trained range for the {layers}"
    if options.keep_float == ("none",):
        raise UsageError(cause, hint="give --calibration, or leave out --keep-float none")
    attempt.remarks.warn(f"{cause}, which will compute in floats; give --calibration")
    if not options.table.has_arena:  # It would hold the weights again as floats.
        store_trained_weights(module, lacking)
