"""What an attempt does with the ranges that its source has from training."""

from functools import cached_property

from prelite.driver.attempt import Attempt
from prelite.driver.quantizing import Quantized
from prelite.quantization.layers import layers_of
from prelite_passes.errors import UsageError
from prelite_passes.ir import Module
from prelite_passes.quantization.round_trips import remove_round_trips
from prelite_passes.quantization.trained import (
    adopt_trained_ranges,
    keep_loops_float,
    ops_without_ranges,
    store_trained_weights,
)

_LAYERS_SHOWN = 3


class TrainedAttempt(Attempt):
    """An attempt at a source that may have trained ranges."""

    def _adopt_trained_ranges(self, module: Module) -> None:
        options = self.options
        if not options.is_calibrated:
            return
        adopt_trained_ranges(module, "int8" if options.quantize == "int8" else "int16")
        if self.calibration_samples:
            return
        keep_loops_float(module)
        if not (lacking := set(ops_without_ranges(module))):
            return
        names = [f"'{name}'" for name, nodes in layers_of(module).items() if lacking & {*nodes}]
        more = f" and {len(names) - _LAYERS_SHOWN} more" if len(names) > _LAYERS_SHOWN else ""
        layers = f"layer{'s' * (len(names) > 1)} {', '.join(names[:_LAYERS_SHOWN])}{more}"
        cause = f"there is no calibration data, and no trained range for the {layers}"
        if options.keep_float == ("none",):
            raise UsageError(cause, hint="give --calibration, or leave out --keep-float none")
        self.remarks.warn(f"{cause}, which will compute in floats; give --calibration")
        if not options.table.has_arena:  # It would hold the weights again as floats.
            store_trained_weights(module, lacking)

    @cached_property
    def quantized(self) -> Quantized:
        result = super().quantized
        if self.has_trained_ranges and self.options.is_calibrated:
            remove_round_trips(result.module)
        return result
