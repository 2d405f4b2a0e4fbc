"""Which entry of the checkpoint each variable is restored from."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from prelite.formats.recognition import check_variables
from prelite.workers.tensorflow import checkpoints
from prelite_passes.analysis.constants import constant_of, source_of
from prelite_passes.ir import Array, DType, Module, Node, ShapeAttr, Tensor, Value
from prelite_passes.ir.calls import callee_name
from prelite_passes.ir.opcodes import VARIABLES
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
