"""An attempt at a TensorFlow model: it is rewritten and converted, and the file is repaired."""

import gc
from copy import deepcopy
from functools import cached_property
from typing import Self

from prelite.common.errors import ConverterFailedError, MissingOpsError
from prelite.driver import converter_failures, missing_ops
from prelite.driver.attempt import Attempt
from prelite.driver.context import new_context
from prelite.driver.front_end import with_cut
from prelite.driver.optimizing import differ_only_in_rewrites
from prelite.driver.options import Options
from prelite.driver.preparation import PreparedSavedModel, prepare_for_converter
from prelite.driver.trained_ranges import use_trained_ranges
from prelite.formats.sources import is_graph
from prelite.formats.tflite.reader import read_tflite
from prelite.quantization.layers import name_last_layers
from prelite.workers.tensorflow import converter
from prelite_passes.constants.barriers import remove_folding_barriers
from prelite_passes.constants.exact_storage import store_exactly
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.signatures import signatures_of
from prelite_passes.pipeline import Remarks
from prelite_passes.quantization.trained import round_in_int8
from prelite_passes.tflite.gpu_layouts import align_gpu_layouts
from prelite_passes.tflite.ports import add_aliases, order_ports
from prelite_passes.tflite.repairs import repair
from prelite_passes.tflite.state_variables import hold_states

_BYTES_WORTH_COLLECTING = 16 << 20
_ROUNDING_OPS = "FakeQuant", "QuantizeAndDequantize"
_STAGES_BEFORE_REWRITES = (
    *("prepared", "_fitted", "pixel_ports", "calibration_samples", "verification_samples"),
    "_converter_result",
)


class TensorFlowAttempt(Attempt):
    _advice_on_refusal = "fix the inputs' shapes with --input-shape, if the file only runs at some"

    def with_options(self, options: Options) -> Self:
        """An attempt with other rewrites for speed starts from this one's converted file."""
        other = super().with_options(options)
        if self.has("_converter_result") and differ_only_in_rewrites(self.options, options):
            vars(other).update({stage: getattr(self, stage) for stage in _STAGES_BEFORE_REWRITES})
            other.remarks = deepcopy(self._converter_result[1])
        return other

    @cached_property
    def prepared(self) -> PreparedSavedModel:
        self.workspace.progress("preparing")
        prepared = prepare_for_converter(self.workspace, self.options, new_context(self.remarks))
        if (prepared.folder / "saved_model.pb").stat().st_size > _BYTES_WORTH_COLLECTING:
            gc.collect()  # The IR has cycles. Its weights should go before the converter starts.
        return prepared

    @property
    def has_trained_ranges(self) -> bool:
        return any(op.startswith(_ROUNDING_OPS) for op in self.prepared.op_locations)

    @property
    def keeps_own_quantization(self) -> bool:
        return False

    @property
    def verification_mode(self) -> str | None:
        return self.options.quantize

    def converted(self) -> Module:
        prepared = self.prepared
        module = read_tflite(self._converter_result[0])
        remove_folding_barriers(module)
        repair(module, new_context(self.remarks), prepared.manifest)
        if lost := prepared.distinct_signatures.keys() - signatures_of(module).keys():
            raise PreliteError(
                f"the TFLite converter left out the signature {', '.join(sorted(lost))}",
                hint="choose the others with --signature" if signatures_of(module) else "",
            )
        if not self.options.table.has_arena:
            align_gpu_layouts(module, new_context(self.remarks))
        if self.options.quantize:
            name_last_layers(module, prepared.output_nodes)
        if self.has_trained_ranges:
            round_in_int8(module)
            use_trained_ranges(self, module)
        # Other modes store the weights themselves, and Micro would hold the floats in its arena.
        if self.options.quantize in (None, "float16") and not self.options.table.has_arena:
            store_exactly(module, prepared.narrow_types)
        return module

    @cached_property
    def _converter_result(self) -> tuple[bytes, Remarks]:
        """The converter's file, and the remarks up to then."""
        return self._run_converter(), deepcopy(self.remarks)

    def _run_converter(self) -> bytes:
        prepared, options = self.prepared, self.options
        self.workspace.progress("converting")
        try:
            return converter.convert(
                prepared.folder,
                prepared.source.graph.tags,
                list(prepared.distinct_signatures),
                allow_custom_ops=options.allow_custom_ops,
                allow_flex=options.allow_flex,
                clamps_infinities=options.quantize not in (None, "float16"),
            )
        except PreliteError as error:
            raise self._explained(error) from None

    def _explained(self, error: PreliteError) -> PreliteError:
        prepared, declined, ops = self.prepared, self.remarks.declined, set[str]()
        if isinstance(error, MissingOpsError):
            ops = {each.op for each in error.ops}
            error = missing_ops.explain(error.ops, prepared, declined)
        elif isinstance(error, ConverterFailedError):
            error = converter_failures.explain(error, prepared, declined)
            if self.options.input_shapes.entries and "shape" in error.message:
                error.hint = f"check the sizes given with --input-shape, or {error.hint}"
        return with_cut(error, prepared, ops, has_layers=not is_graph(self.workspace.model))

    def _arrange_ports(self, module: Module) -> None:
        prepared = self.prepared
        for name, ports in prepared.ports.items():
            order_ports(module, name, ports.inputs, ports.outputs)
        if self.options.state == "variables":
            states = {name: prepared.streams[name].states for name in prepared.distinct_signatures}
            growing = {k: at for s in prepared.streams.values() for k, at in s.growing_axes.items()}
            has_reset = self.options.table.takes_several_signatures
            hold_states(module, states, with_reset=has_reset, growing_axes=growing)
        add_aliases(module, prepared.aliases)
