"""One attempt at a model: prepare, convert, quantize, finish and verify, under one `Options`."""

import gc
from dataclasses import replace
from functools import cached_property

from ai_edge_litert import schema_py_generated as schema

from prelite.common.errors import MissingOpsError
from prelite.driver import missing_ops
from prelite.driver.context import new_context
from prelite.driver.front_end import with_front_end
from prelite.driver.options import Options
from prelite.driver.preparation import Prepared, prepare_for_converter
from prelite.driver.quantizing import Quantized, quantize
from prelite.driver.restrictions import check_inputs
from prelite.driver.workspace import Workspace
from prelite.quantization.layers import name_last_layers
from prelite.quantization.ports import set_port_type
from prelite.tflite import flatbuffer
from prelite.tflite.finish import finish
from prelite.tflite.micro import fit_to_micro
from prelite.tflite.signatures import add_aliases, order_ports, output_names
from prelite.tflite.state_variables import hold_states
from prelite.tflite.strip import stripped
from prelite.verification.candidate import Candidate
from prelite.verification.locate import locate
from prelite.verification.result import MismatchError, Verification
from prelite.verification.samples import Samples, Stored, fit_samples
from prelite.verification.streams import Chunker
from prelite.verification.verify import Verifier
from prelite.workers.tensorflow import converter
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.pipeline import Remarks

_VERIFIED_SAMPLES, _WORST_SHOWN = 64, 8
_WORTH_COLLECTING = 16 << 20
_NO_VERIFY = "pass --no-verify to write the file anyway"


