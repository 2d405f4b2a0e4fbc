"""Reading a SavedModel folder into the IR."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prelite.common.files import read_file
from prelite.formats.endpoints import GraphIndex
from prelite.formats.graphdef.encoding import parse_binary, parse_text
from prelite.formats.graphdef.reader import read_graph
from prelite.formats.graphdef.tensors import read_shape
from prelite.formats.recognition import check_protobuf_size, saved_model_file
from prelite.formats.saved_model.variables import saved_variables
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Node, Signature, Value
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import refine_shape, shapes_compatible

INIT_SIGNATURE = "__saved_model_init_op"
INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


@dataclass(frozen=True)
class SavedModelOrigin:
    folder: Path
    proto: Any
    meta_graph: Any
    """The one of the proto's meta graphs that the module holds."""


def read_saved_model(folder: Path, tags: Sequence[str] = ()) -> Module:
    proto = _parse(folder)
    meta_graph = _serving_meta_graph(proto, folder, tags)
    module = read_graph(meta_graph.graph_def)
    module.origin = SavedModelOrigin(folder, proto, meta_graph)
    index = GraphIndex(module)
    for name, signature in sorted(meta_graph.signature_def.items()):
        if not name.startswith("__saved_model_"):
            module.signatures[name] = Signature(
                _values(signature.inputs, index), _values(signature.outputs, index)
            )
    for name in meta_graph.object_graph_def.concrete_functions:
        if function := module.functions.get(name):
            function.public = True
    nodes = module.graph.body.nodes
    module.feeds = [value for s in module.signatures.values() for value in s.inputs.values()]
    # Collections and the object graph may name any of the graph's nodes.
    module.anchors = set(nodes)
    outputs = [value.node for s in module.signatures.values() for value in s.outputs.values()]
    module.housekeeping = set(nodes) - ancestors([*outputs, *initializers(module)])
    if restore := meta_graph.saver_def.restore_op_name:
        module.variables = saved_variables(module, index.node(restore, "the saver's op"), folder)
    return module


def initializers(module: Module) -> list[Node]:
    """The nodes that a loader runs once, after it has restored the variables."""
    meta_graph = module.origin.meta_graph
    names = []
    if INIT_SIGNATURE in meta_graph.signature_def:
        names += [info.name for info in meta_graph.signature_def[INIT_SIGNATURE].outputs.values()]
    for key in INIT_COLLECTIONS:
        if key in meta_graph.collection_def:
            names += meta_graph.collection_def[key].node_list.value
    index = GraphIndex(module)
    return [index.node(name, "the initializer") for name in dict.fromkeys(names)]


def _parse(folder: Path) -> Any:
    file = saved_model_file(folder)
    if file.suffix == ".pbtxt":
        return parse_text("SavedModel", read_file(file), str(file))
    check_protobuf_size(file)
    return parse_binary("SavedModel", read_file(file), str(file))


def _serving_meta_graph(proto: Any, folder: Path, tags: Sequence[str]) -> Any:
    if not proto.meta_graphs:
        raise PreliteError(
            "the SavedModel holds no graph: its file is empty or cut off", str(folder)
        )
    held = {frozenset(each.meta_info_def.tags): each for each in proto.meta_graphs}
    if tags and frozenset(tags) not in held:
        known = "; ".join(",".join(sorted(each)) or "(none)" for each in held)
        message = f"no graph has the tags {','.join(tags)}"
        raise PreliteError(message, str(folder), f"the model has: {known}")
    if tags:
        return held[frozenset(tags)]
    return min(
        proto.meta_graphs,
        key=lambda each: ("serve" not in each.meta_info_def.tags, len(each.meta_info_def.tags)),
    )


def _values(infos: Any, index: GraphIndex) -> dict[str, Value]:
    """The dense tensors of one side of a signature, with the shapes that it gives them."""
    values = {}
    for key, info in sorted(infos.items()):
        if info.WhichOneof("encoding") == "name":
            value = values[key] = index.value(info.name, "the signature's tensor")
            shape = read_shape(info.tensor_shape) if info.HasField("tensor_shape") else None
            if shapes_compatible(value.type.shape, shape):
                value.type = value.type.with_shape(refine_shape(value.type.shape, shape))
    return values
