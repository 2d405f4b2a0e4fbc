"""One attempt at a model: prepare, convert, quantize, finish and verify, under one `Options`."""

from functools import cached_property

from ai_edge_litert import schema_py_generated as schema

from prelite.common.errors import MissingOpsError
from prelite.driver import missing_ops
from prelite.driver.context import new_context
from prelite.driver.options import Options
from prelite.driver.preparation import Prepared, prepare_for_converter
from prelite.driver.restrictions import check_inputs
from prelite.driver.workspace import Workspace
from prelite.quantization.calibration import quantize
from prelite.tflite import flatbuffer
from prelite.tflite.finish import finish
from prelite.tflite.signatures import add_aliases, output_names
from prelite.verification.samples import Samples
from prelite.verification.streams import Pieces
from prelite.verification.verify import Verification, verify
from prelite.workers.tensorflow import converter
from prelite_passes.errors import PreliteError
from prelite_passes.pipeline import Remarks

_VERIFIED_SAMPLES = 16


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
    def model(self) -> schema.ModelT:
        """The finished file."""
        prepared, samples = self.prepared, self.samples
        check_inputs(self.options, prepared.own_signatures)
        content = self._convert()
        if samples and self.options.is_calibrated:
            content = self._quantize(content, samples)
        model = flatbuffer.parse(content)
        finish(model, prepared.manifest)
        if lost := prepared.own_signatures.keys() - output_names(model).keys():
            raise PreliteError(
                f"the TFLite converter left out the signature {', '.join(sorted(lost))}",
                hint="choose the others with --signature",
            )
        add_aliases(model, prepared.aliases)
        return model

    @cached_property
    def content(self) -> bytes:
        return flatbuffer.serialize(self.model)

    @cached_property
    def verification(self) -> Verification:
        content, options = self.content, self.options
        if not options.verify:
            return Verification("skipped", notes=["verification was turned off"])
        self.workspace.progress("verifying")
        return verify(
            content,
            self.prepared.source,
            self.pieces.whole_signatures(),
            stand_in=self.prepared.stand_in,
            pieces=self.pieces,
            runtime=options.runtime,
            tolerance=options.limit,
            given=self.samples.spread(_VERIFIED_SAMPLES) if self.samples else None,
        )

    def _convert(self) -> bytes:
        prepared, options = self.prepared, self.options
        self.workspace.progress("converting")
        try:
            return converter.convert(
                prepared.folder,
                prepared.source.tags,
                list(prepared.own_signatures),
                allow_custom_ops=options.allow_custom_ops,
                allow_flex=options.allow_flex,
                quantize=options.quantize,
            )
        except MissingOpsError as error:
            declined = self.remarks.declined
            raise missing_ops.explain(error.ops, prepared.op_locations, declined) from None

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
