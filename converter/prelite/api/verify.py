"""`prelite.verify`: compare any TFLite file with its source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ai_edge_litert import schema_py_generated as schema

from prelite.driver.attempt import Attempt
from prelite.driver.options import CustomObjects, Options
from prelite.driver.tflite_files import File, read_tflite
from prelite.driver.workspace import Progress, open_workspace, quiet
from prelite.formats.sources import Model
from prelite.tflite.flatbuffer import quantization_mode
from prelite.tflite.fused_lstm import find_fused_lstms
from prelite.tflite.signatures import output_names, signature_def
from prelite.verification.candidate import Candidate
from prelite.verification.locate import locate
from prelite.verification.result import MismatchError, Verification
from prelite.verification.samples import Data, Samples, fit_samples, read_arrays
from prelite.verification.specs import InputSpec
from prelite.verification.verify import Verifier
from prelite_passes.errors import PreliteError
from prelite_passes.ir.types import refine_shape, shape_text, shapes_compatible


def verify(
    model: Model,
    file: File,
    *,
    inputs: Data | None = None,
    tolerance: float | None = None,
    runtime: str = "interpreter",
    batch_size: int | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    signatures: Sequence[str] | None = None,
    feeds: Sequence[str] = (),
    fetches: Sequence[str] = (),
    tags: str | Sequence[str] = (),
    custom_objects: CustomObjects = None,
    trust: bool = False,
    progress: Progress = quiet,
) -> Verification:
    """Run both on `inputs`, or on seeded ones. Raises `PreliteError` unless they agree."""
    content, parsed = read_tflite(file)
    options = Options.of(
        batch_size=batch_size,
        input_shapes=input_shapes,
        feeds=feeds,
        fetches=fetches,
        tags=tags,
        custom_objects=custom_objects,
        runtime=runtime,
        tolerance=tolerance,
        trust=trust,
        signatures=signatures or list(output_names(parsed)),
    )
    names = _checked(parsed, options.signatures)
    arrays = None if inputs is None else read_arrays(inputs)
    with open_workspace(model, options) as workspace:
        progress("reading")
        prepared = Attempt(workspace, options).prepared
        specs = {name: _narrowed(prepared.signatures[name], parsed, name) for name in names}
        samples = fit_samples(arrays, specs) if arrays else None
        progress("verifying")
        calls = samples.spread(len(samples)) if samples else None
        verifier = Verifier(
            prepared.source,
            specs,
            prepared.stand_in,
            tolerance,
            calls,
            _aliases(parsed, names, prepared.aliases),
        )
        candidate = Candidate(content, runtime, quantization_mode(parsed))
        try:
            outcome = verifier.verify(candidate)
        except MismatchError as error:
            progress("locating the difference")
            error.add_place(locate(error, candidate, prepared.source, None))
            error.hint = ", or ".join(
                filter(None, [_advice(parsed, candidate, samples), error.hint])
            )
            raise
        except PreliteError as error:
            error.hint = "" if "--no-verify" in error.hint else error.hint  # A flag of `convert`.
            raise
    if outcome.status == "skipped":
        raise PreliteError(f"cannot verify: {'; '.join(outcome.notes)}")
    return outcome


def _checked(model: schema.ModelT, names: Sequence[str]) -> Sequence[str]:
    held = output_names(model)
    if not held:
        hint = "convert it with TFLiteConverter.from_saved_model"
        raise PreliteError("the file has no signature to name its inputs and outputs", hint=hint)
    if missing := set(names) - held.keys():
        hint = f"it has: {', '.join(held)}"
        raise PreliteError(f"the file has no signature '{min(missing)}'", hint=hint)
    return names


def _aliases(
    model: schema.ModelT, names: Sequence[str], equal: Mapping[str, str]
) -> dict[str, str]:
    """Those that are one subgraph in the file, too."""
    places = {name: signature_def(model, name).subgraphIndex for name in names}
    return {alias: name for alias, name in equal.items() if places[alias] == places[name]}


def _narrowed(
    specs: Mapping[str, InputSpec], model: schema.ModelT, signature: str
) -> dict[str, InputSpec]:
    """The file may fix dimensions that its source leaves open."""
    entry = next(each for each in model.signatureDefs if each.signatureKey.decode() == signature)
    tensors = model.subgraphs[entry.subgraphIndex].tensors
    held = {each.name.decode(): tensors[each.tensorIndex] for each in entry.inputs or ()}
    where = f"signature {signature}"
    if held.keys() != specs.keys():
        raise PreliteError(f"the file takes {sorted(held)}, and the model {sorted(specs)}", where)
    narrowed = {}
    for name, spec in specs.items():
        sizes = held[name].shapeSignature or held[name].shape or ()
        # An unknown rank looks like a scalar in the file.
        shape = tuple(None if size < 0 else int(size) for size in sizes) or None
        if not shapes_compatible(shape, spec.shape):
            shapes = f"{shape_text(shape)} in the file, and {shape_text(spec.shape)} in the model"
            raise PreliteError(f"the input '{name}' is {shapes}", where)
        narrowed[name] = replace(spec, shape=refine_shape(spec.shape, shape))
    return narrowed


def _advice(model: schema.ModelT, candidate: Candidate, samples: Samples | None) -> str:
    if any(lstm.op.builtinOptions.cellClip for lstm in find_fused_lstms(model)):
        return "its fused LSTMs are as the converter wrote them: run `prelite finish`"
    if candidate.mode in ("int8", "int16x8") and not samples:
        return "give samples like those that it was calibrated on with --inputs"
    return "check that the file is this model's"
