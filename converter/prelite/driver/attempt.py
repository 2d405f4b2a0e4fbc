"""One attempt at a model under one `Options`: the stages that every kind of source goes through."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Self

from prelite.driver.context import new_context
from prelite.driver.legalizing import check_release, legalize, legalize_floats
from prelite.driver.metadata import add_metadata, check_labels
from prelite.driver.optimizing import optimize
from prelite.driver.options import Options
from prelite.driver.ports import add_pixel_ports, choose_pixel_ports, prepare_ports
from prelite.driver.prepared import Prepared
from prelite.driver.quantizing import Quantized, Tuning, quantize
from prelite.driver.restrictions import check_inputs
from prelite.driver.sample_calls import sample_calls
from prelite.driver.workspace import Workspace
from prelite.formats.tflite.writer import write_tflite
from prelite.samples import Samples, fit_samples
from prelite.samples.plausibility import constant_inputs, warnings_about, warnings_about_flags
from prelite.verification.candidate import Candidate
from prelite.verification.held_out import hold_out
from prelite.verification.locate import locate
from prelite.verification.pixel_ports import PixelCandidate, PixelPorts, with_pixel_ports
from prelite.verification.result import MismatchError, Verification
from prelite.verification.streams import Chunker
from prelite.verification.verify import Verifier
from prelite_passes.errors import UsageError
from prelite_passes.ir import Module
from prelite_passes.ir.clone import clone_module
from prelite_passes.pipeline import Remarks
from prelite_passes.quantization.ports import quantize_ports, set_states
from prelite_passes.quantization.weights import QuantizeWeights
from prelite_passes.tflite.strip import Strip

_WORST_LAYERS_SHOWN = 8
NO_VERIFY = "pass --no-verify to write the file anyway"
_FINER_MODES = {
    "int4": ("dynamic",),
    "int8": ("int16x8", "dynamic"),
    "int16x8": ("dynamic",),
    "dynamic": ("float16",),
}


class Attempt(ABC):
    """Each stage runs when its result is first asked for. `remarks` outlive a stage that fails."""

    def __init__(self, workspace: Workspace, options: Options) -> None:
        self.workspace = workspace
        self.options = options
        self.remarks = Remarks()

    def with_options(self, options: Options) -> Self:
        """Return another attempt at the same model."""
        return type(self)(self.workspace, options)

    def has(self, stage: str) -> bool:
        """Whether the stage of this name has run to its end."""
        return stage in vars(self)

    @property
    @abstractmethod
    def prepared(self) -> Prepared: ...

    @property
    @abstractmethod
    def keeps_own_quantization(self) -> bool:
        """Whether the source already has the quantization that is asked for."""

    @property
    def has_trained_ranges(self) -> bool:
        """Whether the source has ranges from training, which make calibration data optional."""
        return False

    @abstractmethod
    def converted(self) -> Module:
        """Return the model in the `tfl` dialect, for the later stages to change."""

    @property
    @abstractmethod
    def verification_mode(self) -> str | None:
        """The mode whose error limits the file has to meet, or None for those of floats."""

    @property
    def reported_mode(self) -> str | None:
        return self.options.quantize

    @abstractmethod
    def _arrange_ports(self, module: Module) -> None:
        """Give the finished file the signatures and the ports that the user expects."""

    @cached_property
    def chunker(self) -> Chunker:
        return with_pixel_ports(self._plain_chunker, self.pixel_ports)

    @cached_property
    def _plain_chunker(self) -> Chunker:
        return Chunker(self.prepared.signatures, self.prepared.streams)

    @cached_property
    def pixel_ports(self) -> PixelPorts:
        if self.options.io_type != "uint8":
            return {}
        signatures = self._plain_chunker.source_signatures(any_length=True)
        return choose_pixel_ports(self.options, signatures, list(self._fitted.values()))

    @cached_property
    def calibration_samples(self) -> Samples | None:
        return self._samples("calibration data")

    @cached_property
    def verification_samples(self) -> Samples | None:
        return self._samples("verification data")

    def _samples(self, kind: str) -> Samples | None:
        if kind not in self._fitted:
            return None
        samples = self._fitted[kind].rounded_to(self.pixel_ports)
        for warning in warnings_about(samples, kind):
            self.remarks.warn(warning)
        return samples

    @cached_property
    def _fitted(self) -> dict[str, Samples]:
        workspace, options, aliases = self.workspace, self.options, self.prepared.aliases
        given = {"calibration data": workspace.calibration, "verification data": workspace.inputs}
        specs = self._plain_chunker.source_signatures(any_length=True)
        return {
            kind: fit_samples(data, specs, aliases, options.normalization, options.sample_rate)
            for kind, data in given.items()
            if data
        }

    @cached_property
    def quantized(self) -> Quantized:
        """The file after the quantize stage, which leaves it float if no mode is asked for."""
        options = self.options
        self._check_data()
        check_labels(self.workspace)
        check_inputs(options, self.prepared.distinct_signatures)
        module = self.converted()
        self._optimize(module)
        if options.quantize and not self.keeps_own_quantization:
            legalize_floats(module, options, new_context(self.remarks))
        self._mark_ports(module)
        if self.keeps_own_quantization:
            if options.is_calibrated and options.io_type != "float32":
                quantize_ports(module, options.io_type)
        elif options.quantize == "float16":
            QuantizeWeights("float16").rewrite(module, new_context(self.remarks))
        elif options.quantize:
            context, progress = new_context(self.remarks), self.workspace.progress
            return quantize(
                module,
                options,
                self._tuning(),
                self.chunker,
                context,
                progress,
                self._choose_arithmetic,
            )
        return Quantized(module)

    @property
    def _may_optimize(self) -> bool:
        """Whether rewrites are allowed.

        They could drop a rounding that the model was trained with.
        """
        return not (self.has_trained_ranges and self.options.is_calibrated)

    def _optimize(self, module: Module) -> None:
        if self._may_optimize:
            optimize(module, self.options, new_context(self.remarks))

    def _choose_arithmetic(self, trial: Module) -> None:
        """Apply only those rewrites for speed that change the error of a quantized file."""
        if self._may_optimize:
            optimize(trial, self.options, new_context(), only_arithmetic=True)

    def _tuning(self) -> Tuning:
        """Return the calls to quantize with. If they also have to verify, some are held out."""
        calibration, inputs = self.calibration_samples, self.verification_samples
        if not (samples := calibration or inputs):
            return Tuning(self.verifier.usual_calls(self.options.quantize), is_generated=True)
        calls = sample_calls(samples, self.chunker)
        calls = {name: calls[name] for name in calls if name in self.prepared.distinct_signatures}
        held_out = None if calibration and inputs else hold_out(calls)
        return Tuning(calls, held_out, sets_ranges=bool(calibration))

    def _mark_ports(self, module: Module) -> None:
        """Tell the quantizer which inputs are pixels, indices or states."""
        if self.options.is_calibrated and not self.keeps_own_quantization:
            prepare_ports(module, self.options, self.pixel_ports, self.remarks)
        if self.options.is_calibrated and not self.workspace.is_tflite:
            set_states(module, {key: each.states for key, each in self.prepared.streams.items()})

    def _check_data(self) -> None:
        """Refuse bad data now, before the converter has spent its time."""
        samples, *_ = self.calibration_samples, self.verification_samples, self.pixel_ports
        for warning in warnings_about_flags(self.options.normalization):
            self.remarks.warn(warning)
        if not self.options.is_calibrated:
            return
        if not (samples or self.keeps_own_quantization or self.has_trained_ranges):
            hint = "give --calibration DATA: an .npz file, or a folder of pictures or WAV files"
            message = f"--quantize {self.options.quantize} needs calibration data"
            raise UsageError(message, hint=hint)
        for name in constant_inputs(samples) if samples else ():
            self.remarks.warn(f"the calibration data for '{name}' never varies")

    @cached_property
    def module(self) -> Module:
        """The finished file. It still has its names, also with `--strip`."""
        module, options = self.quantized.module, self.options
        if options.quantize and not self.keeps_own_quantization:
            self._optimize(module)
        add_pixel_ports(module, self.options, self.pixel_ports)
        legalize(module, self.options, new_context(self.remarks))
        self._arrange_ports(module)
        add_metadata(module, self.workspace, self.chunker.signatures, self.remarks)
        check_release(module, options)  # It comes last, as states and ports add ops.
        return module

    @cached_property
    def content(self) -> bytes:
        if not self.options.strip:
            return write_tflite(self.module)
        stripped, _ = clone_module(self.module)
        Strip().rewrite(stripped, new_context(self.remarks))
        return write_tflite(stripped)

    @cached_property
    def candidate(self) -> Candidate:
        chunker = replace(self.chunker, holds_state=self.options.state == "variables")
        return PixelCandidate.for_runtime(
            self.options.table,
            self.content,
            self.verification_mode,
            chunker,
            self.quantized.held_out,
            self.quantized.float_file,
        )

    @cached_property
    def verifier(self) -> Verifier:
        calibration, inputs = self.calibration_samples, self.verification_samples
        samples = inputs or calibration
        return Verifier(
            self.prepared.source,
            self.chunker.source_signatures(),
            self.prepared.fallback,
            self.options.tolerance,
            sample_calls(samples, self.chunker) if samples else None,
            self.prepared.aliases,
            sample_calls(calibration, self.chunker) if calibration and inputs else {},
        )

    @cached_property
    def outcome(self) -> Verification | MismatchError:
        """The verification, or a mismatch that has not been located yet, for a proposer to see."""
        options = self.options
        is_slow = options.verify and self.prepared.source.properties.is_slow
        early = self.verifier.start_source_early(options.quantize) if is_slow else None
        candidate = self.candidate
        if not options.verify:
            return Verification("skipped", notes=["verification was turned off"])
        self.workspace.progress("verifying")
        try:
            return self.verifier.verify(candidate, early)
        except MismatchError as error:
            return error

    @cached_property
    def verification(self) -> Verification:
        if isinstance(error := self.outcome, Verification):
            return error
        self.workspace.progress("locating the difference")
        prepared = self.prepared
        is_original = error.verification.reference == "original"
        source = prepared.source if is_original else prepared.fallback or prepared.source
        named = replace(self.candidate, content=write_tflite(self.module))
        error.add_location(locate(error, named, source, prepared.rewritten))
        layers = [each for each in self.quantized.layers if not each.is_float]
        if shares := [f"{each.name} {each.share:.0%}" for each in layers[:_WORST_LAYERS_SHOWN]]:
            error.add_location(f"the layers' shares of the error: {', '.join(shares)}")
        error.hint = ", or ".join(filter(None, [self._advice(error), error.hint, NO_VERIFY]))
        raise error

    def _advice(self, error: MismatchError) -> str:
        """Return a hint for a failed verification, or an empty string."""
        options = self.options
        if error.hint and not error.output:
            return ""
        if not error.output:
            return self._advice_on_refusal if self.prepared.has_open_inputs else ""
        if self.verification_mode and not error.is_noise:
            return "report this as a fault"
        if options.quantize and "auto" not in options.keep_float:
            return "pass --keep-float auto"
        if finer := _FINER_MODES.get(options.quantize or ""):
            modes = " or ".join(mode for mode in finer if mode in options.table.modes)
            return modes and f"try --quantize {modes}"
        if self.verification_samples or self.calibration_samples:
            return "report this as a fault"
        return "if the model is not made for random values, give real samples with --inputs"

    _advice_on_refusal = ""
    """The hint to give if the runtime refused a call."""