class Attempt:
    """Each stage runs when its result is first asked for. `remarks` outlive a stage that fails."""

    def __init__(self, workspace: Workspace, options: Options) -> None:
        self.workspace = workspace
        self.options = options
        self.remarks = Remarks()

    def has(self, stage: str) -> bool:
        """Whether the stage of this name has run to its end."""
        return stage in vars(self)

    @cached_property
    def prepared(self) -> Prepared:
        self.workspace.progress("preparing")
        prepared = prepare_for_converter(self.workspace, self.options, new_context(self.remarks))
        if (prepared.folder / "saved_model.pb").stat().st_size > _WORTH_COLLECTING:
            gc.collect()  # The IR has cycles. Its weights should go before the converter starts.
        return prepared

    @cached_property
    def chunker(self) -> Chunker:
        return Chunker(self.prepared.signatures, self.prepared.streams)

    @cached_property
    def samples(self) -> Samples | None:
        return self._fitted(self.workspace.calibration)

    @cached_property
    def inputs(self) -> Samples | None:
        return self._fitted(self.workspace.inputs)

    def _fitted(self, arrays: Stored | None) -> Samples | None:
        specs = self.chunker.source_signatures(any_length=True)
        return fit_samples(arrays, specs) if arrays else None

    @cached_property
    def is_trained(self) -> bool:
        """Whether the model has learnt its own ranges."""
        return any(op.startswith("FakeQuant") for op in self.prepared.op_locations)

    @cached_property
    def quantized(self) -> Quantized:
        """The finished file, which may have stayed float."""
        prepared, options, samples, _ = self.prepared, self.options, self.samples, self.inputs
        keeps_ranges = self.is_trained and options.quantize == "int8"
        if options.is_calibrated and not (samples or keeps_ranges):
            hint = "give --calibration DATA.npz, with one array of samples for each input"
            raise UsageError(f"--quantize {options.quantize} needs calibration data", hint=hint)
        for name in samples.constant_inputs() if samples and options.is_calibrated else ():
            self.remarks.warn(f"the calibration data for '{name}' never varies")
        check_inputs(options, prepared.own_signatures)
        model = flatbuffer.parse(self._convert("trained" if keeps_ranges else options.quantize))
        finish(model, prepared.manifest)
        if lost := prepared.own_signatures.keys() - output_names(model).keys():
            raise PreliteError(
                f"the TFLite converter left out the signature {', '.join(sorted(lost))}",
                hint="choose the others with --signature",
            )
        if keeps_ranges and options.io_type != "float32":
            set_port_type(model, options.io_type, {})
        if keeps_ranges or options.quantize in (None, "float16"):
            return Quantized(model)
        name_last_layers(model, prepared.output_nodes)
        own = prepared.own_signatures
        cropped = (list(map(self.chunker.cropped, calls)) for calls in samples or ())
        series = (self.chunker.split(calls) for calls in cropped if calls[0].signature in own)
        trial = self.verifier.usual_calls(options.quantize)
        return quantize(model, options, series, trial, self.chunker, self.workspace.progress)

    @cached_property
    def model(self) -> schema.ModelT:
        model, prepared = self.quantized.model, self.prepared
        if self.options.runtime == "micro":
            fit_to_micro(model)
        for name, ports in prepared.ports.items():
            order_ports(model, name, ports)
        if self.options.state == "variables":
            own = {name: prepared.streams[name].states for name in prepared.own_signatures}
            hold_states(model, own, with_reset=self.options.runtime != "micro")
        add_aliases(model, prepared.aliases)
        return model

    @cached_property
    def content(self) -> bytes:
        return flatbuffer.serialize(stripped(self.model) if self.options.strip else self.model)

    @cached_property
    def candidate(self) -> Candidate:
        mode = self.options.quantize or (
            flatbuffer.quantization_mode(self.model) if self.is_trained else None
        )
        chunker = replace(self.chunker, holds_state=self.options.state == "variables")
        return Candidate(self.content, self.options.runtime, mode, chunker)

    @cached_property
    def verifier(self) -> Verifier:
        calls = self.samples.evenly_spaced(_VERIFIED_SAMPLES) if self.samples else None
        calls = self.inputs.evenly_spaced(len(self.inputs)) if self.inputs else calls
        calls = calls and {k: list(map(self.chunker.cropped, own)) for k, own in calls.items()}
        prepared, specs = self.prepared, self.chunker.source_signatures()
        return Verifier(
            prepared.source,
            specs,
            prepared.stand_in,
            self.options.tolerance,
            calls,
            prepared.aliases,
        )

    @cached_property
    def outcome(self) -> Verification | MismatchError:
        """The verification, or the mismatch as yet unlocated, for a proposer to look at."""
        options = self.options
        is_slow = options.verify and self.prepared.source.properties.is_slow
        start = self.verifier.start_source_early(options.quantize) if is_slow else None
        candidate = self.candidate
        if not options.verify:
            return Verification("skipped", notes=["verification was turned off"])
        self.workspace.progress("verifying")
        try:
            return self.verifier.verify(candidate, start)
        except MismatchError as error:
            return error

    @cached_property
    def verification(self) -> Verification:
        if isinstance(error := self.outcome, Verification):
            return error
        self.workspace.progress("locating the difference")
        is_original = error.verification.reference == "original"
        source = self.prepared.source if is_original else self.prepared.stand_in
        named = replace(self.candidate, content=flatbuffer.serialize(self.model))
        error.add_location(locate(error, named, source, self.prepared.runnable))
        if worst := [each for each in self.quantized.layers if not each.is_float][:_WORST_SHOWN]:
            shares = ", ".join(f"{each.name} {each.share:.0%}" for each in worst)
            error.add_location(f"the layers' shares of the error: {shares}")
        error.hint = ", or ".join(filter(None, [*self._remedies(error), error.hint, _NO_VERIFY]))
        raise error

    def _remedies(self, error: MismatchError) -> list[str]:
        if not error.output:
            return ["fix the inputs' shapes with --input-shape, if the file only runs at some"]
        if self.options.quantize and "auto" not in self.options.keep_float:
            return ["pass --keep-float auto"]
        finer = {"int8": "int16x8 or dynamic", "int16x8": "dynamic", "dynamic": "float16"}
        if mode := finer.get(self.options.quantize or ""):
            is_micro = self.options.runtime == "micro"
            modes = ("int16x8" if "int16" in mode else "") if is_micro else mode
            return [modes and f"try --quantize {modes}"]
        if self.inputs or self.samples:
            return ["report this as a fault"]
        return ["if the model is not made for random values, give real samples with --inputs"]

    def _convert(self, mode: str | None) -> bytes:
        prepared, options = self.prepared, self.options
        self.workspace.progress("converting")
        try:
            return converter.convert(
                prepared.folder,
                prepared.source.graph.tags,
                list(prepared.own_signatures),
                allow_custom_ops=options.allow_custom_ops,
                allow_flex=options.allow_flex,
                quantize=mode,
            )
        except MissingOpsError as error:
            declined = self.remarks.declined
            failure = missing_ops.explain(error.ops, prepared, declined)
            raise with_front_end(failure, prepared, {each.op for each in error.ops}) from None
        except PreliteError as error:
            raise with_front_end(error, prepared, set()) from None
