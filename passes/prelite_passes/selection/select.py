"""Choosing the implementation of each call by its device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from prelite_passes.analysis.interfaces import (
    SELECTED_FOR,
    InterfaceIndex,
    implemented_api,
    kind_of,
)
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import Function, FunctionRef, Module, Node, walk
from prelite_passes.ir.calls import callee_name, named_functions, resolve, retarget
from prelite_passes.ir.opcodes import CONTROL_FLOW, DIRECT_CALL
from prelite_passes.pipeline import Context, Pass, option
from prelite_passes.selection.device_index import CASE_OPS, resolve_device_indices
from prelite_passes.selection.devices import device_type, inherited_devices, placed_nodes
from prelite_passes.selection.training_pairs import PairError, TrainingPair, pair_calls

_HINT = "name the device with select-implementation{device=CPU}"


@dataclass(frozen=True)
class SelectImplementation(Pass):
    """Point each call at the twin for its device, and fix each DeviceIndex that feeds a Case.

    Twins are functions with the same `api_implements` and an `api_preferred_device` each (the
    `experimental_` spellings count too). They must agree in their arguments and results. A function
    with `api_implements` and no device, or with `_implements`, is a composite and has no twins.

    A call's device is its own, or else the one on which all callers of its function agree. A call
    that has none is an error. A branch or a loop's body counts as a call, unless the node names
    several twins of one interface, and so chooses between them itself. Each resolved call is
    marked `_selected_for`; the twins that were passed over stay until `trim-library`.

    A forward call and the backward calls in its function swap together, with the intermediates
    between them. They stay, with a remark, if others read the intermediates. A forward call and a
    backward call that are in different functions both stay, with a remark.

    A `DeviceIndex` becomes the position of its Case's device in `device_names`, or the last branch.
    """

    name = "select-implementation"

    device: str = option("", "the device type of every call, in place of the nodes' own")
    fallback: Literal["first", "keep"] = option(
        "first",
        "with no twin for the device: take the CPU twin or else the first, or keep the call",
    )

    def __post_init__(self) -> None:
        self.forced_type()

    def forced_type(self) -> str | None:
        if not self.device:
            return None
        try:
            type = device_type(self.device if ":" in self.device else f"device:{self.device}")
        except ValueError:
            type = None
        if type is None:
            raise UsageError(f"'{self.device}' is not a device type", self.name, "try CPU or GPU")
        return type

    def run(self, module: Module, context: Context) -> None:
        selector = _Selector(self, module, context)
        for function in module.all_functions():
            selector.select_in(function)


class _Selector:
    def __init__(self, options: SelectImplementation, module: Module, context: Context) -> None:
        self._module = module
        self._remarks = context.remarks
        self._index = InterfaceIndex(module)
        self._forced = options.forced_type()
        self._keep = options.fallback == "keep"
        self._types: dict[str, str | None] = {}
        self._choices: dict[tuple[str, str], str | None] = {}

    def select_in(self, function: Function) -> None:
        cases: dict[Node, str | None] = {}
        halves: dict[Node, str] = {}
        for node, placed in placed_nodes(function):
            if node.op in CASE_OPS:
                cases[node] = self._device_if_known(function, node, placed)
            if node.op in CONTROL_FLOW:
                self._select_bodies(function, node, placed)
            elif (name := callee_name(node)) and (entry := self._index.get(name)):
                if entry.kind == "inference":
                    self._select_call(function, node, name, placed)
                else:
                    halves[node] = placed
            elif name:
                resolve(self._module, function, node, node.attrs["f"])
        if halves:
            self._select_pairs(function, halves)
        if cases:
            resolve_device_indices(self._module, function, cases, self._remarks)

    def _select_call(self, function: Function, call: Node, name: str, placed: str) -> None:
        was_selected_for = call.attrs.get(SELECTED_FOR)
        if was_selected_for and not self._device_if_known(function, call, placed):
            return
        device = self._device(function, call, placed)
        if (chosen := self._choose(name, device)) is None:
            self._remarks.remark(f"'{name}' has no twin for {device}", function.where(call))
        elif (chosen, device) != (name, was_selected_for):
            if chosen != name:
                retarget(call, chosen)
                _rename_ports(call, self._module.functions[name], self._module.functions[chosen])
            call.attrs[SELECTED_FOR] = device
            self._remarks.count("calls selected")

    def _select_bodies(self, function: Function, node: Node, placed: str) -> None:
        """Select the twins that a branch or a loop names.

        A node that names several twins of one interface chooses between them itself, and stays.
        """
        entries = (self._index.get(name) for name in named_functions(node.attrs))
        twins = {entry.name for entry in entries if entry and entry.kind == "inference"}
        interfaces = [implemented_api(self._module.functions[name]) for name in twins]
        if not twins or len(set(interfaces)) < len(interfaces):
            return
        if node.attrs.get(SELECTED_FOR) and not self._device_if_known(function, node, placed):
            return
        device = self._device(function, node, placed)

        def chosen(target: Any) -> Any:
            if isinstance(target, tuple):
                return tuple(map(chosen, target))
            is_twin = isinstance(target, FunctionRef) and target.name in twins
            name = is_twin and self._choose(target.name, device)
            return FunctionRef(name, target.attrs) if name else target

        changes = {key: chosen(node.attrs[key]) for key in node.attrs.function_keys()}
        changes = {
            k: v for k, v in (changes | {SELECTED_FOR: device}).items() if node.attrs.get(k) != v
        }
        node.attrs.update(changes)
        self._remarks.count("calls selected", bool(changes))

    def _select_pairs(self, function: Function, halves: dict[Node, str]) -> None:
        """Select twins for forward calls, and give each backward call the matching one."""
        module = self._module
        pairs, unpaired = pair_calls(module, function, list(halves))
        for call in unpaired:
            message = "this backward call stays, since its forward call is not beside it"
            self._remarks.remark(message, function.where(call))
        for pair in pairs:
            forward, name = pair.forward, callee_name(pair.forward) or ""
            was_selected_for = forward.attrs.get(SELECTED_FOR)
            if was_selected_for and not self._device_if_known(function, forward, halves[forward]):
                continue
            device = self._device(function, forward, halves[forward])
            try:
                if (chosen := self._choose(name, device)) is None:
                    raise PairError(f"it has no twin for {device}")
                if chosen != name:
                    partner = module.functions[name].attrs["backward_function_name"]
                    if not pair.backwards and partner in self._unpaired_backward_functions:
                        raise PairError("its backward call is not beside it")
                    self._swap(pair, module.functions[chosen])
            except PairError as reason:
                self._remarks.remark(f"'{name}' stays: {reason}", function.where(forward))
                continue
            for call in (forward, *pair.backwards):
                self._remarks.count("calls selected", call.attrs.get(SELECTED_FOR) != device)
                call.attrs[SELECTED_FOR] = device

    @cached_property
    def _unpaired_backward_functions(self) -> set[str | None]:
        """The functions of the backward calls that stay, as no forward call is beside them."""
        names: set[str | None] = set()
        for function in self._module.all_functions():
            entries = {node: self._index.get(callee_name(node) or "") for node in walk(function)}
            halves = [node for node, each in entries.items() if each and each.kind != "inference"]
            names.update(map(callee_name, pair_calls(self._module, function, halves)[1]))
        return names

    def _swap(self, pair: TrainingPair, twin: Function) -> None:
        functions = self._module.functions
        plain = [
            each
            for each in functions
            if implemented_api(each) == implemented_api(twin) and kind_of(each) == "inference"
        ]
        backward = functions.get(twin.attrs["backward_function_name"])
        pair.swap(twin, backward, len(plain[0].results) if plain else None)

    def _choose(self, name: str, device: str) -> str | None:
        if (name, device) not in self._choices:
            choose = self._index.for_device if self._keep else self._index.best
            self._choices[name, device] = choose(name, device)
        return self._choices[name, device]

    @cached_property
    def _inherited(self) -> dict[str, set[str]]:
        def reached(name: str, device: str) -> str:
            return (device and self._choose(name, device)) or name

        return inherited_devices(self._module, reached)

    def _device_if_known(self, function: Function, node: Node, placed: str) -> str | None:
        try:
            return self._device(function, node, placed)
        except PreliteError:
            return None

    def _device(self, function: Function, node: Node, placed: str) -> str:
        if self._forced:
            return self._forced
        if placed not in self._types:
            try:
                self._types[placed] = device_type(placed)
            except ValueError:
                message = f"cannot read the device '{placed}' of {_label(node)}"
                raise PreliteError(message, function.where(node), _HINT) from None
        if own := self._types[placed]:
            return own
        callers = self._inherited[function.name]
        if len(callers) == 1 and "" not in callers:
            return next(iter(callers))
        message = f"{_label(node)} has no device"
        if len(callers) > 1:
            listed = ", ".join(sorted(device or "none" for device in callers))
            message += f", and the calls that reach '{function.name}' disagree ({listed})"
        raise PreliteError(message, function.where(node), _HINT)


def _rename_ports(call: Node, old: Function, new: Function) -> None:
    """Rename a direct call's outputs after the results of its new callee.

    A direct call with open list lengths knows its outputs only by the callee's names.
    """
    for value in call.outputs:
        if value.port and call.op == DIRECT_CALL:
            names = {a.name: b.name for a, b in zip(old.results, new.results, strict=True)}
            output, colon, index = value.port.partition(":")
            value.port = names.get(output, output) + colon + index


def _label(node: Node) -> str:
    return f"the call to '{callee_name(node)}'" if callee_name(node) else f"this {node.op}"
