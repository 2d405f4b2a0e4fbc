"""`prelite.verify`: compare any TFLite file with its source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ai_edge_litert import schema_py_generated as schema

from prelite.driver.attempt import Attempt
from prelite.driver.options import CustomObjects, Options
from prelite.driver.preparation import Prepared
from prelite.driver.tflite_files import File, read_tflite
from prelite.driver.workspace import Progress, open_workspace, quiet
from prelite.formats.sources import Model
from prelite.tflite.flatbuffer import quantization_mode
from prelite.tflite.fused_lstm import find_fused_lstms
from prelite.tflite.signatures import output_names, ports, signature_def
from prelite.tflite.state_variables import RESET
from prelite.verification.candidate import Candidate
from prelite.verification.locate import locate
from prelite.verification.result import MismatchError, Verification
from prelite.verification.samples import Data, Samples, fit_samples, read_arrays
from prelite.verification.specs import InputSpec
from prelite.verification.streams import Chunker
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
    streaming: bool = False,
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
        streaming=streaming,
        signatures=signatures or _served(parsed, streaming=streaming),
    )
    names = _checked(parsed, options.signatures)
    arrays = None if inputs is None else read_arrays(inputs)
    with open_workspace(model, options) as workspace:
        progress("reading")
        # For the interpreter, a piece's length stays open, so that the file's own can be taken.
        own = replace(options, runtime="interpreter") if streaming else options
        prepared = Attempt(workspace, own).prepared
        chunker = _chunker(prepared, parsed, names)
        specs = chunker.source_signatures(any_length=True)
        samples = fit_samples(arrays, specs) if arrays else None
        progress("verifying")
        calls = samples.evenly_spaced(len(samples)) if samples else None
        verifier = Verifier(
            prepared.source,
            chunker.source_signatures(),
            prepared.stand_in,
            tolerance,
            calls and {name: list(map(chunker.cropped, each)) for name, each in calls.items()},
            _aliases(parsed, names, prepared.aliases),
        )
        candidate = Candidate(content, runtime, quantization_mode(parsed), chunker)
        try:
            outcome = verifier.verify(candidate)
        except MismatchError as error:
            progress("locating the difference")
            error.add_location(locate(error, candidate, prepared.source, None))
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


def _served(model: schema.ModelT, *, streaming: bool) -> list[str]:
    """The signatures that the source has too."""
    names = output_names(model)
    return [name for name in names if not (streaming and (name, names[name]) == (RESET, ["done"]))]


def _chunker(prepared: Prepared, model: schema.ModelT, names: Sequence[str]) -> Chunker:
    """How the file takes its inputs. A stream's file that has no port for a state holds it."""
    streams = {name: prepared.streams[name] for name in names if name in prepared.streams}
    states = {key for stream in streams.values() for key in stream.states}
    holds_state = bool(states) and all(states.isdisjoint(ports(model, n)[0]) for n in names)
    specs = {}
    for name in names:
        given = prepared.signatures[name].items()
        wanted = {key: spec for key, spec in given if not (holds_state and key in states)}
        specs[name] = _narrowed(wanted, model, name, may_stream=not streams)
    return Chunker(specs, streams, holds_state)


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
    specs: Mapping[str, InputSpec], model: schema.ModelT, signature: str, *, may_stream: bool
) -> dict[str, InputSpec]:
    """The file may fix dimensions that its source leaves open."""
    (held, returned), where = ports(model, signature), f"signature {signature}"
    if held.keys() != specs.keys():
        is_stream = may_stream and (held.keys() - specs.keys()) & returned.keys()
        message = f"the file takes {sorted(held)}, and the model {sorted(specs)}"
        raise PreliteError(message, where, "pass --streaming" if is_stream else "")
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
