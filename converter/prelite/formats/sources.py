"""Loading every kind of model that `convert` takes, as a SavedModel."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from prelite.common.calls import Ports
from prelite.formats import io
from prelite.formats.endpoints import GraphIndex, set_endpoints
from prelite.formats.graphdef.writer import short_name
from prelite.formats.keras_json import layers_model, with_weights_beside
from prelite.formats.locating import GRAPHS, Kind, Located, locate
from prelite.formats.meta_graph import read_meta_graph
from prelite.formats.mlir.to_graph import DEFAULT_SIGNATURE, Graph, to_graph
from prelite.formats.recognition import check_downloaded, is_tflite_file
from prelite.formats.saved_model.package import package
from prelite.formats.saved_model.port_order import port_order, put_in_order
from prelite.formats.saved_model.serving import declare
from prelite.formats.saved_model.trust import check_harmless
from prelite.formats.saved_model.variables import restore_originals
from prelite.formats.saved_model.writer import write_saved_model
from prelite.formats.tfjs.graph import read_graph_model
from prelite.workers import tensorflow as workers
from prelite_passes.analysis.node_facts import declared_shapes
from prelite_passes.cleanup.input_shapes import NO_SHAPES, InputShapes
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import Attributes, Module, Node, Rewriter, ShapeAttr, Signature, Value
from prelite_passes.ir.opcodes import PLACEHOLDERS, VARIABLES
from prelite_passes.ir.tfl.opcodes import is_tflite
from prelite_passes.ir.traversal import ancestors

Model: TypeAlias = str | os.PathLike[str] | object
"""A path, a Keras model, a `tf.Module` or a function. TensorFlow's types are not imported here."""


@dataclass(frozen=True)
class Loading:
    """How to read a model."""

    feeds: Sequence[str] = ()
    fetches: Sequence[str] = ()
    tags: Sequence[str] = ()
    custom_objects: str | Mapping[str, Any] | None = None
    trust: bool = False
    input_shapes: InputShapes = NO_SHAPES
    """The shapes that a Keras model is traced with."""


def as_saved_model(model: Model, scratch: Path, how: Loading) -> Module:
    """Load `model`, by way of a SavedModel in `scratch` if it is not one itself.

    Each signature's ports are in the author's order. Only a graph is cut at its feeds here.
    """
    path, target = Path(model) if isinstance(model, str | os.PathLike) else None, scratch / "source"
    ports = None
    if is_tflite_file(model):
        hint = "name the model that it was converted from"
        raise PreliteError("this is a TFLite file", str(path or ""), hint)
    if path is None:
        # A live object cannot move to the worker, and its owner has imported TensorFlow already.
        from prelite.tensorflow.export import export

        ports = export(model, target, how.input_shapes)
    elif (found := locate(path)).kind is Kind.SAVED_MODEL:
        target = path
    elif found.kind not in GRAPHS:
        ports = _from_keras(found, target, how)
    elif how.tags:
        raise UsageError("--tags is for a SavedModel")
    else:
        return _from_graph(found, scratch, how)
    module = _mended(io.load(target, tags=how.tags, trust=how.trust), scratch, how)
    put_in_order(module, port_order(module))
    put_in_order(module, {DEFAULT_SIGNATURE: ports} if ports else {})
    return module


def is_graph(model: Model) -> bool:
    return isinstance(model, str | os.PathLike) and locate(Path(model)).kind in GRAPHS


def _from_keras(found: Located, target: Path, how: Loading) -> Ports | None:
    check_downloaded(found.path)
    parts = None
    if found.kind is Kind.TFJS_LAYERS:
        parts = layers_model(found.document, found.path, follow_links=how.trust)
    elif found.kind is Kind.ARCHITECTURE:
        parts = with_weights_beside(found.document, found.path)
    if isinstance(how.custom_objects, Mapping):  # Live classes stay in this process.
        from prelite.tensorflow.keras_files import to_saved_model
    else:
        to_saved_model = workers.keras_files.to_saved_model
    objects, shapes = how.custom_objects, how.input_shapes
    return to_saved_model(found.path, target, objects, trust=how.trust, shapes=shapes, parts=parts)


def _mended(module: Module, scratch: Path, how: Loading) -> Module:
    meta_graph = module.origin.meta_graph
    tags = tuple(meta_graph.meta_info_def.tags)
    if not module.signatures and meta_graph.object_graph_def.concrete_functions:
        if not how.trust:
            check_harmless(module)
        workers.export.add_signatures(module.origin.folder.absolute(), tags, scratch / "signed")
        module, tags = io.load(scratch / "signed"), ()
    elif not module.signatures and not meta_graph.HasField("object_graph_def"):
        _add_signature(module, how)
        write_saved_model(module, scratch / "signed")
        module = io.load(scratch / "signed", tags=tags, trust=how.trust)
    if restore_originals(module):
        write_saved_model(module, scratch / "mended")
        module = io.load(scratch / "mended", tags=tags)
    return module


def _add_signature(module: Module, how: Loading) -> None:
    """Give a SavedModel with no signature one whose outputs are the fetches.

    Such a TensorFlow 1 graph has training in it too, so its outputs need naming.
    """
    if not how.fetches:
        hint = "name its outputs with --fetch"
        raise PreliteError("the SavedModel has no signature", str(module.origin.folder), hint)
    index = GraphIndex(module)
    outputs = {name.removesuffix(":0"): index.value(name, "fetch") for name in how.fetches}
    needed = ancestors(value.node for value in outputs.values())
    nodes = (node for node in module.graph.body.nodes if node in needed and node.op in PLACEHOLDERS)
    module.signatures[DEFAULT_SIGNATURE] = Signature({n.name: n.output for n in nodes}, outputs)
    declare(module, DEFAULT_SIGNATURE)


