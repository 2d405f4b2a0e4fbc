"""Writing the IR as a SavedModel folder."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prelite.common.files import real_path, staging
from prelite.formats.graphdef.encoding import to_binary
from prelite.formats.graphdef.reader import ArgumentOrigin
from prelite.formats.graphdef.tensors import read_shape, write_shape
from prelite.formats.graphdef.writer import copy_fields, tensor_name, write_graph
from prelite.formats.saved_model.reader import SavedModelOrigin
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Function, Module, Value
from prelite_passes.recurrent.manifest import Manifest

MANIFEST_FILE = "prelite.json"
"""The file that holds the manifest, and marks the folder as one that prelite may replace."""

# fingerprint.pb is not copied, since it is a hash of the graph before the passes.
_COMPANIONS = ("variables", "assets", "assets.extra", "debug", "keras_metadata.pb")


def write_saved_model(module: Module, target: Path, manifest: Manifest | None = None) -> None:
    origin: SavedModelOrigin = module.origin
    target = real_path(target)
    _check_replaceable(target, origin.folder.resolve())
    content = to_binary(_saved_model_proto(module, origin))
    with staging(target) as scratch:
        (new := scratch / "new").mkdir()
        (new / "saved_model.pb").write_bytes(content)
        if manifest is None and (origin.folder / MANIFEST_FILE).is_file():
            _copy(origin.folder / MANIFEST_FILE, new / MANIFEST_FILE)
        else:
            (new / MANIFEST_FILE).write_text((manifest or Manifest(())).to_json())
        for name in _COMPANIONS:
            _copy(origin.folder / name, new / name)
        if target.exists():
            target.rename(scratch / "old")
        try:
            new.rename(target)
        except BaseException:
            if (scratch / "old").exists():
                (scratch / "old").rename(target)
            raise


def _check_replaceable(target: Path, source: Path) -> None:
    if source.is_relative_to(target) or target.is_relative_to(source):
        raise PreliteError(
            "the output would overwrite the input", str(target), "name another folder"
        )
    if not target.exists():
        return
    ours = {"saved_model.pb", MANIFEST_FILE, *_COMPANIONS}
    held = {entry.name for entry in target.iterdir()} if target.is_dir() else {target.name}
    if held and (MANIFEST_FILE not in held or not held <= ours):
        raise PreliteError(
            "this exists, and holds what prelite did not write", str(target), "name a new folder"
        )


def _copy(source: Path, target: Path) -> None:
    # `copytree` would make the copy of a read-only model read-only too.
    for path in (source, *sorted(source.rglob("*"))):
        if path.is_dir():
            (target / path.relative_to(source)).mkdir()
        elif path.is_file():
            shutil.copyfile(path, target / path.relative_to(source))


def _saved_model_proto(module: Module, origin: SavedModelOrigin) -> Any:
    proto = type(origin.proto)()
    copy_fields(origin.proto, proto, except_for=["meta_graphs"])
    for read in origin.proto.meta_graphs:
        meta_graph = proto.meta_graphs.add()
        if read is not origin.meta_graph:
            meta_graph.CopyFrom(read)
            continue
        copy_fields(read, meta_graph, except_for=["graph_def"])
        write_graph(module, meta_graph.graph_def)
        _forget_lost_nodes(meta_graph, read)
        for name, signature in module.signatures.items():
            _refine_infos(signature.inputs, meta_graph.signature_def[name].inputs)
            _refine_infos(signature.outputs, meta_graph.signature_def[name].outputs)
        for name, concrete in meta_graph.object_graph_def.concrete_functions.items():
            if function := module.functions.get(name):
                _refine_specs(function, concrete.canonicalized_input_signature)
    return proto


def _forget_lost_nodes(meta_graph: Any, read: Any) -> None:
    """Remove from the collections the nodes that the passes have removed.

    TensorFlow 1's loader fails on a collection that names a node which is not there.
    """
    if not meta_graph.collection_def:
        return
    names = {node.name for node in meta_graph.graph_def.node}
    if not (lost := {node.name for node in read.graph_def.node} - names):
        return
    for key, collection in list(meta_graph.collection_def.items()):
        if key in ("while_context", "cond_context"):
            del meta_graph.collection_def[key]
        elif kept := list(collection.node_list.value):
            collection.node_list.value[:] = [n for n in kept if n.partition(":")[0] not in lost]


def _refine_infos(values: dict[str, Value], infos: Any) -> None:
    for key in [key for key in infos if key not in values and infos[key].name]:
        del infos[key]
    for key, value in values.items():
        info = infos[key]
        if not info.name:
            info.name, info.dtype = tensor_name(value), getattr(value.type.dtype, "code", 0)
        if value.type.shape not in (None, read_shape(info.tensor_shape)):
            write_shape(value.type.shape, info.tensor_shape)


def _refine_specs(function: Function, structure: Any) -> None:
    """Carry pinned shapes into the object graph, whose specs `tf.saved_model.load` goes by."""
    for spec, value in zip(_tensor_specs(structure), function.arguments, strict=False):
        origin = value.node.origin
        if isinstance(origin, ArgumentOrigin) and origin.shape != value.type.shape:
            write_shape(value.type.shape, spec.shape)


def _tensor_specs(structure: Any) -> Iterator[Any]:
    match kind := structure.WhichOneof("kind"):
        case "tensor_spec_value":
            yield structure.tensor_spec_value
        case "list_value" | "tuple_value":
            for item in getattr(structure, kind).values:
                yield from _tensor_specs(item)
        case "dict_value":
            for key in sorted(fields := structure.dict_value.fields):
                yield from _tensor_specs(fields[key])
