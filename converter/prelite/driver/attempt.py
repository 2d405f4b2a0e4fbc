"""One attempt at a model: prepare, convert, quantize, finish and verify, under one `Options`."""

from functools import cached_property

from ai_edge_litert import schema_py_generated as schema

from prelite.common.errors import MissingOpsError
from prelite.driver import missing_ops
from prelite.driver.context import new_context
from prelite.driver.front_end import with_front_end
from prelite.driver.options import Options
from prelite.driver.preparation import Prepared, prepare_for_converter
from prelite.driver.restrictions import check_inputs
from prelite.driver.workspace import Workspace
from prelite.quantization.calibration import quantize
from prelite.tflite import flatbuffer
from prelite.tflite.finish import finish
from prelite.tflite.micro import fit_to_micro
from prelite.tflite.signatures import add_aliases, order_ports, output_names
from prelite.verification.candidate import Candidate
from prelite.verification.locate import locate
from prelite.verification.result import MismatchError, Verification
from prelite.verification.samples import Samples
from prelite.verification.streams import Pieces
from prelite.verification.verify import Verifier
from prelite.workers.tensorflow import converter
from prelite_passes.errors import PreliteError
from prelite_passes.pipeline import Remarks

_VERIFIED_SAMPLES = 64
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
        return prepare_for_converter(self.workspace, self.options, new_context(self.remarks))

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self.prepared.signatures, self.prepared.streams)

    @cached_property
    def samples(self) -> Samples | None:
        arrays = self.workspace.calibration
        return Samples.fit(arrays, self.pieces.whole_signatures()) if arrays else None

    @cached_property
    def inputs(self) -> Samples | None:
        arrays = self.workspace.inputs
        return Samples.fit(arrays, self.pieces.whole_signatures()) if arrays else None

    @cached_property
    def model(self) -> schema.ModelT:
        """The finished file."""
        prepared, samples, _ = self.prepared, self.samples, self.inputs  # Bad data fails first.
        check_inputs(self.options, prepared.own_signatures)
        content = self._convert()
        if samples and self.options.is_calibrated:
            content = self._quantize(content, samples)
        model = flatbuffer.parse(content)
        finish(model, prepared.manifest)
        if self.options.runtime == "micro":
            fit_to_micro(model)
        if lost := prepared.own_signatures.keys() - output_names(model).keys():
            raise PreliteError(
                f"the TFLite converter left out the signature {', '.join(sorted(lost))}",
                hint="choose the others with --signature",
            )
        for name, ports in prepared.ports.items():
            order_ports(model, name, ports)
        add_aliases(model, prepared.aliases)
        return model

    @cached_property
    def content(self) -> bytes:
        return flatbuffer.serialize(self.model)

    @cached_property
    def candidate(self) -> Candidate:
        is_trained = any(op.startswith("FakeQuant") for op in self.prepared.op_locations)
        mode = self.options.quantize or (
            flatbuffer.quantization_mode(self.model) if is_trained else None
        )
        return Candidate(self.content, self.options.runtime, mode, self.pieces)

    @cached_property
    def verifier(self) -> Verifier:
        calls = self.samples.spread(_VERIFIED_SAMPLES) if self.samples else None
        calls = self.inputs.spread(len(self.inputs)) if self.inputs else calls
        prepared, specs = self.prepared, self.pieces.whole_signatures()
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
        is_slow = options.verify and self.prepared.source.outline.is_slow
        start = self.verifier.head_start(options.quantize) if is_slow else None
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
        error.add_place(locate(error, self.candidate, source, self.prepared.runnable))
        error.hint = ", or ".join(filter(None, [*self._remedies(error), error.hint, _NO_VERIFY]))
        raise error

    def _remedies(self, error: MismatchError) -> list[str]:
        if not error.output:
            return ["fix the inputs' shapes with --input-shape, if the file only runs at some"]
        finer = {"int8": "int16x8 or dynamic", "int16x8": "dynamic", "dynamic": "float16"}
        if mode := finer.get(self.options.quantize or ""):
            is_micro = self.options.runtime == "micro"
            modes = ("int16x8" if "int16" in mode else "") if is_micro else mode
            return [modes and f"try --quantize {modes}"]
        if self.inputs or self.samples:
            return ["report this as a fault"]
        return ["if the model is not made for random values, give real samples with --inputs"]

    def _convert(self) -> bytes:
        prepared, options = self.prepared, self.options
        self.workspace.progress("converting")
        try:
            return converter.convert(
                prepared.folder,
                prepared.source.graph.tags,
                list(prepared.own_signatures),
                allow_custom_ops=options.allow_custom_ops,
                allow_flex=options.allow_flex,
                quantize=options.quantize,
            )
        except MissingOpsError as error:
            declined = self.remarks.declined
            failure = missing_ops.explain(error.ops, prepared, declined)
            raise with_front_end(failure, prepared, {each.op for each in error.ops}) from None
        except PreliteError as error:
            raise with_front_end(error, prepared, set()) from None

    def _quantize(self, content: bytes, samples: Samples) -> bytes:
        self.workspace.progress("calibrating")
        own, options = self.prepared.own_signatures, self.options
        series = (self.pieces.split(calls) for calls in samples if calls[0].signature in own)
        return quantize(
            content,
            self.prepared.manifest,
            series,
            options.quantize or "",
            quantize_io=options.quantize_io,
        )
