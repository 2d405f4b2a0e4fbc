"""An attempt at a `.tflite` file, which is its own reference."""

from dataclasses import replace
from functools import cached_property

from prelite.driver.attempt import Attempt
from prelite.driver.context import new_context
from prelite.driver.prepared import Prepared
from prelite.driver.trained_ranges import use_trained_ranges
from prelite.runtimes import litert
from prelite.verification.file_source import FileSource
from prelite.verification.source_properties import properties_of_file
from prelite.verification.specs import InputSpec, file_input_specs
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.clone import clone_module
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.tfl.signatures import EntryPoint, entry_points, signatures_of
from prelite_passes.ir.types import shape_text
from prelite_passes.quantization.trained import fold_rounded_weights, only_rounds
from prelite_passes.quantization.weights import restore_float_weights
from prelite_passes.targets.interpreter import INTERPRETER
from prelite_passes.tflite.ports import keep_signatures
from prelite_passes.tflite.summary import quantization_mode


class FileAttempt(Attempt):
    """The file is not repaired: its ports, its metadata and its behaviour stay."""

    @cached_property
    def prepared(self) -> Prepared:
        self.workspace.progress("reading")
        (content, module), entries = self.workspace.tflite, self._entries
        specs = file_input_specs(module, new_context(self.remarks))
        return Prepared(
            source=FileSource(content, module, properties_of_file(module), self._source_runtime),
            signatures={name: self._as_run(specs[name], entries[name]) for name in entries},
            aliases=aliases_among(entries),
        )

    @cached_property
    def _entries(self) -> dict[str, EntryPoint]:
        entries = entry_points(self.workspace.tflite[1])
        if missing := [name for name in self.options.signatures if name not in entries]:
            hint = f"it has: {', '.join(entries)}"
            raise PreliteError(f"the model has no signature '{missing[0]}'", hint=hint)
        return {name: entries[name] for name in self.options.signatures or entries}

    @cached_property
    def _source_runtime(self) -> str:
        """The interpreter runs the source, unless only the target has the kernels for it."""
        if not (self.options.verify or self.options.quantize):
            return INTERPRETER.name
        refusal = litert.interpreter.refusal_to_load(self.workspace.tflite[0])
        if refusal and self.options.table.backend != INTERPRETER.backend:
            return self.options.runtime
        if refusal and not refusal.lacks_kernel:
            raise PreliteError(f"LiteRT cannot run this file: {refusal.reason}")
        return INTERPRETER.name

    def _as_run(self, specs: dict[str, InputSpec], entry: EntryPoint) -> dict[str, InputSpec]:
        """Return the inputs as the runtime takes them.

        A runtime that cannot resize an input runs it at the sizes that the file stores.
        """
        if self.options.table.takes_open_shapes:
            return specs
        shapes = {name: tensors.default_shape(value) for name, value in entry.inputs.items()}
        for name in (name for name, spec in specs.items() if spec.shape != shapes[name]):
            label, shape = self.options.table.label, shape_text(shapes[name])
            self.remarks.warn(f"{label} cannot resize the input '{name}', and runs it as {shape}")
        return {name: replace(spec, shape=shapes[name]) for name, spec in specs.items()}

    @cached_property
    def _own_mode(self) -> str | None:
        return quantization_mode(self.workspace.tflite[1])

    @cached_property
    def has_trained_ranges(self) -> bool:
        return only_rounds(self.workspace.tflite[1])

    @cached_property
    def keeps_own_quantization(self) -> bool:
        if self.has_trained_ranges and self.options.is_calibrated:
            return False
        wanted, operators = self.options.quantize, opcodes.all_operators(self.workspace.tflite[1])
        weights = (each for node in operators for each in node.inputs if tensors.is_constant(each))
        if not wanted or not any(value.type.quantization for value in weights):
            return wanted == self._own_mode == "float16"
        if wanted != self._own_mode:
            raise PreliteError(
                f"the file is already quantized, as {self._own_mode}",
                hint=f"give the float model, to make {wanted} of it",
            )
        return True

    @property
    def reported_mode(self) -> str | None:
        return self.options.quantize or self._own_mode

    @property
    def verification_mode(self) -> str | None:
        """The mode whose error limits apply.

        If the same kernels run the same ops on both sides, even a quantized file has to meet the
        limits of floats.
        """
        has_same_kernels = self.options.runtime == self._source_runtime
        is_as_it_was = has_same_kernels and not self.remarks.rewrites
        return self.options.quantize if is_as_it_was else self.reported_mode

    def converted(self) -> Module:
        module, _ = clone_module(self.workspace.tflite[1])
        if self.options.signatures and signatures_of(module):
            keep_signatures(module, self.options.signatures)
        if self.options.quantize and not self.keeps_own_quantization:
            restore_float_weights(module)
            if self.has_trained_ranges:
                fold_rounded_weights(module, new_context(self.remarks))
                use_trained_ranges(self, module)
        return module

    def _arrange_ports(self, module: Module) -> None:
        """Leave the ports as the source file has them."""


def aliases_among(entries: dict[str, EntryPoint]) -> dict[str, str]:
    """Map each signature that repeats an earlier one's subgraph and ports to that earlier one."""
    first = {name: next(k for k in entries if entries[k] == entries[name]) for name in entries}
    return {name: original for name, original in first.items() if original != name}
