"""Cutting a SavedModel down to what some of its signatures need."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from prelite.common.files import real_path
from prelite.formats import schema
from prelite.formats.endpoints import GraphIndex
from prelite.formats.graphdef.tensors import write_shape
from prelite.formats.graphdef.writer import copy_fields, tensor_name
from prelite.formats.saved_model.reader import (
    INIT_COLLECTIONS,
    INIT_SIGNATURE,
    SavedModelOrigin,
    initializers,
)
from prelite_passes.errors import PreliteError
from prelite_passes.functions.trim import reachable_from
from prelite_passes.ir import (
    Attributes,
    Block,
    Function,
    Module,
    Node,
    Rewriter,
    Shape,
    ShapeAttr,
    Tensor,
    Type,
    Value,
    walk,
)
from prelite_passes.ir.lazy_numpy import np
from prelite_passes.ir.opcodes import PLACEHOLDERS
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import STRING

_ASSET_COLLECTION = "saved_model_assets"


def chosen_signatures(
    module: Module, names: Sequence[str], *, dense_only: bool = True
) -> list[str]:
    """Return the names of the signatures to convert, after checking that each can be.

    Without `names`, a signature with no outputs is left out, since TFLite cannot hold one.
    """
    declared = module.origin.meta_graph.signature_def
    chosen = list(names or (name for name in module.signatures if declared[name].outputs))
    if not chosen:
        what = "no signature with outputs" if module.signatures else "no signature"
        hint = "save it with tf.saved_model.save(model, path, signatures=...)"
        raise PreliteError(f"the SavedModel has {what}", str(module.origin.folder), hint)
    for name in chosen:
        if name not in module.signatures:
            known = ", ".join(module.signatures)
            raise PreliteError(f"no signature is named '{name}'", hint=f"the model has: {known}")
        if not declared[name].outputs:
            raise PreliteError(f"the signature '{name}' has no outputs", hint="make it return one")
        dense, ports = module.signatures[name], {*declared[name].inputs, *declared[name].outputs}
        if dense_only and (others := ports - {*dense.inputs, *dense.outputs}):
            hint = "export a signature with dense tensors"
            if min(others) in declared[name].inputs:
                hint += ", or cut it off with --feed"
            elif dense.outputs:
                hint += f", or keep the other outputs, as with --fetch {min(dense.outputs)}"
            message = f"'{min(others)}' of the signature '{name}' is sparse or ragged"
            raise PreliteError(message, hint=hint)
    return chosen


def keep_for_serving(module: Module, signatures: Collection[str]) -> None:
    """Drop the object graph and all else that the converter would load only to ignore."""
    origin: SavedModelOrigin = module.origin
    read = origin.meta_graph
    proto = schema.message("SavedModel")(saved_model_schema_version=1)
    meta_graph = proto.meta_graphs.add()
    dropped = ("graph_def", "object_graph_def", "collection_def", "signature_def")
    copy_fields(read, meta_graph, except_for=dropped)
    for key in (*INIT_COLLECTIONS, _ASSET_COLLECTION):
        if key in read.collection_def:
            meta_graph.collection_def[key].CopyFrom(read.collection_def[key])
    for key in (*signatures, INIT_SIGNATURE):
        if key in read.signature_def:
            meta_graph.signature_def[key].CopyFrom(read.signature_def[key])
    module.origin = SavedModelOrigin(origin.folder, proto, meta_graph)
    module.signatures = {name: module.signatures[name] for name in signatures}
    _cut_at_inputs(module)
    module.feeds = [value for s in module.signatures.values() for value in s.inputs.values()]
    outputs = [value for s in module.signatures.values() for value in s.outputs.values()]
    _drop_idle_initializers(module, outputs)
    serving = [*(value.node for value in (*module.feeds, *outputs)), *initializers(module)]
    index = GraphIndex(module)
    saver = read.saver_def
    names = [saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name]
    names += [asset.tensor_info.name for asset in asset_files(module)]
    module.anchors = {*serving, *(index.node(name, "the saver's node") for name in names if name)}
    needed = ancestors(module.anchors)
    module.graph.body.nodes = [node for node in module.graph.body.nodes if node in needed]
    module.housekeeping = needed - ancestors(serving)
    for function in module.functions:
        function.public = False
    module.graph.origin.library.ClearField("registered_gradients")


def placeholder_for(value: Value, shape: Shape, module: Module, rewriter: Rewriter) -> Value:
    """A new input that takes the place of `value`."""
    type, attrs = Type(value.type.dtype, shape), Attributes({"shape": ShapeAttr(shape)})
    node = Node("Placeholder", rewriter.names.fresh(f"{value.node.name}_fed"), (), [type], attrs)
    module.graph.body.nodes.append(node)
    rewriter.redirect(value, node.output)
    return node.output


def declare(module: Module, name: str) -> None:
    """Update the SavedModel's own record of a signature to match the module's."""
    signature, definition = module.signatures[name], module.origin.meta_graph.signature_def[name]
    sides = (signature.inputs, definition.inputs), (signature.outputs, definition.outputs)
    for values, infos in sides:
        infos.clear()
        for key, value in values.items():
            infos[key].name = tensor_name(value)
            infos[key].dtype = getattr(value.type.dtype, "code", 0)
            write_shape(value.type.shape, infos[key].tensor_shape)


def _cut_at_inputs(module: Module) -> None:
    """Replace each input that the graph computes by a placeholder, and fix each unfed default.

    In TensorFlow 1 any tensor can be an input, such as what a training pipeline yields.
    """
    signatures = module.signatures
    inner = [
        v for s in signatures.values() for v in s.inputs.values() if v.node.op not in PLACEHOLDERS
    ]
    with Rewriter(module, module.graph) as rewriter:
        for value in dict.fromkeys(inner):
            others = (s for s in signatures.values() if value not in s.inputs.values())
            if value.node not in ancestors(v.node for s in others for v in s.outputs.values()):
                placeholder_for(value, value.type.shape, module, rewriter)
        for name, signature in signatures.items() if inner else ():
            for side in signature.inputs, signature.outputs:
                side |= {key: rewriter.current(value) for key, value in side.items()}
            declare(module, name)
    fed = {value for each in signatures.values() for value in each.inputs.values()}
    for node in module.graph.body.nodes:
        if node.op == "PlaceholderWithDefault" and node.output not in fed and node.inputs:
            is_savers = node.output.type.dtype == STRING
            if not is_savers:  # This lets a switch on the default fold.
                node.op, node.attrs, node.origin = "Identity", Attributes(), None


def asset_files(module: Module) -> list[Any]:
    meta_graph = module.origin.meta_graph
    assets = list(meta_graph.asset_file_def)
    if _ASSET_COLLECTION in meta_graph.collection_def:
        packed = meta_graph.collection_def[_ASSET_COLLECTION].any_list.value
        assets += [schema.message("AssetFileDef").FromString(each.value) for each in packed]
    return assets


def asset_paths(module: Module) -> dict[str, Tensor]:
    """Map the name of each node that stands for an asset to the path that a loader feeds it."""
    folder = module.origin.folder.absolute() / "assets"
    return {
        asset.tensor_info.name.partition(":")[0]: Tensor.of(
            np.array(bytes(folder / asset.filename), object)
        )
        for asset in asset_files(module)
    }


def forget_assets(module: Module) -> None:
    meta_graph = module.origin.meta_graph
    meta_graph.ClearField("asset_file_def")
    meta_graph.collection_def.pop(_ASSET_COLLECTION, None)


def check_assets(module: Module, *, follow_links: bool = False) -> None:
    """Refuse an asset whose name or link leads to a file outside the model's folder."""
    folder = module.origin.folder.resolve()
    named = [folder / "assets" / asset.filename.replace("\0", "") for asset in asset_files(module)]
    for path in (*named, *folder.glob("assets*/**/*")):
        is_link = Path(os.path.normpath(path)).is_relative_to(folder)
        if not real_path(path).is_relative_to(folder) and not (is_link and follow_links):
            hint = "pass --trust if you made these links, as a download cache does" * is_link
            raise PreliteError(
                f"the asset '{path}' lies outside the model's folder", str(folder), hint
            )


def _drop_idle_initializers(module: Module, outputs: list[Value]) -> None:
    """Drop the initializers that fill only tables which no signature reads.

    They would still put their ops into the file.
    """
    needed = ancestors(value.node for value in outputs)
    called = reachable_from(module, [Function("", [Block(nodes=list(needed))])])
    nodes = [*needed, *(node for name in called for node in walk(module.functions[name]))]
    shared = {node.attrs.get("shared_name") for node in nodes} - {None, ""}
    pending = initializers(module)
    for group in (node for node in pending if node.op == "NoOp"):
        tables = {
            step: [n for n in ancestors([step]) if "HashTable" in n.op] for step in group.controls
        }
        group.controls = [
            step
            for step, own in tables.items()
            if not own or any(t in needed or t.attrs.get("shared_name") in shared for t in own)
        ]
        pending += group.controls
