"""Which entry of the checkpoint each variable is restored from."""

from collections.abc import Collection, Iterable, Iterator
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
    prefix, variables = _prefix(folder), {}
    for handle, key in _restored(module, restore):
        node = handle.node
        dtype, shape = node.attrs.get("dtype"), node.attrs.get("shape")
        if node.op in VARIABLES and isinstance(dtype, DType) and isinstance(shape, ShapeAttr):
            variables[node.name] = Tensor(dtype, shape.shape, partial(_read, prefix, key))
    if variables:
        check_variables(folder)
    return variables


def saved_table(module: Module, handles: Collection[Node]) -> Iterator[list[Array | None]]:
    """The keys and the values that the saver restores into a table, if it has any for it."""
    saver = module.origin.meta_graph.saver_def
    restores = [node for node in module.graph.body.nodes if node.name == saver.restore_op_name]
    for handle, node in _restoring_nodes(module, restores, ("LookupTableImportV2",)):
        if handle.node in handles:
            check_variables(folder := module.origin.folder)
            keys = (_checkpoint_key(module, value) for value in node.inputs[1:])
            yield [None if key is None else _read(_prefix(folder), key) for key in keys]


def _prefix(folder: Path) -> Path:
    return folder.absolute() / "variables" / "variables"


def _read(prefix: Path, key: str) -> Array:
    return checkpoints.read(str(prefix), key)


def _restored(module: Module, restore: Node) -> Iterator[tuple[Value, str]]:
    for handle, node in _restoring_nodes(module, [restore], ("AssignVariableOp", "Assign")):
        if len(node.inputs) == 2 and (key := _checkpoint_key(module, node.inputs[1])) is not None:
            yield handle, key


def _restoring_nodes(
    module: Module, restores: Iterable[Node], ops: Collection[str]
) -> Iterator[tuple[Value, Node]]:
    """The saver's nodes with these ops, each with the graph's handle that it writes to."""
    for node in ancestors(restores):
        if callee := module.functions.get(callee_name(node) or ""):
            outer = dict(zip(callee.arguments, node.inputs, strict=False))
            for inner in callee.body.nodes:
                if inner.op in ops and inner.inputs and inner.inputs[0] in outer:
                    yield outer[inner.inputs[0]], inner
        elif node.op in ops and node.inputs:
            yield node.inputs[0], node


def _checkpoint_key(module: Module, value: Value) -> str | None:
    """The entry that this value is read from, if it is read whole."""
    restored = source_of(value, module)
    if restored.node.op != "RestoreV2" or len(restored.node.inputs) != 3:
        return None
    keys, slices = (constant_of(each, module) for each in restored.node.inputs[1:])
    if keys is None or slices is None or not restored.index < keys.size == slices.size:
        return None
    return (
        None
        if slices.flat[restored.index]
        else str(keys.flat[restored.index].decode(errors="replace"))
    )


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
