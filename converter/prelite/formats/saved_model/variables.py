"""Which entry of the checkpoint each variable is restored from."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from prelite.formats.recognition import check_variables
from prelite.workers.tensorflow import checkpoints
from prelite_passes.analysis.constants import constant_of, source_of
from prelite_passes.analysis.flow import Readers, live_nodes
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, DType, Module, Node, ShapeAttr, Tensor, Value
from prelite_passes.ir.calls import callee_name
from prelite_passes.ir.opcodes import IDENTITIES, VARIABLES
from prelite_passes.ir.traversal import ancestors


def saved_variables(module: Module, restore: Node, folder: Path) -> dict[str, Tensor]:
    """A variable that the saver restores in any other way than whole is left out."""
    prefix = folder.absolute() / "variables" / "variables"
    variables = {}
    for handle, key in _restored(module, restore):
        node = handle.node
        dtype, shape = node.attrs.get("dtype"), node.attrs.get("shape")
        if node.op in VARIABLES and isinstance(dtype, DType) and isinstance(shape, ShapeAttr):
            variables[node.name] = Tensor(dtype, shape.shape, partial(_read, prefix, key))
    if variables:
        check_variables(folder)
    return variables


def _read(prefix: Path, key: str) -> Array:
    return checkpoints.read(str(prefix), key)


def _restored(module: Module, restore: Node) -> Iterator[tuple[Value, str]]:
    for node in ancestors([restore]):
        if callee := module.functions.get(callee_name(node) or ""):
            outer = dict(zip(callee.arguments, node.inputs, strict=False))
            for inner in callee.body.nodes:
                if (found := _assignment(module, inner)) and found[0] in outer:
                    yield outer[found[0]], found[1]
        elif found := _assignment(module, node):
            yield found


def _assignment(module: Module, node: Node) -> tuple[Value, str] | None:
    if node.op not in ("AssignVariableOp", "Assign") or len(node.inputs) != 2:
        return None
    restored = source_of(node.inputs[1], module)
    if restored.node.op != "RestoreV2" or len(restored.node.inputs) != 3:
        return None
    keys, slices = (constant_of(value, module) for value in restored.node.inputs[1:])
    if keys is None or slices is None or not restored.index < keys.size == slices.size:
        return None
    if slices.flat[restored.index]:
        return None
    return node.inputs[0], keys.flat[restored.index].decode(errors="replace")


def restore_originals(module: Module) -> bool:
    """Mend what `tf.saved_model.save` makes of Keras 3. Returns whether there was anything to mend.

    It saves a copy of each variable, and the graph's saver restores only the copy.
    """
    originals = {}
    for node in module.graph.body.nodes:
        if node.op == "AssignVariableOp" and (read := node.inputs[1].node).op == "ReadVariableOp":
            copy, original = node.inputs[0], read.inputs[0]
            is_saved = copy.node.name in module.variables
            if is_saved and original.node.op == "VarHandleOp" and node in module.housekeeping:
                originals[copy] = original
    originals = {k: v for k, v in originals.items() if v.node.name not in module.variables}
    for node in (each for each in module.housekeeping if callee_name(each)):
        node.inputs = [originals.get(value, value) for value in node.inputs]
    return bool(originals)


def check_initialized(module: Module, setters: Iterable[Node]) -> None:
    """Refuse a variable that is read, and that neither `setters` nor a signature gives a value."""
    reached = ancestors(setters)
    shared = {node.attrs.get("shared_name") for node in reached} - {None, ""}
    readers = Readers(module)
    for node in live_nodes(module, module.graph):
        is_unset = node not in reached and node.attrs.get("shared_name") not in shared
        if node.op in VARIABLES and is_unset:
            uses = readers.of(module.graph, node.output, IDENTITIES)
            if not any(use is None or "Assign" in use[0].op for use in uses):
                raise PreliteError(
                    f"the SavedModel holds no value for its variable '{node.name}'",
                    hint="export it again, with every variable tracked",
                )
