"""The prepare stage: rewriting the source model into a SavedModel for the converter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

from prelite.common.calls import Ports, SavedGraph
from prelite.driver.context import new_context
from prelite.driver.flattening import flatten
from prelite.driver.options import Options
from prelite.driver.prepared import Prepared
from prelite.driver.restrictions import (
    check_weights,
    reason_against_composites,
    reason_against_fusion,
)
from prelite.driver.versions import warn_if_untried
from prelite.driver.workspace import Workspace
from prelite.formats import io
from prelite.formats.saved_model.miscounted_steps import miscounting_layers
from prelite.formats.saved_model.narrow_variables import widen_variables
from prelite.formats.saved_model.port_types import widen_bfloat16_ports
from prelite.formats.saved_model.reader import initializers
from prelite.formats.saved_model.serving import chosen_signatures, keep_for_serving
from prelite.formats.saved_model.tables import freeze_tables, upgrade_tables
from prelite.formats.saved_model.training_mode import sign_of_training
from prelite.formats.saved_model.trust import check_harmless
from prelite.formats.saved_model.variables import check_initialized
from prelite.formats.saved_model.vocabularies import embed_vocabularies
from prelite.formats.saved_model.writer import write_saved_model
from prelite.formats.schema import tensorflow_version
from prelite.samples import Stored
from prelite.verification.narrowing import Narrowing
from prelite.verification.reference import Source
from prelite.verification.source_properties import properties_of
from prelite.verification.specs import input_specs
from prelite_passes.analysis.constants import source_of
from prelite_passes.analysis.cycles import check_acyclic
from prelite_passes.analysis.fingerprint import equal_signatures
from prelite_passes.analysis.flow import inference_functions, live_nodes
from prelite_passes.analysis.inference import analyze
from prelite_passes.constants.folding import Computed, limit_folding
from prelite_passes.constants.tables import narrow_types_of
from prelite_passes.functions.composites import MarkComposites
from prelite_passes.ir import Module, ShapeAttr
from prelite_passes.ir.rename import rename_functions
from prelite_passes.ops.families import CUDNN_OPS
from prelite_passes.pipeline import Context, PassManager
from prelite_passes.presets.for_tflite import PrepareForTflite
from prelite_passes.recurrent.forms import Forms
from prelite_passes.recurrent.fused import manifest_of
from prelite_passes.recurrent.manifest import Manifest
from prelite_passes.selection.devices import forget_devices
from prelite_passes.selection.unequal_twins import separate_unequal_twins


@dataclass(frozen=True, kw_only=True)
class PreparedSavedModel(Prepared):
    source: Source
    folder: Path
    """The rewritten SavedModel. It has only the distinct signatures."""
    manifest: Manifest
    narrow_types: frozenset[str]
    """The types of 8 or 16 bits in which the source stores large constants."""
    op_locations: dict[str, str]
    """For each op, the location of one of its nodes in the source model."""
    ports: dict[str, Ports]
    output_nodes: dict[str, dict[str, str]]
    """For each signature, the name of the node that computes each output."""


def rewrite(module: Module, options: Options, context: Context, target: Path) -> Manifest:
    """Run the passes, and write the result to `target`."""
    _restructure(module, options, context)
    return _lower(module, options, context, target)


def _preset(options: Options) -> PrepareForTflite:
    streaming: Literal["off", "blocks", "steps"] = "off"
    if options.streaming:
        streaming = "blocks" if options.table.resizes_cheaply else "steps"
    return PrepareForTflite(
        options.batch_size,
        options.input_shapes,
        options.forms,
        reason_against_fusion(options),
        streaming,
        options.runtime,
        options.is_calibrated,
        compact=options.quantize is not None,
        open_xla=options.opens_xla_modules,
    )


def _restructure(module: Module, options: Options, context: Context) -> None:
    warn_if_untried(tensorflow_version(), context.remarks)
    check_acyclic(module)
    separate_unequal_twins(module, context.remarks)
    forget_devices(module)
    _restore_scalar_inputs(module, options)
    for layer in miscounting_layers(module):
        context.remarks.warn(
            f"Keras exported the TimeDistributed layer '{layer}' wrongly: it takes as many steps "
            "as the batch has rows; convert the Keras file instead, or export it with fixed steps"
        )
    options = _with_open_batch_fixed(module, options, context)
    upgrade_tables(module)
    if options.keep_composites:
        marking = MarkComposites(reason_against_composites(options))
        PassManager([*PrepareForTflite.flattening(), marking]).run(module, context)
    PassManager(_preset(options).restructuring()).run(module, context)
    embed_vocabularies(module, context)
    freeze_tables(module, context)


def _lower(
    module: Module,
    options: Options,
    context: Context,
    target: Path,
    served_signatures: Sequence[str] = (),
    narrow_types: Collection[str] = (),
) -> Manifest:
    """`served_signatures` are given if prelite itself converts the result and repairs the file."""
    PassManager(_preset(options).lowering()).run(module, context)
    if served_signatures:
        widen_variables(module, context)
        # Lowering may have removed the last reader of a table.
        keep_for_serving(module, served_signatures)
        limit_folding(module, context, _computed_constants(options), narrow_types)
    PassManager(_preset(options).guarding()).run(module, context)
    _avoid_name_collisions(module)
    manifest = manifest_of(module, context, module.signatures)
    write_saved_model(module, target, manifest)
    return manifest


def _computed_constants(options: Options) -> Computed:
    """A computed constant takes RAM, and arithmetic on it would be quantized step by step."""
    if options.table.has_arena or options.quantize == "int16x8":
        return "nothing"
    return "copies" if options.is_calibrated else "arithmetic"


def _avoid_name_collisions(module: Module) -> None:
    """Rename the functions whose names could collide in the converter.

    The converter imports each signature separately, and appends a number to each function's name.
    It then merges functions of the same name, such as `f1` with the number 10 and `f11` with 0.
    """
    library = module.functions
    colliding = [each.name for each in library if f"{each.name}9" in library and not each.public]
    if colliding:
        rename_functions(module, {name: library.fresh_name(f"{name}_") for name in colliding})


def prepare_for_converter(
    workspace: Workspace, options: Options, context: Context
) -> PreparedSavedModel:
    """Rewrite what the chosen signatures need. Equal signatures are rewritten only once."""
    module = workspace.load()
    names = chosen_signatures(module, options.signatures)
    tags = tuple(module.origin.meta_graph.meta_info_def.tags)
    original = SavedGraph(module.origin.folder.absolute(), tags, tuple(names))
    for name in () if options.signatures else sorted(module.signatures.keys() - names):
        context.remarks.warn(f"the signature '{name}' has no outputs, and is left out")
    keep_for_serving(module, names)
    check_initialized(module, [*module.housekeeping, *initializers(module)])
    if not options.trust:
        check_harmless(module)
    if widened := widen_bfloat16_ports(module):
        ports = ", ".join(f"'{name}'" for name in widened)
        context.remarks.warn(f"LiteRT has no ports of bfloat16, so the file has {ports} in float32")
        original = replace(original, folder=workspace.new_folder())
        write_saved_model(module, original.folder)
    aliases = equal_signatures(module)
    keep_for_serving(module, distinct := [name for name in names if name not in aliases])
    check_weights(options, module)
    _infer_scalar_inputs(module, workspace.inputs or workspace.calibration, options)
    op_locations = _op_locations(module)
    folder = fallback = workspace.new_folder()
    if options.streaming and not op_locations.keys().isdisjoint(CUDNN_OPS):
        keep_for_serving(whole := workspace.load(), distinct)
        fallback = workspace.new_folder()
        rewrite(whole, Options(forms=Forms("loop")), new_context(), fallback)
    _restructure(module, options, context)
    # The verifier needs the model's own windows, tables and branches, which lowering replaces.
    specs, properties = input_specs(module, context), properties_of(module, aliases)
    properties = replace(properties, narrowing=Narrowing.of(analyze(module, context)))
    if sign := sign_of_training(module):
        message = f"the model seems to have been exported in training mode: it {sign[1]}"
        context.remarks.warn(
            f"{message}; export it with training=False", module.graph.where(sign[0])
        )
    narrow_types = narrow_types_of(module)
    manifest = _lower(module, options, context, folder, distinct, narrow_types)
    specs |= {alias: specs[name] for alias, name in aliases.items()}
    described = {name: module.signatures[aliases.get(name, name)].stream for name in specs}
    streams = {name: stream for name, stream in described.items() if stream}
    inlined = cache(partial(_inlined, workspace, tags, distinct, aliases))
    unwatched = replace(properties, branches={})
    watched = replace(original, watched=tuple(properties.branches))
    return PreparedSavedModel(
        folder=folder,
        source=Source(watched, {}, properties, inlined, streams=streams),
        rewritten=Source(SavedGraph(folder, tags), aliases),
        fallback=Source(SavedGraph(fallback, tags), aliases, unwatched, streams=streams),
        signatures=specs,
        aliases=aliases,
        manifest=manifest,
        narrow_types=narrow_types,
        op_locations=op_locations,
        streams=streams,
        ports={k: Ports(tuple(s.inputs), tuple(s.outputs)) for k, s in module.signatures.items()},
        output_nodes={
            name: {key: source_of(value, module).node.name for key, value in each.outputs.items()}
            for name, each in module.signatures.items()
        },
    )


def _with_open_batch_fixed(module: Module, options: Options, context: Context) -> Options:
    given = dict(options.input_shapes.entries)
    inputs = (pair for each in module.signatures.values() for pair in each.inputs.items())
    is_open = any(k not in given and (v.type.shape or (1,))[0] is None for k, v in inputs)
    if is_open and options.table.fixes_open_batch and not options.batch_size:
        cause = f"{options.table.label} needs static shapes, so the open batch is now 1"
        context.remarks.warn(f"{cause}; give --batch-size for another")
        return replace(options, batch_size=1)
    return options


def _restore_scalar_inputs(module: Module, options: Options) -> None:
    """Freezing drops a graph's version, and a scalar placeholder then reads as of unknown rank.

    Before TensorFlow 1.2, that was how every shape with an open size was written. So one
    placeholder that states an open size shows that the others are scalars indeed.
    """
    inputs = {k: v for each in module.signatures.values() for k, v in each.inputs.items()}
    stated = {
        key: shape.shape
        for key, value in inputs.items()
        if isinstance(shape := value.node.attrs.get("shape"), ShapeAttr)
    }
    fed = {name.removesuffix(":0") for name in options.feeds}
    own = (shape for key, shape in stated.items() if inputs[key].node.origin and key not in fed)
    if any(shape is None or None in shape for shape in own):
        for key in stated.keys() - dict(options.input_shapes.entries).keys():
            if stated[key] == () and inputs[key].type.shape is None:
                inputs[key].type = inputs[key].type.with_shape(())


def _infer_scalar_inputs(module: Module, data: Stored | None, options: Options) -> None:
    """Make an input of unknown rank a scalar if its samples are, as is common in TensorFlow 1."""
    scalars = data.scalars() if data else ()
    given = dict(options.input_shapes.entries)
    for key, value in (pair for each in module.signatures.values() for pair in each.inputs.items()):
        if value.type.shape is None and key not in given and key in scalars:
            value.type = value.type.with_shape(())


def _inlined(
    workspace: Workspace, tags: tuple[str, ...], names: list[str], aliases: dict[str, str]
) -> tuple[Source, Module]:
    keep_for_serving(module := workspace.load(), names)
    widen_bfloat16_ports(module)
    flatten(module)
    write_saved_model(module, folder := workspace.new_folder())
    return Source(SavedGraph(folder, tags), aliases), io.load(folder)


def _op_locations(module: Module) -> dict[str, str]:
    locations: dict[str, str] = {}
    for function in (*inference_functions(module), *module.functions):
        for node in live_nodes(module, function):
            if node.op not in locations:
                locations[node.op] = function.where(node)
    return locations
