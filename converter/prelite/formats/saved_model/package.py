"""Making a SavedModel of a graph that did not come as one."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from prelite.formats import schema
from prelite.formats.saved_model.reader import INIT_SIGNATURE, SavedModelOrigin
from prelite.formats.saved_model.serving import declare
from prelite.formats.saved_model.writer import write_saved_model
from prelite.workers.tensorflow import checkpoints
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Node, NodeList, Type, Value
from prelite_passes.ir.names import Names


def package(module: Module, initializers: Sequence[Node], target: Path) -> None:
    """Write `module`, adding to its graph the nodes that restore and initialize it."""
    proto = schema.message("SavedModel")(saved_model_schema_version=1)
    meta_graph = proto.meta_graphs.add()
    meta_graph.meta_info_def.tags.append("serve")
    for name in module.signatures:
        declare(replace(module, origin=SavedModelOrigin(target, proto, meta_graph)), name)
    nodes = module.graph.body.nodes
    made = NodeList(Names(node.name for node in nodes), "saver")
    if initializers:
        (start := made.node("NoOp", (), ())).wait_for(initializers)
        meta_graph.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name = start.name
    with tempfile.TemporaryDirectory(prefix="prelite-") as folder:
        if module.variables:
            prefix, restore = _restore(module, made, Path(folder))
            saver = meta_graph.saver_def
            saver.filename_tensor_name = saver.save_tensor_name = f"{prefix.name}:0"
            saver.restore_op_name, saver.version = restore.name, saver.V2
        nodes += made.nodes
        origin = SavedModelOrigin(Path(folder), proto, meta_graph)
        write_saved_model(replace(module, origin=origin), target)


def _restore(module: Module, made: NodeList, folder: Path) -> tuple[Node, Node]:
    """Write the checkpoint. Returns the node for its path, and the one that reads it back."""
    arrays = {name: tensor.array for name, tensor in module.variables.items()}
    if unreadable := [name for name, array in arrays.items() if array is None]:
        raise PreliteError(f"cannot store the variable '{unreadable[0]}': its type is unsupported")
    checkpoints.write(str(folder / "variables" / "variables"), arrays)
    prefix = made.constant(np.array(b"", object))
    keys = np.array([name.encode() for name in arrays], object)
    types = [Type(tensor.dtype) for tensor in module.variables.values()]
    slices = np.full(len(keys), b"", object)
    values = made.node("RestoreV2", [prefix, *map(made.constant, (keys, slices))], types)
    handles = {node.name: node for node in module.graph.body.nodes}
    assignments = [
        _assignment(made, handles[name].output, value)
        for name, value in zip(arrays, values.outputs, strict=True)
    ]
    (restore := made.node("NoOp", (), ())).wait_for(assignments)
    return prefix.node, restore


def _assignment(made: NodeList, variable: Value, value: Value) -> Node:
    if variable.node.op == "VarHandleOp":
        return made.node("AssignVariableOp", [variable, value], ())
    return made.node("Assign", [variable, value], [variable.type], validate_shape=False)
