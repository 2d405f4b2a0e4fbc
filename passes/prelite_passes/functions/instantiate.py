"""Binding a function's placeholders, such as `$T`, to the values that a call gives them."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from prelite_passes.analysis.interfaces import implemented_api
from prelite_passes.errors import PreliteError
from prelite_passes.ir import (
    AttrRef,
    Function,
    FunctionRef,
    Module,
    Node,
    Result,
    Type,
    Value,
    walk,
)
from prelite_passes.ir.calls import bindings, definition_of
from prelite_passes.ir.clone import clone_function
from prelite_passes.ir.definitions import OpRegistry, Port
from prelite_passes.ir.graph import argument
from prelite_passes.ir.module import Library
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import CALLS


class Instantiator:
    """Makes instances of functions that have placeholders.

    Calls that bind the same values get the same instance, which is not in any library.
    """

    def __init__(self, module: Module, ops: OpRegistry) -> None:
        self._module = module
        self._ops = ops
        self.placeholders = cache(_placeholders)
        self._instances: dict[tuple[Function, str], Function] = {}

    def instance(self, function: Function, given: Mapping[str, Any], where: str) -> Function:
        """Return the function with its placeholders bound, or itself if it has none."""
        if not (names := self.placeholders(function)):
            return function
        values = {name: given.get(name, function.defaults.get(name)) for name in names}
        for name, value in values.items():
            if value is None:
                raise PreliteError(f"the call does not bind ${name} of '{function.name}'", where)
        if (key := (function, repr(values))) not in self._instances:
            self._instances[key] = _Binder(self._module, self._ops, values, where).bind(function)
        return self._instances[key]

    def is_open(self, function: Function, given: Mapping[str, Any]) -> bool:
        """Whether the call binds a placeholder to one of its own caller's placeholders."""
        return any(any(_references(given.get(name))) for name in self.placeholders(function))


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, AttrRef):
        yield value.name
    elif isinstance(value, FunctionRef):
        yield from _references(tuple(value.attrs.values()))
    elif isinstance(value, tuple):
        for inner in value:
            yield from _references(inner)


def _placeholders(function: Function) -> list[str]:
    types = [*(each.type for each in function.arguments), *(each.type for each in function.results)]
    names = {name for type in types for name in (type.number_attr, type.type_list_attr) if name}
    names.update(_references(tuple(type.dtype for type in types)))
    for node in walk(function):
        names.update(_references(tuple(node.attrs.values())))
    return sorted(names)


class _Binder:
    def __init__(self, module: Module, ops: OpRegistry, values: dict[str, Any], where: str) -> None:
        self._module = module
        self._ops = ops
        self._values = values
        self._where = where
        self._expansions: dict[Value, list[Value]] = {}
        """What each value stands for, now that the lengths of lists are known."""

    def bind(self, template: Function) -> Function:
        function = clone_function(template, template.name)
        function.origin, function.defaults = None, {}
        body = function.body
        names = Names(node.name for node in (*body.nodes, *(v.node for v in body.arguments)))
        body.arguments = [new for old in body.arguments for new in self._argument(old, names)]
        for node in body.nodes:
            self._bind_node(node)
        for node in body.nodes:
            node.inputs = self._expanded(node.inputs)
        body.results = self._expanded(body.results)
        names = Names(result.name for result in function.results)
        function.results = [
            Result(names.fresh(result.name) if position else result.name, type)
            for result in function.results
            for position, type in enumerate(self._types(result.type))
        ]
        if len(function.results) != len(body.results):
            message = f"with these attributes, '{template.name}' does not return what it declares"
            raise PreliteError(message, self._where)
        return function

    def _bound(self, value: Any) -> Any:
        if isinstance(value, AttrRef):
            return self._values[value.name]
        if isinstance(value, FunctionRef):
            return FunctionRef(value.name, {k: self._bound(v) for k, v in value.attrs.items()})
        return tuple(map(self._bound, value)) if isinstance(value, tuple) else value

    def _types(self, type: Type) -> list[Type]:
        types = Port("", type).expand(self._values, {})
        if types is None or any(each.dtype is None for each in types):
            raise PreliteError(f"the call binds {type} to a value of the wrong kind", self._where)
        return types if type.is_list else [types[0].with_shape(type.shape)]

    def _argument(self, old: Value, names: Names) -> list[Value]:
        if not old.type.is_list:
            (old.type,) = self._types(old.type)
            return [old]
        new = [argument(names.fresh(old.node.name), type) for type in self._types(old.type)]
        for value in old.node.outputs:
            self._expansions[value] = _pick(new, value.port or "")
        return new

    def _bind_node(self, node: Node) -> None:
        for key, value in list(node.attrs.items()):
            if any(_references(value)):
                node.attrs[key] = self._bound(value)
        for value in node.outputs:
            if isinstance(value.type.dtype, AttrRef):
                value.type = Type(self._bound(value.type.dtype))
        is_unsized = not node.outputs or any(value.port is not None for value in node.outputs)
        definition = definition_of(self._module, node, self._ops) if is_unsized else None
        if definition is None or (types := definition.output_types(node.attrs)) is None:
            return
        old, node.outputs = node.outputs, [Value(node, i, type) for i, type in enumerate(types)]
        for value in old:
            output, _, position = (value.port or "").partition(":")
            indices = definition.output_range(output, node.attrs) or range(0)
            self._expansions[value] = _pick([node.outputs[index] for index in indices], position)

    def _expanded(self, values: list[Value]) -> list[Value]:
        return [new for value in values for new in self._expansions.get(value, [value])]


def _pick(values: list[Value], position: str) -> list[Value]:
    """Return a list of the element at a position, or the whole list if no position is given."""
    return values[int(position) :][:1] if position.isdecimal() else values


def bind_templates(module: Module, ops: OpRegistry) -> None:
    """Replace each function that has placeholders with its instances, since MLIR has none.

    A template's first instance takes its name. One that nothing binds is dropped.
    """
    instantiator = Instantiator(module, ops)
    templates = {each.name: each for each in module.functions if instantiator.placeholders(each)}
    names: dict[Function, str] = {}
    pending = [each for each in module.all_functions() if each.name not in templates]

    def bound(name: str, given: Mapping[str, Any], where: str) -> str:
        instance = instantiator.instance(templates[name], given, where)
        if instance not in names:
            names[instance] = module.functions.fresh_name(name) if name in names.values() else name
            pending.append(instance)
            interface = implemented_api(instance)
            for twin in (each for each in templates.values() if implemented_api(each) == interface):
                if interface:
                    bound(twin.name, given, where)
        return names[instance]

    for function in pending if templates else ():
        for node in walk(function):
            for key in node.attrs.function_keys():
                target = node.attrs[key]
                if isinstance(target, FunctionRef) and target.name in templates:
                    given = bindings(node) if node.op in CALLS else target.attrs
                    node.attrs[key] = FunctionRef(bound(target.name, given, function.where(node)))
    for instance, name in names.items():
        instance.name = name
    instances = {instance.name: instance for instance in names}
    kept = [instances.pop(each.name, each) for each in module.functions]
    unbound = set(templates.values())
    module.functions = Library([*(f for f in kept if f not in unbound), *instances.values()])
