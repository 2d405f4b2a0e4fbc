"""Every kind of model that `convert` takes, as a SavedModel."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from prelite.formats import io
from prelite.formats.endpoints import set_endpoints
from prelite.formats.graphdef.writer import short_name
from prelite.formats.mlir.to_graph import DEFAULT_SIGNATURE, Graph, to_graph
from prelite.formats.recognition import check_downloaded
from prelite.formats.saved_model.package import package
from prelite.workers.tensorflow import keras_files
from prelite_passes.analysis.node_facts import declared_shapes
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import Attributes, Module, Node, Rewriter, ShapeAttr, Signature, Value
from prelite_passes.ir.opcodes import PLACEHOLDERS, VARIABLES
from prelite_passes.ir.traversal import ancestors

Model: TypeAlias = str | os.PathLike[str] | object
"""A path, a Keras model, a `tf.Module` or a function. TensorFlow's types are not imported here."""

_KERAS_FILES = (".keras", ".h5", ".hdf5")


def as_saved_model(
    model: Model, scratch: Path, feeds: Sequence[str] = (), fetches: Sequence[str] = ()
) -> Module:
    """Load `model`, by way of a SavedModel in `scratch` if it is none itself."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    is_keras_file = path and path.suffix.lower() in _KERAS_FILES and path.is_file()
    if path and not is_keras_file and io.input_format(path) != io.SAVED_MODEL:
        return _from_graph(path, scratch, feeds, fetches)
    if feeds or fetches:
        raise UsageError("a SavedModel takes no --feed or --fetch", hint="use --signature")
    if path is None:
        # A live object cannot move to the worker, and its owner has imported TensorFlow already.
        from prelite.tensorflow.export import export

        export(model, scratch / "source")
    elif is_keras_file:
        check_downloaded(path)
        keras_files.to_saved_model(path, scratch / "source")
    else:
        return io.load(path)
    return io.load(scratch / "source")


def _from_graph(model: Path, scratch: Path, feeds: Sequence[str], fetches: Sequence[str]) -> Module:
    module = io.load(model)
    graph = to_graph(module) if io.is_mlir(module) else Graph(module)
    if feeds or fetches or not io.is_mlir(module):
        graph.module.signatures.clear()
        set_endpoints(graph.module, feeds, fetches)
        graph.module.signatures[DEFAULT_SIGNATURE] = _signature(graph.module, feeds)
    if not any(signature.outputs for signature in graph.module.signatures.values()):
        hint = "give it a public function with results" if io.is_mlir(module) else "use --fetch"
        raise PreliteError("the model has no output to convert", str(model), hint)
    package(graph.module, graph.initializers, scratch / "source")
    return io.load(scratch / "source")


def _signature(module: Module, feeds: Sequence[str]) -> Signature:
    """From what the fetches need to the fetches, each under its node's name."""
    inputs = _cut_at_feeds(module)
    ends = [[end] if isinstance(end, Value) else end.outputs for end in module.fetches]
    outputs = {
        short_name(value): inputs.get(short_name(value), value)
        for values in ends
        for value in values
        if value.node.op not in PLACEHOLDERS or len(ends) == 1
    }
    needed = ancestors(value.node for value in outputs.values())
    for node in module.graph.body.nodes:
        if node in needed and node.op in VARIABLES and node.name not in module.variables:
            raise PreliteError(
                f"a GraphDef does not hold the value of its variable '{node.name}'",
                hint="convert the SavedModel, or freeze the graph",
            )
    asked = {name.removesuffix(":0") for name in feeds}
    inputs = {name: v for name, v in inputs.items() if v.node in needed or name in asked}
    needed.update(value.node for value in inputs.values())
    module.graph.body.nodes = [
        node for node in module.graph.body.nodes if node in needed or node.name in module.variables
    ]
    return Signature(inputs, outputs)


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
