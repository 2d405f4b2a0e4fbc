"""Reading a TensorFlow 1 `.meta` graph and its checkpoint into the IR."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prelite.common.files import read_file
from prelite.formats import recognition
from prelite.formats.checkpoint_files import CheckpointFiles, checkpoint_files
from prelite.formats.endpoints import GraphIndex
from prelite.formats.graphdef.encoding import parse_binary, parse_text
from prelite.formats.graphdef.reader import read_graph
from prelite.formats.json_files import located_in
from prelite.formats.likely_outputs import likely_outputs
from prelite.formats.mlir.to_graph import Graph
from prelite.formats.saved_model.variables import Entry, entry_of, restored_variables
from prelite.workers.tensorflow import checkpoints
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, DType, Module, Node, NodeList, Shape, Tensor
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import VARIABLES
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import shape_text, shapes_compatible


def read_meta_graph(path: Path, feeds: Sequence[str], fetches: Sequence[str]) -> Graph:
    """Read a `.meta` graph with its weights.

    The graph's own saver tells where each value is stored, and is never run.
    """
    files = checkpoint_files(path)
    with located_in(files.meta_graph):
        meta_graph = _parse(files.meta_graph)
        index = GraphIndex(module := read_graph(meta_graph.graph_def))
        if not (saver := meta_graph.saver_def.restore_op_name):
            message = "the graph has no saver, which would tell where its weights are stored"
            raise PreliteError(message, hint="write it with tf.compat.v1.train.Saver.save")
        restore = index.node(saver, "the saver's op")
        for node, dtype, shape, entry in restored_variables(module, restore):
            module.variables[node.name] = Tensor(
                dtype, shape, partial(_read, files, entry, dtype, shape)
            )
        if not fetches:
            names = ", ".join(likely_outputs(module)[:5])
            hint = "name its outputs with --fetch" + f", such as {names}" * bool(names)
            raise PreliteError("a training graph does not say what its outputs are", hint=hint)
        _check_restored(module, index, feeds, fetches)
        tables = meta_graph.collection_def["table_initializer"].node_list.value
        initializers = [index.node(name, "the initializer") for name in tables]
        return Graph(module, [*initializers, *_saved_tables(module, restore, files)])


def _parse(file: Path) -> Any:
    recognition.check_downloaded(file)
    recognition.check_protobuf_size(file)
    parse = parse_text if recognition.is_text_meta_graph(file) else parse_binary
    meta_graph = parse("MetaGraphDef", read_file(file), str(file))
    for node in (each for each in meta_graph.graph_def.node if each.op == "Variable"):
        node.op = "VariableV2"  # TensorFlow's converter freezes only this successor.
    return meta_graph


def _read(files: CheckpointFiles, entry: Entry, dtype: DType, shape: Shape) -> Array:
    array = checkpoints.restore(files.meta_graph.parent, files.stem, *entry, dtype.base.code)
    if not shapes_compatible(shape, array.shape):
        shapes = (
            f"{shape_text(array.shape)} in the checkpoint, and {shape_text(shape)} in the graph"
        )
        raise PreliteError(f"'{entry[0]}' is {shapes}", str(files.meta_graph))
    return array


def _check_restored(
    module: Module, index: GraphIndex, feeds: Sequence[str], fetches: Sequence[str]
) -> None:
    fed = {index.value(name, "feed") for name in feeds}
    needed = ancestors(
        (index.node(name, "fetch") for name in fetches),
        lambda node: [*(value.node for value in node.inputs if value not in fed), *node.controls],
    )
    for node in module.graph.body.nodes:
        if node in needed and node.op in VARIABLES and node.name not in module.variables:
            message = f"the saver does not restore the variable '{node.name}'"
            raise PreliteError(message, hint=_feed_hint(node, needed))


def _feed_hint(variable: Node, needed: set[Node]) -> str:
    """A resource variable gives a handle and not a value, so the nodes that read it are fed."""
    sources = [variable]
    if variable.op == "VarHandleOp":
        sources = [node for node in needed if variable.output in node.inputs]
        if any(node.op != "ReadVariableOp" for node in sources):
            return ""
    return "make it an input with " + " ".join(sorted(f"--feed {node.name}" for node in sources))


def _saved_tables(module: Module, restore: Node, files: CheckpointFiles) -> list[Node]:
    """The saver's nodes that fill mutable tables, now with constants for what they read."""
    nodes, restoring = module.graph.body.nodes, ancestors([restore])
    made = NodeList(Names(node.name for node in nodes), "restored")
    imports = [n for n in nodes if n in restoring and n.op.startswith("LookupTableImport")]
    for node in imports:
        for position, value in enumerate(node.inputs):
            if (entry := entry_of(value, module)) and isinstance(dtype := value.type.dtype, DType):
                node.inputs[position] = made.constant(Tensor.of(_read(files, entry, dtype, None)))
    nodes += made.nodes
    return imports
