"""Comparing a TFLite file that was made elsewhere, or earlier, with its source."""

from collections.abc import Mapping
from dataclasses import replace

from prelite.driver.file_attempt import FileAttempt
from prelite.driver.ports import pixel_ports_in
from prelite.driver.prepared import Prepared
from prelite.driver.sample_calls import sample_calls
from prelite.driver.tensorflow_attempt import TensorFlowAttempt
from prelite.driver.workspace import Workspace
from prelite.samples import Samples, fit_samples
from prelite.samples.plausibility import warnings_about
from prelite.verification.candidate import Candidate
from prelite.verification.file_source import FileSource, Naming
from prelite.verification.locate import locate
from prelite.verification.pixel_ports import PixelCandidate, with_pixel_ports
from prelite.verification.result import MismatchError, Verification
from prelite.verification.specs import InputSpec
from prelite.verification.streams import Chunker
from prelite.verification.verify import Verifier
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.signatures import EntryPoint, entry_points, signatures_of
from prelite_passes.ir.types import refine_shape, shape_text, shapes_compatible
from prelite_passes.quantization.modes import CALIBRATED_MODES
from prelite_passes.targets import Runtime
from prelite_passes.tflite.fused_lstms import fused_lstms
from prelite_passes.tflite.state_variables import RESET
from prelite_passes.tflite.summary import quantization_mode

_Entries = Mapping[str, EntryPoint]


def verify_file(workspace: Workspace, content: bytes, module: Module) -> Verification:
    """Compare the file, whose bytes `content` were read as `module`, with the workspace's model.

    Raises `PreliteError` unless the two agree.
    """
    options, entries = workspace.options, _compared_signatures(workspace, module)
    mode = quantization_mode(module)
    workspace.progress("reading")
    if workspace.is_tflite:
        prepared = _file_source(workspace, module, entries)
        mode = mode or quantization_mode(workspace.tflite[1])
    else:
        # For the interpreter, a chunk's length stays open, so that the file's own can be taken.
        runtime: Runtime = "interpreter" if options.streaming else options.runtime
        own = replace(options, signatures=tuple(entries), runtime=runtime)
        prepared = TensorFlowAttempt(workspace, own).prepared
    chunker, samples = _chunker(prepared, entries), None
    specs = chunker.source_signatures(any_length=True)
    chunker = with_pixel_ports(chunker, pixels := pixel_ports_in(entries, options, specs))
    aliases = {
        a: b for a, b in prepared.aliases.items() if entries[a].function is entries[b].function
    }
    if data := workspace.inputs:
        samples = fit_samples(data, specs, aliases, options.normalization, options.sample_rate)
        samples = samples.rounded_to(pixels)
    workspace.progress("verifying")
    verifier = Verifier(
        prepared.source,
        chunker.source_signatures(),
        prepared.fallback,
        options.tolerance,
        sample_calls(samples, chunker) if samples else None,
        aliases,
    )
    candidate = PixelCandidate.for_runtime(options.table, content, mode, chunker)
    try:
        outcome = verifier.verify(candidate)
    except MismatchError as error:
        workspace.progress("locating the difference")
        error.add_location(locate(error, candidate, prepared.source, None))
        advice = _advice(workspace, module, candidate, samples)
        if any(pixels.values()) and not options.normalization:
            advice = f"give --mean and --std if the file normalizes its bytes, or {advice}"
        error.hint = ", or ".join(filter(None, [advice, error.hint]))
        raise
    if outcome.status == "skipped":
        raise PreliteError(f"cannot verify: {'; '.join(outcome.notes)}")
    warnings = warnings_about(samples, "data") if samples else ()
    return replace(outcome, notes=[*outcome.notes, *dict.fromkeys(warnings)])


def _compared_signatures(workspace: Workspace, module: Module) -> _Entries:
    """The chosen signatures of the file, or else all those that its source has too."""
    options, entries = workspace.options, entry_points(module)
    if not (signatures_of(module) or workspace.is_tflite):
        hint = "convert it with TFLiteConverter.from_saved_model"
        raise PreliteError("the file has no signature to name its inputs and outputs", hint=hint)
    if missing := set(options.signatures) - entries.keys():
        hint = f"it has: {', '.join(entries)}"
        raise PreliteError(f"the file has no signature '{min(missing)}'", hint=hint)
    has_reset = options.streaming and RESET in entries and [*entries[RESET].outputs] == ["done"]
    names = options.signatures or [name for name in entries if not (has_reset and name == RESET)]
    return {name: entries[name] for name in names}


