"""The edges between functions."""

from collections.abc import Iterator, Mapping
from typing import Any

from prelite_passes.errors import PreliteError
from prelite_passes.ir.attributes import Attributes, FunctionRef, function_names
from prelite_passes.ir.definitions import OpDefinition, OpRegistry, Port
from prelite_passes.ir.graph import Node
from prelite_passes.ir.module import Function, Module
from prelite_passes.ir.opcodes import CALLS, CASES, CONTROL_FLOW, DIRECT_CALL, IFS
from prelite_passes.ir.traversal import walk
from prelite_passes.ir.types import types_compatible


def callee_name(node: Node) -> str | None:
    """Return the name of the function that `node` calls, or None if it is not a call."""
    if node.op in CALLS and isinstance(target := node.attrs.get("f"), FunctionRef):
        return target.name
    return None


def runs_functions(node: Node) -> bool:
    """Whether the node is a call, a branch or a loop."""
    return node.op in CALLS or node.op in CONTROL_FLOW


def resolve(module: Module, caller: Function, node: Node, target: Any) -> Function:
    """Return the function that an attribute of `node` names, or raise if there is none."""
    if not isinstance(target, FunctionRef):
        raise PreliteError(f"this {node.op} names no function", caller.where(node))
    if (function := module.functions.get(target.name)) is None:
        raise PreliteError(f"undefined function '{target.name}'", caller.where(node))
    return function


def definition_of(module: Module, node: Node, ops: OpRegistry) -> OpDefinition | None:
    """Return the op's definition. A direct call gets one whose outputs are its callee's results."""
    if node.op != DIRECT_CALL:
        return ops.get(node.op)
    if (callee := module.functions.get(node.attrs["f"].name)) is None:
        return None
    outputs = [Port(result.name, result.type) for result in callee.results]
    return OpDefinition((), outputs, callee.defaults, is_stateful=True)


def retarget(node: Node, name: str, key: str = "f") -> None:
    node.attrs[key] = FunctionRef(name, node.attrs[key].attrs)


def bindings(call: Node) -> Mapping[str, Any]:
    """Return the values that a call binds to its callee's placeholders."""
    own: Mapping[str, Any] = call.attrs["f"].attrs
    return {**call.attrs.without("f"), **own} if call.op == DIRECT_CALL else own


def branches(node: Node) -> tuple[Any, ...]:
    """Return the branches of a Case, or those of an If with the then branch first."""
    if node.op in IFS:
        return node.attrs.get("then_branch"), node.attrs.get("else_branch")
    return tuple(node.attrs.get("branches", ())) if node.op in CASES else ()


def named_functions(attrs: Attributes) -> list[str]:
    return [name for key in attrs.function_keys() for name in function_names(attrs[key])]


def references(function: Function) -> Iterator[tuple[Node, str]]:
    """Yield each node of this function that names a function, together with that name."""
    for node in walk(function):
        for name in named_functions(node.attrs):
            yield node, name


def check_call(caller: Function, call: Node, callee: Function) -> None:
    """Raise unless the call's operands and results fit its callee."""
    for kind, values, declared in (
        ("argument", call.inputs, [value.type for value in callee.arguments]),
        ("result", call.outputs, [result.type for result in callee.results]),
    ):
        if any(type.is_list for type in declared):
            continue
        if len(values) != len(declared):
            raise PreliteError(
                f"the call has {len(values)} {kind}{'' if len(values) == 1 else 's'}, "
                f"but '{callee.name}' has {len(declared)}",
                caller.where(call),
            )
        for position, (value, type) in enumerate(zip(values, declared, strict=True)):
            if not types_compatible(value.type, type):
                raise PreliteError(
                    f"{kind} {position} of the call is {value.type}, "
                    f"but that of '{callee.name}' is {type}",
                    caller.where(call),
                )


class CallGraph:
    """A snapshot of which function names which."""

    def __init__(self, module: Module) -> None:
        self.callees = {
            function.name: [name for _, name in references(function) if name in module.functions]
            for function in module.all_functions()
        }
        self.bottom_up: list[str] = []
        """Every function's name. Callees come before their callers, unless they are recursive."""
        self.recursive: set[str] = set()
        self._find_components()

    def _find_components(self) -> None:
        # Tarjan's algorithm, with the call stack made explicit.
        number: dict[str, int] = {}
        lowest: dict[str, int] = {}
        open_names: list[str] = []
        for root in self.callees:
            stack = [] if root in number else [(root, iter(self.callees[root]), 0)]
            while stack:
                name, callees, start = stack[-1]
                if name not in number:
                    number[name] = lowest[name] = len(number)
                    open_names.append(name)
                if (callee := next((c for c in callees if c not in number), None)) is not None:
                    stack.append((callee, iter(self.callees[callee]), len(open_names)))
                    continue
                stack.pop()
                lowest[name] = min(lowest[c] for c in (name, *self.callees[name]) if c in lowest)
                if lowest[name] == number[name]:
                    component = open_names[start:]
                    del open_names[start:]
                    for member in component:
                        del lowest[member]
                    self.bottom_up += component
                    if len(component) > 1 or name in self.callees[name]:
                        self.recursive.update(component)
