"""Cutting a SavedModel down to what some of its signatures need."""

from collections.abc import Collection
from typing import Any

from prelite.formats import schema
from prelite.formats.endpoints import GraphIndex
from prelite.formats.graphdef.writer import copy_fields
from prelite.formats.saved_model.reader import (
    INIT_COLLECTIONS,
    INIT_SIGNATURE,
    SavedModelOrigin,
    initializers,
)
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Tensor
from prelite_passes.ir.lazy_numpy import np
from prelite_passes.ir.traversal import ancestors

_ASSET_COLLECTION = "saved_model_assets"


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
    module.feeds = [value for s in module.signatures.values() for value in s.inputs.values()]
    outputs = [value for s in module.signatures.values() for value in s.outputs.values()]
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


def asset_files(module: Module) -> list[Any]:
    meta_graph = module.origin.meta_graph
    assets = list(meta_graph.asset_file_def)
    if _ASSET_COLLECTION in meta_graph.collection_def:
        packed = meta_graph.collection_def[_ASSET_COLLECTION].any_list.value
        assets += [schema.message("AssetFileDef").FromString(each.value) for each in packed]
    return assets


def asset_paths(module: Module) -> dict[str, Tensor]:
    """What a loader feeds to the nodes that stand for assets, by their names."""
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


def check_assets(module: Module) -> None:
    """An asset's name or link must not lead to a file elsewhere on this machine."""
    folder = module.origin.folder.resolve()
    named = [folder / "assets" / asset.filename.replace("\0", "") for asset in asset_files(module)]
    for path in (*named, *folder.glob("assets*/**/*")):
        if not path.resolve().is_relative_to(folder):
            raise PreliteError(f"the asset '{path}' lies outside the model's folder", str(folder))
