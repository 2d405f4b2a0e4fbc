"""Device names, and the device on which each node runs."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from prelite_passes.analysis.interfaces import preferred_device
from prelite_passes.ir import Function, Module, Node, walk
from prelite_passes.ir.calls import CallGraph, named_functions, runs_functions

_NUMBER = r"(?:[0-9]+|\*)"
_PART = re.compile(
    rf"job:(?:[A-Za-z][A-Za-z0-9_\-]*|\*)|(?:replica|task):{_NUMBER}"
    rf"|device:(?P<type>[A-Za-z][A-Za-z0-9_]*|\*)(?::{_NUMBER})?"
    rf"|(?P<short>(?i:[cgt]pu))(?::{_NUMBER})?"
)


def device_type(name: str) -> str | None:
    """Return the type in a device name, such as `GPU` for `/job:a/device:GPU:0`.

    The result is None if the name gives no type. A malformed name raises `ValueError`.
    """
    found = None
    for part in filter(None, name.split("/")):
        if not (match := _PART.fullmatch(part)):
            raise ValueError(name)
        if (type := match["type"] or match["short"]) and type != "*":
            found = type.upper()
    return found


def placed_nodes(function: Function) -> Iterator[tuple[Node, str]]:
    """Yield each node with its device's name, or else that of the op whose region holds it."""
    pending = [(block, "") for block in function.blocks]
    for block, outer in pending:
        for node in block.nodes:
            device = node.device or outer
            yield node, device
            if node.regions:
                pending += [(inner, device) for region in node.regions for inner in region]


def forget_devices(module: Module) -> None:
    """Clear the device of every node.

    TensorFlow's converter refuses a node that is pinned to a device which this machine lacks.
    """
    for function in module.all_functions():
        for node in walk(function):
            node.device = ""


def inherited_devices(module: Module, choose: Callable[[str, str], str]) -> dict[str, set[str]]:
    """Return for each function the device types of the nodes that reach it, with "" for none.

    `choose` tells which function a call of a name reaches on a device type.
    """
    devices: defaultdict[str, set[str]] = defaultdict(set)

    def spread(root: str, device: str, settled: Collection[str] = ()) -> None:
        pending = [(root, device)]
        while pending:
            name, inherited = pending.pop()
            is_undefined = name and name not in module.functions
            if is_undefined or name in settled or inherited in devices[name]:
                continue
            devices[name].add(inherited)
            for node, placed in placed_nodes(module.functions[name] if name else module.graph):
                for target in named_functions(node.attrs):
                    device = _type_or_blank(placed) or inherited
                    is_call = runs_functions(node)
                    pending.append((choose(target, device) if is_call else target, device))

    spread("", "")
    # A function that nothing has reached is a root, or a twin that was passed over.
    graph = CallGraph(module)
    called = {name for callees in graph.callees.values() for name in callees}
    top_down = [module.functions[name] for name in reversed(graph.bottom_up) if name]
    for function in top_down:
        if function.name not in called and not preferred_device(function):
            spread(function.name, "")
    # A twin that will never run has no say in the device of a function that does.
    live = {name for name, types in devices.items() if types}
    for function in top_down:
        if not devices[function.name]:
            spread(function.name, preferred_device(function) or "", settled=live)
    return devices


def _type_or_blank(name: str) -> str:
    try:
        return device_type(name) or ""
    except ValueError:
        return ""
