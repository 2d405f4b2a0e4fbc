"""Which entry of the checkpoint each variable is restored from."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from prelite.formats.recognition import check_variables
from prelite.workers.tensorflow import checkpoints
from prelite_passes.analysis.constants import constant_of, source_of
from prelite_passes.analysis.flow import Readers, live_nodes
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, DType, Module, Node, Shape, ShapeAttr, Tensor, Value
from prelite_passes.ir.calls import callee_name
from prelite_passes.ir.opcodes import IDENTITIES, VARIABLES
from prelite_passes.ir.traversal import ancestors

Entry = tuple[str, str]
"""A key of the checkpoint, and the slice of its tensor, which is empty for the whole."""


def saved_variables(module: Module, restore: Node, folder: Path) -> dict[str, Tensor]:
    """Return the saved variables by name, each of which is read on demand.

    A variable that the saver restores in any other way than whole is left out.
    """
    variables = {
        node.name: Tensor(dtype, shape, partial(_read, _prefix(folder), key))
        for node, dtype, shape, (key, part) in restored_variables(module, restore)
        if not part
    }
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


def restored_variables(module: Module, restore: Node) -> Iterator[tuple[Node, DType, Shape, Entry]]:
    """Each variable that a saver assigns to, with its type and with what it is given."""
    for handle, node in _restoring_nodes(module, [restore], ("AssignVariableOp", "Assign")):
        variable = handle.node
        entry = entry_of(node.inputs[1], module) if len(node.inputs) == 2 else None
        dtype, shape = variable.attrs.get("dtype"), variable.attrs.get("shape")
        is_variable = variable.op in VARIABLES
        if entry and is_variable and isinstance(dtype, DType) and isinstance(shape, ShapeAttr):
            yield variable, dtype, shape.shape, entry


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
    entry = entry_of(value, module)
    return entry[0] if entry and not entry[1] else None


def entry_of(value: Value, module: Module) -> Entry | None:
    """The entry that a saver reads as this value."""
    restored = source_of(value, module)
    if restored.node.op not in ("RestoreV2", "RestoreSlice") or len(restored.node.inputs) != 3:
        return None
    keys, slices = (constant_of(each, module) for each in restored.node.inputs[1:])
    if keys is None or slices is None or not restored.index < keys.size == slices.size:
        return None
    key, part = keys.flat[restored.index], slices.flat[restored.index]
    if not isinstance(key, bytes) or not isinstance(part, bytes):
        return None
    return key.decode(errors="replace"), part.decode(errors="replace")


def restore_originals(module: Module) -> bool:
    """Make the saver of a Keras 3 model restore the original variables, not their copies.

    `tf.saved_model.save` saves a copy of each variable, and the graph's saver restores only the
    copy. Returns whether there was anything to repair.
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
