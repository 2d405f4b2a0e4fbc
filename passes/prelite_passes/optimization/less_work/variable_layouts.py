"""Storing a variable in the layout that its readers transpose it to, such as a cache by head.

Nothing outside the file sees a variable. So each read and each write may get a TRANSPOSE, and those
then cancel with the ones that were there.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prelite_passes.analysis.inference import analyze
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.ir import Module, Node, Type, Value
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import is_static
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import LEAST_GAIN, Editor
from prelite_passes.optimization.fast_kernels import transposes
from prelite_passes.optimization.fast_kernels.regions import regions
from prelite_passes.optimization.fast_kernels.transposes import Order, Region, inverse, order_of
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.pipeline import Context
from prelite_passes.targets import Target

_HANDLE, _READ, _ASSIGN = "tfl.var_handle", "tfl.read_variable", "tfl.assign_variable"


@dataclass(eq=False)
class _Group:
    """Variables that share ops, such as the mask of an update, and so move together."""

    names: set[str]
    regions: list[Region]


@rewrites_graph(
    because="a cache that is stored heads first needs a TRANSPOSE only of its new rows, "
    "and nothing outside the file sees a variable"
)
def transposed_variables(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    if not {_READ, "tfl.transpose"} <= {node.op for node in opcodes.all_operators(module)}:
        return 0
    analysis = analyze(module, context)
    editors = [Editor(function, analysis, target, budget) for function in module.functions]
    orders: dict[str, Order] = {}
    fixed = _fixed_variables(editors)
    for group in _groups(module, editors):
        if fixed.isdisjoint(group.names) and (order := _best_order(group.regions)):
            orders |= dict.fromkeys(group.names, order)
    if orders:
        for editor in editors:
            if any(_variable_of(node) in orders for node in editor.nodes):
                _transpose_accesses(editor, orders)
        transposes.cancelled_transposes.function(module, context, target, budget)
    return len(orders)


def _variable_of(node: Node) -> str | None:
    """Return the name of the variable that the node reads or writes, or None.

    The handle must come from a VAR_HANDLE in the node's own function.
    """
    handle = node.inputs[0].node if node.op in (_READ, _ASSIGN) else node
    return _name_of(handle) if handle is not node and handle.op == _HANDLE else None


def _name_of(handle: Node) -> str:
    return str(handle.attrs.get("shared_name") or "")


def _fixed_variables(editors: Sequence[Editor]) -> set[str]:
    """Return the variables that must keep their layout.

    Their handle is passed on, or their contents have no single static type.
    """
    fixed, types = set[str](), dict[str, Type]()
    for editor in editors:
        for handle in (node for node in editor.nodes if node.op == _HANDLE):
            name, readers = _name_of(handle), editor.uses.readers(handle.output)
            is_passed_on = editor.uses.is_returned(handle.output) or is_guarded(editor.function)
            if is_passed_on or any(_variable_of(node) != name for node in readers):
                fixed.add(name)
                continue
            for node in readers:
                type = (node.output if node.op == _READ else node.inputs[1]).type
                has_one_scale = not type.quantization or type.quantization.is_per_tensor
                if not (
                    is_static(type.shape) and has_one_scale and types.setdefault(name, type) == type
                ):
                    fixed.add(name)
    return fixed


def _groups(module: Module, editors: Sequence[Editor]) -> list[_Group]:
    """Group the variables that must change their layout together.

    Reads and writes count among the ops that work in any layout. Functions that run only once are
    ignored, as their cost does not matter.
    """
    calls = (node for node in opcodes.all_operators(module) if node.op == opcodes.CALL_ONCE)
    starts = {function for node in calls for function in opcodes.subgraphs_of(module, node)}
    groups: list[_Group] = []
    for editor in (each for each in editors if each.function not in starts):
        links = {node: data for node in editor.nodes if (data := transposes.data_operands(node))}
        for node in (each for each in editor.nodes if _variable_of(each) is not None):
            links[node] = [each for each in node.inputs[1:] if not tensors.is_constant(each)]
        for members in regions(editor, links):
            if names := {name for name in map(_variable_of, members) if name is not None}:
                new = _Group(names, [Region(editor, {node: links[node] for node in members})])
                for old in [each for each in groups if each.names & names]:
                    groups.remove(old)
                    new.names, new.regions = old.names | new.names, old.regions + new.regions
                groups.append(new)
    return groups


def _best_order(own: Sequence[Region]) -> Order:
    gains = Counter[Order]()
    for order in dict.fromkeys(order for region in own for order in region.orders()):
        if all(region.allows(order) for region in own):
            gains[order] = sum(region.gain(order) for region in own)
    return next((order for order, gain in gains.most_common(1) if gain >= LEAST_GAIN), ())


def _transpose_accesses(editor: Editor, orders: dict[str, Order]) -> None:
    function, nodes = editor.function, list[Node]()
    names = Names(node.name for node in function.body.nodes)
    replaced: dict[Value, Value] = {}

    def transposed(value: Value, order: Order) -> Value:
        name, shape = names.fresh(f"{value.node.name}/transposed"), tensors.default_shape(value)
        if (array := tensors.stored_array(value)) is not None:
            result = tensors.new_constant(
                name, array.transpose(order).copy(), value.type.quantization
            )
        elif order_of(value.node) == inverse(order):
            return value.node.inputs[0]
        else:
            axes = tensors.new_constant(f"{name}/order", np.array(order, np.int32))
            type = value.type.with_shape(tuple(shape[axis] for axis in order))
            result = tensors.new_operator("tfl.transpose", name, [value, axes], type)
            nodes.append(axes.node)
        nodes.append(result.node)
        return result

    for node in function.body.nodes:
        node.inputs = [replaced.get(each, each) for each in node.inputs]
        order = orders.get(name, ()) if (name := _variable_of(node)) is not None else ()
        if order and node.op == _ASSIGN:
            node.inputs[1] = transposed(node.inputs[1], order)
        nodes.append(node)
        if order and node.op == _READ:
            value, shape = node.output, tensors.default_shape(node.output)
            value.type = value.type.with_shape(tuple(shape[axis] for axis in order))
            replaced[value] = transposed(value, inverse(order))
            readers = editor.uses.readers(value)
            replaced |= {each.output: value for each in readers if order_of(each) == order}
    function.body.nodes = nodes
    function.body.results[:] = [replaced.get(each, each) for each in function.body.results]
    editor.finish()