def _file_source(workspace: Workspace, module: Module, entries: _Entries) -> Prepared:
    """If either file has no signatures, their ports are matched by name, or else by position."""
    source_module = workspace.tflite[1]
    if signatures_of(module) and signatures_of(source_module):
        options = replace(workspace.options, signatures=tuple(entries))
        return FileAttempt(workspace, options).prepared
    prepared = FileAttempt(workspace, replace(workspace.options, signatures=())).prepared
    assert isinstance(prepared.source, FileSource)
    (name, entry), *others = entries.items()
    if len(prepared.distinct_signatures) > 1 or any(each != entry for _, each in others):
        hint = "choose one with --signature" if others else "compare files that both have them"
        raise PreliteError("one file has several signatures, and the other has none", hint=hint)
    own_name, own = next(iter(entry_points(source_module).items()))
    inputs = _matched(entry.input_positions, own.input_positions, "inputs")
    outputs = _matched(entry.output_positions, own.output_positions, "outputs")
    source = replace(prepared.source, naming=Naming(own_name, inputs, outputs))
    fixed = prepared.source.properties.input_independent
    renamed = frozenset((name, key) for key in outputs if (own_name, outputs[key]) in fixed)
    specs = {key: prepared.signatures[own_name][inputs[key]] for key in inputs}
    return Prepared(
        source=replace(source, properties=replace(source.properties, input_independent=renamed)),
        signatures=dict.fromkeys(entries, specs),
        aliases={alias: name for alias, _ in others},
    )


def _matched(ours: Mapping[str, int], theirs: Mapping[str, int], side: str) -> dict[str, str]:
    """Map each of the file's ports to the source's name for it."""
    if ours.keys() == theirs.keys():
        return {name: name for name in ours}
    if len(ours) != len(theirs):
        raise PreliteError(f"the file's {side} are {list(ours)}, and the model's {list(theirs)}")
    return dict(zip(*(sorted(each, key=each.__getitem__) for each in (ours, theirs)), strict=True))


def _chunker(prepared: Prepared, entries: _Entries) -> Chunker:
    """Return how to feed the file. If a stream's file has no ports for states, it holds them."""
    streams = {name: prepared.streams[name] for name in entries if name in prepared.streams}
    states = {key for stream in streams.values() for key in stream.states}
    holds_state = bool(states) and all(states.isdisjoint(e.inputs) for e in entries.values())
    specs = {}
    for name, entry in entries.items():
        given = prepared.signatures[name].items()
        wanted = {key: spec for key, spec in given if not (holds_state and key in states)}
        specs[name] = _narrowed(wanted, entry, f"signature {name}", may_stream=not streams)
    return Chunker(specs, streams, holds_state)


def _narrowed(
    specs: Mapping[str, InputSpec], entry: EntryPoint, where: str, *, may_stream: bool
) -> dict[str, InputSpec]:
    """The file may fix dimensions that its source leaves open."""
    if (inputs := entry.inputs).keys() != specs.keys():
        is_stream = may_stream and (inputs.keys() - specs.keys()) & entry.outputs.keys()
        message = f"the file takes {sorted(inputs)}, and the model {sorted(specs)}"
        raise PreliteError(message, where, "pass --streaming" if is_stream else "")
    narrowed = {}
    for name, spec in specs.items():
        shape = inputs[name].type.shape or None  # An unknown rank may look like a scalar.
        if not shapes_compatible(shape, spec.shape):
            shapes = f"{shape_text(shape)} in the file, and {shape_text(spec.shape)} in the model"
            raise PreliteError(f"the input '{name}' is {shapes}", where)
        narrowed[name] = replace(spec, shape=refine_shape(spec.shape, shape))
    return narrowed


def _advice(
    workspace: Workspace, module: Module, candidate: Candidate, samples: Samples | None
) -> str:
    if not workspace.is_tflite and any(n.attrs.get("cell_clip") for n in fused_lstms(module)):
        return "its fused LSTMs are as the converter wrote them: run `prelite finish`"
    if candidate.mode in CALIBRATED_MODES and not samples:
        return "give samples like those that it was calibrated on with --inputs"
    return "check that the file is this model's"