def _from_graph(found: Located, scratch: Path, how: Loading) -> Module:
    model, feeds, fetches = found.path, how.feeds, how.fetches
    graph, is_mlir = _read_graph(found, how)
    if feeds or fetches or not is_mlir:
        declared = None if is_mlir else graph.module.signatures.get(DEFAULT_SIGNATURE)
        graph.module.signatures.clear()
        set_endpoints(graph.module, feeds, fetches)
        if declared and declared.outputs and not fetches:
            graph.module.fetches = [*declared.outputs.values()]
        signature, graph = _cut(graph, feeds)
        graph.module.signatures[DEFAULT_SIGNATURE] = Signature(
            _renamed(signature.inputs, declared.inputs if declared else {}),
            _renamed(signature.outputs, declared.outputs if declared and not fetches else {}),
        )
    if not any(signature.outputs for signature in graph.module.signatures.values()):
        hint = "give it a public function with results" if is_mlir else "use --fetch"
        raise PreliteError("the model has no output to convert", str(model), hint)
    package(graph.module, graph.initializers, scratch / "source")
    order = {
        k: Ports(tuple(s.inputs), tuple(s.outputs)) for k, s in graph.module.signatures.items()
    }
    put_in_order(packaged := io.load(scratch / "source"), order)
    return packaged


def _read_graph(found: Located, how: Loading) -> tuple[Graph, bool]:
    """Returns the graph, and whether it was MLIR."""
    path = found.path
    if found.kind is Kind.META_GRAPH:
        return read_meta_graph(path, how.feeds, how.fetches), False
    if found.kind is Kind.TFJS_GRAPH:
        return read_graph_model(found.document, path, follow_links=how.trust), False
    if is_tflite(module := io.load(path)):
        hint = f"make a file of it first: prelite-opt {path.name} -o {path.stem}.tflite"
        raise PreliteError("this is a TFLite model as text", str(path), hint)
    return (to_graph(module), True) if io.is_mlir(module) else (Graph(module), False)


def _renamed(ports: dict[str, Value], declared: Mapping[str, Value]) -> dict[str, Value]:
    """Give the ports that the author has declared their names, and put them first in that order."""
    names = {key: short_name(value) for key, value in declared.items()}
    others = {name: value for name, value in ports.items() if name not in names.values()}
    if not others.keys().isdisjoint(names):
        return ports
    return {key: ports[name] for key, name in names.items() if name in ports} | others


def _cut(graph: Graph, feeds: Sequence[str]) -> tuple[Signature, Graph]:
    """Keep only what the fetches need. Each port of the signature has its node's name."""
    module = graph.module
    inputs = _cut_at_feeds(module)
    ends = [[end] if isinstance(end, Value) else end.outputs for end in module.fetches]
    outputs = {
        short_name(value): inputs.get(short_name(value), value)
        for values in ends
        for value in values
        if value.node.op not in PLACEHOLDERS or len(ends) == 1
    }
    needed = ancestors(value.node for value in outputs.values())
    initializers = [each for each in graph.initializers if _is_useful(each, needed)]
    needed |= ancestors(initializers)
    for node in module.graph.body.nodes:
        if node in needed and node.op in VARIABLES and node.name not in module.variables:
            raise PreliteError(
                f"a GraphDef does not hold the value of its variable '{node.name}'",
                hint="convert the SavedModel, or freeze the graph",
            )
    asked = {name.removesuffix(":0") for name in feeds}
    inputs = {name: v for name, v in inputs.items() if v.node in needed or name in asked}
    needed.update(value.node for value in inputs.values())
    nodes = module.graph.body.nodes = [node for node in module.graph.body.nodes if node in needed]
    module.variables = {
        n.name: module.variables[n.name] for n in nodes if n.name in module.variables
    }
    return Signature(inputs, outputs), Graph(module, initializers)


def _is_useful(initializer: Node, needed: set[Node]) -> bool:
    """Whether the initializer does anything but fill tables that nothing reads."""
    tables = [node for node in ancestors([initializer]) if "HashTable" in node.op]
    shared = {node.attrs.get("shared_name") for node in needed} - {None, ""} if tables else set()
    return not tables or any(t in needed or t.attrs.get("shared_name") in shared for t in tables)


def _cut_at_feeds(module: Module) -> dict[str, Value]:
    inputs = {}
    with Rewriter(module, module.graph) as rewriter:
        for value in module.feeds:
            name, node = short_name(value), value.node
            if node.op not in PLACEHOLDERS:
                shape = node.attrs.get("shape") if node.op == "PlaceholderWithDefault" else None
                type = value.type.with_shape(
                    shape.shape if shape else declared_shapes(node)[value.index]
                )
                attrs = Attributes({"shape": ShapeAttr(type.shape)})
                node = Node("Placeholder", rewriter.names.fresh(node.name), (), [type], attrs)
                module.graph.body.nodes.append(node)
                rewriter.redirect(value, node.output)
            inputs[name] = node.output
    return inputs
